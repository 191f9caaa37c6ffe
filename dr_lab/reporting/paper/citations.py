"""Citations inside sentences, which become \\cite in LaTeX, numbers in Markdown and nothing in plain text."""

import functools
import re
from collections.abc import Iterable
from importlib.resources import files

from dr_lab.reporting.paper.markup import latex_text, markdown_text

# Characters of Unicode's private area, which no escaping touches.
_CITATION = re.compile("\ue000([a-z0-9,]+)\ue001")


@functools.cache
def entries() -> dict[str, str]:
    """All that dr-lab can cite, by key. references.bib has one field on each line."""
    text = files(__package__).joinpath("references.bib").read_text("utf-8")
    return {found[1]: found[0] for found in re.finditer(r"^@\w+\{(\w+),\n.*?^\}\n", text, re.M | re.S)}


def cite(*keys: str) -> str:
    """It goes straight after a word, with no space."""
    return f"\ue000{','.join(keys)}\ue001" if keys else ""


def cited_in(texts: Iterable[str]) -> list[str]:
    """The keys, in the order of their first use."""
    return list(dict.fromkeys(key for text in texts for keys in _CITATION.findall(text) for key in keys.split(",")))


def without_citations(text: str) -> str:
    return _CITATION.sub("", text)


def latex_with_citations(text: str) -> str:
    return _CITATION.sub(r"~\\cite{\1}", latex_text(text))


def markdown_with_citations(text: str, keys: list[str]) -> str:
    def numbers(found: re.Match[str]) -> str:
        return f" [{', '.join(map(str, sorted(keys.index(key) + 1 for key in found[1].split(','))))}]"

    return _CITATION.sub(numbers, markdown_text(text))


def bibtex(keys: list[str]) -> str:
    return "\n".join(entries()[key] for key in keys)


def reference(key: str) -> str:
    """An entry as plain text, in the style of medical journals."""
    fields = {name: re.sub("[{}]", "", text) for name, text in re.findall(r"(\w+) = \{(.*)\},", entries()[key])}
    authors = ", ".join(map(_surname_and_initials, fields["author"].split(" and ")))
    source = next(fields[name] for name in ("journal", "booktitle", "publisher", "howpublished") if name in fields)
    forms = {"volume": ";{}", "number": "({})", "pages": ":{}", "doi": ". doi:{}"}
    details = "".join(form.format(fields[name].replace("--", "–")) for name, form in forms.items() if name in fields)
    return f"{authors}. {fields['title']}. {source}. {fields['year']}{details}."


def _surname_and_initials(author: str) -> str:
    surname, _, given = author.partition(", ")
    return "et al" if author == "others" else f"{surname} {''.join(filter(str.isupper, given))}"
