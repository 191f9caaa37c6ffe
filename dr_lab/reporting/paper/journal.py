"""A figure at the width of one or two columns of a journal, and its files."""

import io
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from dr_lab.base.console import say
from dr_lab.reporting import figures

ONE_COLUMN, TWO_COLUMNS = 85, 175  # mm
MM_PER_INCH = 25.4
SMALLEST_FONT = 7  # pt
LETTER, LINE = 1.45, 3.1  # mm: the usual width of a letter and the height of a line, in that font
STYLE: Any = figures.STYLE | {
    "pdf.fonttype": 42,  # TrueType; many journals refuse Type 3
    "font.size": SMALLEST_FONT,
    "axes.labelsize": 8,
    "axes.titlesize": 8,
    "figure.titlesize": 8,
    "axes.linewidth": 0.6,
    "savefig.bbox": None,  # a user's matplotlibrc may crop, which would change the width
}


@dataclass(frozen=True)
class JournalFigure:
    name: str  # of its files
    caption: str
    width: float  # mm
    height: float
    draw: Callable[[Figure], None]


def rendered(wanted: JournalFigure) -> dict[str, bytes]:
    """By the ending of the file. They hold no date, so the same results give the same bytes."""
    with figures.drawing(wanted.width / MM_PER_INCH, wanted.height / MM_PER_INCH, STYLE) as figure:
        wanted.draw(figure)
        svg, pdf = figures.svg(figure), io.BytesIO()
        figure.set_layout_engine(None)  # the layout is found, and finding it is half of the time
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None, "Creator": None, "Producer": None})
    return {"svg": svg.encode(), "pdf": pdf.getvalue()}


def files_of(wanted: list[JournalFigure]) -> dict[str, bytes]:
    """One message takes the place of matplotlib's warning for each letter that its font lacks."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph ")
        files = {f"{x.name}.{ending}": content for x in wanted for ending, content in rendered(x).items()}
    others = [x for x in caught if not str(x.message).startswith("Glyph ")]
    for other in others:
        warnings.warn(other.message, stacklevel=1)
    if len(others) < len(caught):
        say(
            "Some letters of your names are not in the figures' font, so the PDFs in paper/ show boxes in their place. "
            "The SVG files have the right text."
        )
    return files


def wrapped(text: str, width: float, most_lines: int | None = None) -> str:
    """To a width in mm."""
    return textwrap.fill(text, int(width / LETTER), max_lines=most_lines, placeholder="…")


def lines_in(*texts: str) -> int:
    return sum(text.count("\n") + 1 for text in texts)
