"""Reports as Markdown, LaTeX and HTML, and DataFrames as CSV. A user's text stays text in each."""

import base64
import re
from collections.abc import Iterable

import jinja2
import pandas as pd

from heron_bench.logs import printable
from heron_bench.reports.tables import DASH, Cell, Report, ReportTable

_FORMULA_STARTS = ("=", "+", "-", "@")
# Brackets alone make no link, so `dbs[steps=40]` stays legible in the source.
_MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*<>|&~$\#@]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore inside a word is not emphasis
    | (?<=\])[(:] | :(?=\S) | (?<=www)\.  # links, web addresses and emoji codes
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[a4paper,landscape,margin=15mm]{geometry}
\usepackage{array,booktabs,longtable}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1ex}
\setlength{\LTleft}{0pt}
\begin{document}"""
_LATEX_REPLACEMENTS = {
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
_LATEX_LIGATURE = re.compile(r"([-,'])(?=\1)")
_LATEX_LONGEST_UNWRAPPED = 30


def spreadsheet_csv(table: pd.DataFrame) -> str:
    rows = [list(map(_inert, row)) for row in table.astype(object).to_numpy()]
    safe = pd.DataFrame(rows, columns=table.columns, dtype=object)
    return safe.to_csv(index=False, lineterminator="\n")


def _inert(value: object) -> object:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text))


def render_markdown(report: Report) -> str:
    blocks = [f"# {escape_markdown(report.title)}", *map(escape_markdown, report.notes)]
    for section in report.sections:
        blocks += [f"## {escape_markdown(section.title)}", *map(escape_markdown, section.notes)]
        for table in section.tables:
            blocks += [
                f"### {escape_markdown(table.title)}",
                _markdown_table(table),
                escape_markdown(table.note),
            ]
        for picture in section.pictures:
            title = escape_markdown(picture.title)
            image = f"![{title.replace('[', '(').replace(']', ')')}]({picture.path})"
            blocks += [f"### {title}", image, escape_markdown(picture.caption)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_table(table: ReportTable) -> str:
    alignment = [":--"] * len(table.label_headings) + ["--:"] * len(table.cell_headings)
    lines = [
        map(escape_markdown, table.headings),
        alignment,
        *(map(escape_markdown, [*row.labels, *map(str, row.cells)]) for row in table.rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def escape_latex(text: str) -> str:
    """Characters beyond Latin-1 appear as code points, since pdfLaTeX would stop at them."""
    return _LATEX_LIGATURE.sub(r"\1{}", "".join(map(_latex_character, printable(text))))


def _latex_character(character: str) -> str:
    if character in _LATEX_REPLACEMENTS:
        return _LATEX_REPLACEMENTS[character]
    if ord(character) < 256:
        return character
    return rf"{{[}}U+{ord(character):04X}{{]}}\allowbreak{{}}"


def render_latex(report: Report) -> str:
    blocks = [
        _LATEX_PREAMBLE,
        rf"\section*{{{escape_latex(report.title)}}}",
        *map(escape_latex, report.notes),
    ]
    for section in report.sections:
        blocks += [
            rf"\subsection*{{{escape_latex(section.title)}}}",
            *map(escape_latex, section.notes),
        ]
        for table in section.tables:
            blocks += [_latex_table(table, section.title), escape_latex(table.note)]
    return "\n\n".join([*filter(None, blocks), r"\end{document}"]) + "\n"


def _latex_table(table: ReportTable, subject: str) -> str:
    """The caption repeats the section's subject, so that a copied table still names its data."""
    columns = "".join(
        r">{\raggedright\arraybackslash}p{55mm}"
        if any(len(row.labels[index]) > _LATEX_LONGEST_UNWRAPPED for row in table.rows)
        else "l"
        for index in range(len(table.label_headings))
    )
    headings = _latex_line(map(escape_latex, table.headings))
    caption = rf"\textbf{{{escape_latex(table.title)}}}: {escape_latex(subject)}"
    return "\n".join(
        [
            rf"\begin{{longtable}}{{{columns}{'r' * len(table.cell_headings)}}}",
            _latex_line([rf"\multicolumn{{{len(table.headings)}}}{{l}}{{\rlap{{{caption}}}}}"]),
            *(r"\toprule", headings, r"\midrule", r"\endhead", r"\bottomrule", r"\endfoot"),
            *(
                _latex_line([*map(escape_latex, row.labels), *map(_latex_cell, row.cells)])
                for row in table.rows
            ),
            r"\end{longtable}",
        ]
    )


def _latex_cell(cell: Cell) -> str:
    detail = rf" {{\footnotesize ({escape_latex(cell.detail)})}}" if cell.detail else ""
    return escape_latex(cell.text) + detail


def _latex_line(cells: Iterable[str]) -> str:
    # The braces keep a leading "(" from being read as the option of a booktabs rule.
    return re.sub(r"^(?=\s*\()", "{}", " & ".join(cells)) + r" \\"


def render_notebook(report: Report) -> str:
    return render_template("heron_bench.reports", "notebook.html", report=report)


def render_template(package: str, name: str, **values: object) -> str:
    """Fill in an HTML file from the `templates` folder of a package, escaping every value."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_spell_out_controls,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template(name).render(values)


def _spell_out_controls(value: object) -> object:
    # A macro's output is a subclass of str. It is finished markup, with line breaks of its own.
    return printable(value) if type(value) is str else value
