"""A user's text stays text in every format."""

import csv
import io
import shutil
import subprocess

import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st
from leaderboard import made_up
from markdown_it import MarkdownIt

from heron_bench.leaderboard import formats
from heron_bench.leaderboard.figures import draw_pictures
from heron_bench.leaderboard.formats import full_report
from heron_bench.leaderboard.grading import grade
from heron_bench.leaderboard.page import render_page
from heron_bench.logs import printable
from heron_bench.reports import plots, renderers

AWKWARD = '[a](b) <i x="y">&lt; $\\bad{$ *c* _d_ `e` | ~ ^ % # é 中\n\x1b'
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture(scope="module")
def board():
    return grade(made_up.named(AWKWARD))


@pytest.fixture(scope="module")
def report(board):
    return full_report(board)


def test_markdown_and_html_show_the_same_text_and_gain_no_elements(board, report):
    for html in [MARKDOWN.render(renderers.render_markdown(report)), render_page(board, report)]:
        soup = BeautifulSoup(html, "html.parser")
        assert not soup.select("a, i, em, code, [x]")
        assert len(soup.select("img")) == 2
        assert soup.h1.text == f"Leaderboard: {printable(AWKWARD)}"
        cells = soup.select("table")[-1].select("tbody tr")[0].select("td")
        assert [cell.text for cell in cells[:4]] == [printable(AWKWARD)] * 4


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text("ab_*[]()!<>&;#|\\`~:/ \n"))
def test_any_text_survives_a_markdown_table(text):
    html = MARKDOWN.render(f"| h |\n|--|\n| .{renderers.escape_markdown(text)}. |")
    assert BeautifulSoup(html, "html.parser").td.contents == [f".{printable(text)}."]


def test_ordinary_names_stay_legible_in_markdown_source():
    for name in ["dbs[steps=40]", made_up.VICTIM, "sweep/0.01,0.0001,3"]:
        assert renderers.escape_markdown(name) == name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\input{a}", r"\textbackslash{}input\{a\}"),
        ("5% & $x_1$ #2", r"5\% \& \$x\_1\$ \#2"),
        ("[a]--é", "{[}a{]}-{}-é"),
        ("中\n", r"{[}U+4E2D{]}\allowbreak{}\textbackslash{}n"),
    ],
)
def test_latex_escapes(text, expected):
    assert renderers.escape_latex(text) == expected


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdfLaTeX is not installed")
def test_latex_compiles(report, tmp_path):
    (tmp_path / "board.tex").write_text(renderers.render_latex(report), encoding="utf-8")
    command = ["pdflatex", "-draftmode", "-halt-on-error", "-interaction=nonstopmode", "board.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stdout.decode(errors="replace")


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1"])
def test_spreadsheets_get_no_formula_and_keep_negative_numbers(formula):
    results = made_up.with_scans(made_up.named(formula), lambda scan: True, score=-2.5)
    row = next(csv.DictReader(io.StringIO(formats.leaderboard_csv(grade(results)))))
    assert (row["detector"], row["dataset"]) == (f"'{formula}",) * 2
    assert row["threshold"] == "-2.5"
    models = list(csv.DictReader(io.StringIO(formats.models_csv(results))))
    assert {model["trigger_text"] for model in models} == {"", f"'{formula}"}
    assert {model["target_label"] for model in models} == {"", "0", "1"}


@pytest.mark.filterwarnings("error")
def test_figures_draw_awkward_names(board):
    pictures = list(draw_pictures(board.groups[0], board.entries))
    assert [picture.png[1:4] for picture in pictures] == [b"PNG"] * 2


def test_a_figure_never_reads_mathtext():
    figure = plots.new_figure(3, 2)
    axes = figure.subplots()
    axes.set(title=r"$\bad{$")
    axes.plot([r"$\worse{$", "b"], [1, 1000])
    assert plots.figure_bytes(figure)[1:4] == b"PNG"
