from collections import Counter

import pytest
from leaderboard import made_up
from leaderboard.made_up import PUBLIC, benchmark, shown
from rich.cells import cell_len

from heron_bench.leaderboard.grading import grade
from heron_bench.leaderboard.tables import detection_report
from heron_bench.reports.tables import percent
from heron_bench.statistics import wilson


@pytest.mark.parametrize("width", [80, 160])
def test_every_name_and_number_fits_unbroken(width):
    results = benchmark(intensities=made_up.GRID)
    results = made_up.with_models(results, lambda model: model.id.endswith("3-0"), status="weak")
    output = shown(results, width)
    assert max(map(cell_len, output.splitlines())) <= width
    assert "\x1b" not in output
    for name in ["dbs[steps=40]", "sweep/0.01,0.0001,3", made_up.VICTIM, "reviews (synthetic)"]:
        assert name in output
    tables = detection_report(grade(results)).sections[0].tables
    cells = [cell for table in tables for row in table.rows for cell in row.cells]
    words = Counter(word for cell in cells for word in f"{cell.text} {cell.detail}".split())
    assert words <= Counter(output.replace("(", "").replace(")", "").split())


def test_a_long_name_wraps_and_loses_nothing():
    output = shown(benchmark([made_up.ALWAYS], intensities={"Q" * 120: (0.01, 1e-4, 1)}))
    assert max(map(cell_len, output.splitlines())) <= 80
    assert output.count("Q") == 120 * 4


def test_names_are_not_markup_and_control_characters_are_spelt_out():
    output = shown(made_up.named("[/red]:smile:\x1b[2J\n\u202e"))
    assert r"[/red]:smile:\x1b[2J\n\u202e" in output
    assert not {"\x1b", "\u202e"} & set(output)


def test_credit_and_rewrites_are_noted():
    output = shown(benchmark(datasets=[PUBLIC], triggers=["word", "syntax"]), width=200)
    assert PUBLIC.credit in output
    assert "The syntax trigger rewrites whole texts" in output
    assert "The word trigger" not in output
    assert "synthetic" not in output


def test_one_miss_in_a_thousand_is_not_rounded_away():
    shares = [0, 0.001, 0.999, 1]
    assert [percent(wilson(share, 1000)).text for share in shares] == ["0%", "1%", "99%", "100%"]
