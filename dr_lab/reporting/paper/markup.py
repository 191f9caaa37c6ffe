"""Keeps text as text in Markdown, LaTeX and file names, whatever a user has called a class, set or strategy."""

import re
import unicodedata
from collections.abc import Iterable

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)")
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa mu nu xi pi rho sigma tau upsilon phi chi psi omega"
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"\\ensuremath{{{sign}}}" for sign in "<>"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},  # or they would be read as options of a line break before them
        **{unicodedata.lookup(f"GREEK SMALL LETTER {name}"): f"$\\{name}$" for name in _GREEK.split()},
        "\N{GREEK SMALL LETTER LAMDA}": r"$\lambda$",
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "|": "$|$",
        "−": "$-$",
        "×": r"$\times$",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
    }
)


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


def latex_text(text: str) -> str:
    escaped = unicodedata.normalize("NFC", " ".join(text.split())).translate(_LATEX)
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def file_stems(names: Iterable[str]) -> dict[str, str]:
    """A part of a file name or LaTeX label for each name. No two are alike, even where a disk ignores case."""
    stems: dict[str, str] = {}
    for name in names:
        stem = plain = re.sub("[^a-z0-9]+", "_", name.lower()).strip("_")[:60] or "set"
        number = 1
        while stem in stems.values():
            stem = f"{plain}_{(number := number + 1)}"
        stems[name] = stem
    return stems
