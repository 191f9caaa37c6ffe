"""A table of the report, which is shown as HTML and also saved as Markdown and LaTeX."""

import re
import textwrap
from dataclasses import dataclass, field

from tabulate import tabulate

from dr_lab.base.console import show_table
from dr_lab.reporting.paper.markup import latex_text, markdown_text

# Shrinks a table that is wider than the text, and leaves any other alone.
_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"


def _stacked(text: str, width: int, note: str = "", align: str = "t") -> str:
    """A LaTeX cell on several lines, since a row of intervals is far wider than a page."""
    lines = [latex_text(line) for line in textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)]
    lines += [f"\\scriptsize ({latex_text(note)})"] * bool(note)
    joined = r" \\ ".join(lines)
    return f"\\begin{{tabular}}[{align}]{{@{{}}l@{{}}}}{joined}\\end{{tabular}}" if len(lines) > 1 else joined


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
        header = list(map(markdown_text, self.header))
        rows = [[markdown_text(str(cell)) for cell in row] for row in self.rows]
        return f"{markdown_text(self.caption)}\n\n{tabulate(rows, header, 'github', disable_numparse=True)}\n"

    def latex(self) -> str:
        lines = [
            r"% This table needs \usepackage{booktabs,graphicx}.",
            r"\begin{table}[htbp]",
            r"\centering\small\setlength{\tabcolsep}{4pt}",
            f"\\caption{{{latex_text(self.caption)}}}",
            f"\\label{{tab:{re.sub('[^A-Za-z0-9_.-]', '_', self.name)}}}",
            f"{_FIT}{{\\begin{{tabular}}{{{'l' * len(self.header)}}}",
            r"\toprule",
            " & ".join(_stacked(name, 14, align="b") for name in self.header) + r" \\",
            r"\midrule",
            *(" & ".join(_stacked(cell.text, 30, cell.note) for cell in row) + r" \\" for row in self.rows),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


@dataclass(frozen=True)
class ReportSection:
    """A part of the report that appears only when it has something to say."""

    title: str
    paragraphs: list[str]
    tables: list[ReportTable]
