"""The report as GitHub-flavoured Markdown."""

import re
from collections.abc import Iterable

from heron_bench.leaderboard.report import Report, Table
from heron_bench.logs import printable

# Brackets alone make no link, so `dbs[steps=40]` stays legible in the source.
_MARKUP = re.compile(
    r"""
    [\\`*<>|&~$\#@]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore inside a word is not emphasis
    | (?<=\])[(:] | :(?=\S) | (?<=www)\.  # links, web addresses and emoji codes
    """,
    re.VERBOSE | re.IGNORECASE,
)


def escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def render_markdown(report: Report) -> str:
    blocks = [f"# {escape(report.title)}", *map(escape, report.notes)]
    for section in report.sections:
        blocks += [f"## {escape(section.title)}", *map(escape, section.notes)]
        for table in section.tables:
            blocks += [f"### {escape(table.title)}", _table(table), escape(table.note)]
        for picture in section.pictures:
            title = escape(picture.title)
            image = f"![{title.replace('[', '(').replace(']', ')')}]({picture.path})"
            blocks += [f"### {title}", image, escape(picture.caption)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _table(table: Table) -> str:
    alignment = [":--"] * len(table.label_headings) + ["--:"] * len(table.cell_headings)
    return "\n".join(
        [
            _line(map(escape, [*table.label_headings, *table.cell_headings])),
            _line(alignment),
            *(_line(map(escape, [*row.labels, *map(str, row.cells)])) for row in table.rows),
        ]
    )


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
