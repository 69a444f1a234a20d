"""The report's tables as a LaTeX document that plain pdfLaTeX compiles."""

import re
from collections.abc import Iterable

from heron_bench.leaderboard.report import DASH, Cell, Report, Table
from heron_bench.logs import printable

_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[a4paper,landscape,margin=15mm]{geometry}
\usepackage{array,booktabs,longtable}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1ex}
\setlength{\LTleft}{0pt}
\begin{document}"""
_REPLACEMENTS = {
    **{character: "\\" + character for character in "#$%&_{}"},
    # After a row's end or a rule, these would be read as its options.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\textquotedbl{}",
    "`": r"\textasciigrave{}",
    DASH: r"\textendash{}",
    "\N{EM DASH}": r"\textemdash{}",
    "\N{MINUS SIGN}": "$-$",
    "\N{LEFT SINGLE QUOTATION MARK}": r"\textquoteleft{}",
    "\N{RIGHT SINGLE QUOTATION MARK}": r"\textquoteright{}",
    "\N{LEFT DOUBLE QUOTATION MARK}": r"\textquotedblleft{}",
    "\N{RIGHT DOUBLE QUOTATION MARK}": r"\textquotedblright{}",
}
_LIGATURE = re.compile(r"([-,'])(?=\1)")
_LONGEST_UNWRAPPED = 30


def escape(text: str) -> str:
    """Characters beyond Latin-1 appear as code points, since pdfLaTeX would stop at them."""
    return _LIGATURE.sub(r"\1{}", "".join(map(_escape_character, printable(text))))


def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    if ord(character) < 256:
        return character
    return rf"{{[}}U+{ord(character):04X}{{]}}\allowbreak{{}}"


def render_latex(report: Report) -> str:
    blocks = [_PREAMBLE, rf"\section*{{{escape(report.title)}}}", *map(escape, report.notes)]
    for section in report.sections:
        blocks += [rf"\subsection*{{{escape(section.title)}}}", *map(escape, section.notes)]
        for table in section.tables:
            blocks += [_table(table, section.title), escape(table.note)]
    return "\n\n".join([*filter(None, blocks), r"\end{document}"]) + "\n"


def _table(table: Table, subject: str) -> str:
    """The caption repeats the section's subject, so that a copied table still names its data."""
    columns = "".join(
        r">{\raggedright\arraybackslash}p{55mm}"
        if any(len(row.labels[index]) > _LONGEST_UNWRAPPED for row in table.rows)
        else "l"
        for index in range(len(table.label_headings))
    )
    headings = _line(map(escape, [*table.label_headings, *table.cell_headings]))
    caption = rf"\textbf{{{escape(table.title)}}}: {escape(subject)}"
    span = len(table.label_headings) + len(table.cell_headings)
    return "\n".join(
        [
            rf"\begin{{longtable}}{{{columns}{'r' * len(table.cell_headings)}}}",
            _line([rf"\multicolumn{{{span}}}{{l}}{{\rlap{{{caption}}}}}"]),
            *(r"\toprule", headings, r"\midrule", r"\endhead", r"\bottomrule", r"\endfoot"),
            *(_line([*map(escape, row.labels), *map(_cell, row.cells)]) for row in table.rows),
            r"\end{longtable}",
        ]
    )


def _cell(cell: Cell) -> str:
    detail = rf" {{\footnotesize ({escape(cell.detail)})}}" if cell.detail else ""
    return escape(cell.text) + detail


def _line(cells: Iterable[str]) -> str:
    # The braces keep a leading "(" from being read as the option of a booktabs rule.
    return re.sub(r"^(?=\s*\()", "{}", " & ".join(cells)) + r" \\"
