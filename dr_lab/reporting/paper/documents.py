"""Puts the paper's text files together."""

from tabulate import tabulate

from dr_lab.reporting.paper.checklist import Study, checklist
from dr_lab.reporting.paper.citations import (
    bibtex,
    cite,
    cited_in,
    latex_with_citations,
    markdown_with_citations,
    reference,
)
from dr_lab.reporting.paper.journal import JournalFigure, files_of
from dr_lab.reporting.paper.markup import latex_text, markdown_text

ABOUT_CHECKLIST = (
    f"The items have the numbers of the TRIPOD+AI statement{cite('collins2024')}, but the wording is dr-lab's own and "
    "shorter. Read the statement too, and send a journal its official form. The third column says whether the run "
    "answers an item, you do, or both do."
)
SYNTHETIC = "The data are synthetic. Nothing here is a finding about patients."
PAPER = r"""% To compile this draft, run: pdflatex paper && bibtex paper && pdflatex paper && pdflatex paper
\documentclass[a4paper]{article}
\usepackage[textwidth=175mm,vmargin=20mm]{geometry}
\usepackage{array,booktabs,graphicx,longtable}
\begin{document}
\input{methods}
\bibliographystyle{unsrt}
\bibliography{references}
\clearpage
TABLES
\clearpage
\input{figures}
\clearpage
\input{checklist}
\end{document}
"""


def paper_files(
    methods: dict[str, list[str]], study: Study, figures: list[JournalFigure], tables: list[str], is_synthetic: bool
) -> dict[str, bytes]:
    """By their names in paper/. `methods` has the sentences under each heading, and `tables` names some of tables/."""
    paragraphs = {heading: " ".join(sentences) for heading, sentences in methods.items()}
    if is_synthetic:
        first = next(iter(paragraphs))
        paragraphs[first] = f"{SYNTHETIC} {paragraphs[first]}"
    rows = checklist(study)
    texts = {
        "methods.md": _markdown("Methods", paragraphs),
        "methods.tex": "\\section{Methods}\n"
        + "".join(f"\n\\subsection{{{x}}}\n{latex_with_citations(text)}\n" for x, text in paragraphs.items()),
        "figures.md": _markdown("Figure legends", {f"{figure.name}.pdf": figure.caption for figure in figures}),
        "figures.tex": "\n".join(map(_latex_figure, figures)),
        "checklist.md": _markdown("TRIPOD+AI checklist", {"": ABOUT_CHECKLIST}, rows),
        "checklist.tex": _latex_checklist(rows),
        "references.bib": bibtex(cited_in([*paragraphs.values(), *(x.caption for x in figures), ABOUT_CHECKLIST])),
        "paper.tex": PAPER.replace("TABLES", "\n".join(f"\\input{{../tables/{name}.tex}}" for name in tables)),
    }
    return {name: text.encode() for name, text in texts.items()} | files_of(figures)


def _markdown(title: str, paragraphs: dict[str, str], table: list[list[str]] | None = None) -> str:
    """Each file has its own numbered references."""
    keys, blocks = cited_in(paragraphs.values()), [f"# {title}"]
    for heading, text in paragraphs.items():
        blocks += [*[f"## {markdown_text(heading)}"] * bool(heading), markdown_with_citations(text, keys)]
    if table:
        header, *rows = ([markdown_text(cell) for cell in row] for row in table)
        blocks.append(tabulate(rows, header, "github", disable_numparse=True))
    if keys:
        entries = (f"{number}. {markdown_text(reference(key))}" for number, key in enumerate(keys, 1))
        blocks += ["## References", "\n".join(entries)]
    return "\n\n".join(blocks) + "\n"


def _latex_figure(figure: JournalFigure) -> str:
    lines = [
        r"\begin{figure}[htbp]",
        r"\centering",
        f"\\includegraphics{{{figure.name}.pdf}}",
        f"\\caption{{{latex_with_citations(figure.caption)}}}",
        f"\\label{{fig:{figure.name}}}",
        r"\end{figure}",
    ]
    return "\n".join(lines) + "\n"


def _latex_checklist(table: list[list[str]]) -> str:
    header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in table)
    wrapping = r">{\raggedright\arraybackslash}p{0.37\linewidth}"
    lines = [
        r"% This checklist needs \usepackage{array,booktabs,longtable}.",
        r"\section*{TRIPOD+AI checklist}",
        latex_with_citations(ABOUT_CHECKLIST),
        f"{{\\small\\begin{{longtable}}{{l{wrapping}l{wrapping}}}",
        *(r"\toprule", header, r"\midrule", r"\endhead", r"\bottomrule", r"\endfoot"),
        *(f"{row} \\addlinespace[2pt]" for row in rows),
        r"\end{longtable}}",
    ]
    return "\n".join(lines) + "\n"
