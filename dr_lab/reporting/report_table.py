"""A table of the report, which is shown as HTML and also saved as Markdown and LaTeX."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from tabulate import LATEX_ESCAPE_RULES, tabulate

from dr_lab.base.console import show_table

# What tabulate leaves alone. Brackets and a star would be read as options of the line break before them.
_LATEX = {"−": "$-$", "×": r"$\times$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}"}
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)")


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


@dataclass(frozen=True)
class TableEntry:
    text: str
    note: str = ""  # an interval or a count, in smaller type
    order: float | None = None  # what sorting goes by, if not the text
    style: str = ""

    def __str__(self) -> str:
        return f"{self.text} ({self.note})" if self.note else self.text


@dataclass
class ReportTable:
    name: str
    caption: str
    header: list[str]
    rows: list[list[TableEntry]] = field(default_factory=list)

    def show(self) -> None:
        show_table(self.caption, self.header, self.rows)

    def markdown(self) -> str:
        return f"{markdown_text(self.caption)}\n\n{self._tabulated('github', markdown_text)}\n"

    def latex(self) -> str:
        caption = self.caption.translate(str.maketrans(LATEX_ESCAPE_RULES))
        body = f"\\caption{{{caption}}}\n{self._tabulated('latex', str)}".translate(str.maketrans(_LATEX))
        return f"\\begin{{table}}\n{body}\n\\end{{table}}\n"

    def _tabulated(self, kind: str, escaped: Callable[[str], str]) -> str:
        lines = [self.header, *(list(map(str, row)) for row in self.rows)]
        header, *rows = ([escaped(" ".join(text.split())) for text in line] for line in lines)
        return tabulate(rows, header, kind, disable_numparse=True)


@dataclass(frozen=True)
class ReportSection:
    """A part of the report that appears only when it has something to say."""

    title: str
    paragraphs: list[str]
    tables: list[ReportTable]
