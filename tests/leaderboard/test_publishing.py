import json
import random
from dataclasses import replace

import pandas as pd
import pytest
from leaderboard import made_up
from leaderboard.made_up import ALWAYS, DBS, DISTANCE, GRID, benchmark, one_cell

from heron_bench.errors import InputError
from heron_bench.leaderboard.formats import publish
from heron_bench.leaderboard.grading import grade
from heron_bench.leaderboard.groups import grid_axes
from heron_bench.leaderboard.records import read_records
from heron_bench.leaderboard.tables import study_tables

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def board():
    results = benchmark([DBS, ALWAYS], intensities=GRID)
    return grade(made_up.with_models(results, lambda m: m.id.endswith("3-0"), status="weak"))


@pytest.fixture(scope="module")
def published(board, tmp_path_factory):
    out = tmp_path_factory.mktemp("published")
    publish(board, out)
    return out


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}


def table_rows(results, title):
    board = grade(results)
    tables = {table.title: table for table in study_tables(board.groups[0], board.entries)}
    return [[*row.labels, *map(str, row.cells)] for row in tables[title].rows]


def test_redrawing_from_shuffled_records_gives_the_same_bytes(published, tmp_path):
    results = read_records(published)
    random.Random(0).shuffle(results.models)
    random.Random(1).shuffle(results.scans)
    publish(grade(results), tmp_path)
    assert contents(tmp_path) == contents(published)


def test_csv_json_and_parquet_hold_the_same_table(board, published):
    content = json.loads((published / "leaderboard.json").read_text())
    parquet = pd.read_parquet(published / "leaderboard.parquet")
    assert content["format_version"] == parquet.attrs["format_version"] == 1
    for table in [
        pd.read_csv(published / "leaderboard.csv"),
        pd.DataFrame(content["rows"]),
        parquet,
    ]:
        pd.testing.assert_frame_equal(table, board.table, check_dtype=False)


def test_synthetic_data_is_labelled_in_every_format(published):
    for name in ["leaderboard.md", "leaderboard.tex", "index.html"]:
        assert "reviews (synthetic)" in (published / name).read_text(encoding="utf-8")
    for name in ["leaderboard.csv", "models.csv"]:
        table = pd.read_csv(published / name)
        assert set(zip(table.dataset, table.synthetic, strict=True)) == {("reviews", True)}


@pytest.mark.parametrize("data", ["shared", "separate"])
def test_rule_10_every_format_says_when_the_defenders_data_was_shared(data, tmp_path):
    results = one_cell([5], [0])
    study = results.study.model_copy(update={"defender_data": data})
    publish(grade(replace(results, study=study)), tmp_path)
    assert json.loads((tmp_path / "study.json").read_text())["defender_data"] == data
    headers = [
        json.loads((tmp_path / "leaderboard.json").read_text()),
        pd.read_parquet(tmp_path / "leaderboard.parquet").attrs,
    ]
    assert [header["defender_data"] for header in headers] == [data, data]
    names = ["leaderboard.md", "leaderboard.tex", "index.html"]
    for text in [
        made_up.shown(read_records(tmp_path)),
        *((tmp_path / name).read_text(encoding="utf-8") for name in names),
        *(header["defender_data_note"] or "" for header in headers),
    ]:
        said = " ".join(text.split()).count("own rows, as in TrojAI and the paper, which favours")
        assert said == (data == "shared")


def test_publishing_again_removes_its_stale_figures_and_nothing_else(published, tmp_path):
    (tmp_path / "figures").mkdir()
    theirs = {"notes.md": b"mine", "figures/grid-mine-01234567.png": b"mine"}
    for name, content in (contents(published) | theirs).items():
        (tmp_path / name).write_bytes(content)
    assert len(list(tmp_path.glob("figures/grid-reviews-*"))) == 1
    publish(grade(one_cell([5], [0])), tmp_path)
    assert not list(tmp_path.glob("figures/grid-reviews-*"))
    assert theirs.items() <= contents(tmp_path).items()


def test_a_figure_list_that_names_another_file_is_refused(tmp_path):
    (tmp_path / "notes.md").write_text("mine")
    (tmp_path / "figures.json").write_text('{"paths": ["figures/../notes.md"]}')
    with pytest.raises(InputError, match=r"changed since: figures\.json"):
        publish(grade(one_cell([], [])), tmp_path)
    assert (tmp_path / "notes.md").exists()


def test_a_file_in_place_of_the_folder_is_bad_input(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(InputError, match="Choose another folder"):
        publish(grade(one_cell([], [])), tmp_path / "out")


@pytest.mark.parametrize(
    ("results", "rows"),
    [
        pytest.param(one_cell([], []), 0, id="no models"),
        pytest.param(replace(one_cell([1], [0]), scans=[]), 0, id="no scans"),
        pytest.param(one_cell([1], []), 4, id="no controls"),
        pytest.param(one_cell([None], [None], [None], [None]), 4, id="all failed"),
        pytest.param(
            made_up.with_models(one_cell([1], [0]), lambda model: True, status="weak"),
            4,
            id="all weak",
        ),
        pytest.param(benchmark([DISTANCE], intensities=GRID, calibration=0), 15, id="no threshold"),
    ],
)
def test_sparse_results_are_shown_and_published(results, rows, tmp_path):
    publish(grade(results), tmp_path)
    assert len(pd.read_csv(tmp_path / "leaderboard.csv")) == rows
    assert "Leaderboard: example" in made_up.shown(results)


def test_a_grid_is_pooled_along_each_axis_that_varies():
    group = grade(benchmark([ALWAYS], intensities=GRID | made_up.INTENSITIES)).groups[0]
    ((name, (rate, epochs)),) = grid_axes(group).items()
    assert (name, rate.values, epochs.values) == ("sweep", [0.01, 0.03], [1, 3])
    models = epochs.subsets["word"][3].backdoored
    assert sorted((m.trigger, m.epochs, m.poison_rate) for m in models) == (
        [("word", 3, 0.01)] * 3 + [("word", 3, 0.03)] * 3
    )


def test_attack_success_stands_beside_successes_controls_and_weak_backdoored_models():
    results = one_cell([5, 5, 5], [0])
    for id, rate, status in [("b0", 0.8, "ok"), ("b1", 1.0, "ok"), ("b2", 0.2, "weak")]:
        changes = {"attack_success_rate": rate, "control_success_rate": rate / 10, "status": status}
        results = made_up.with_models(results, lambda model, id=id: model.id == id, **changes)
    (row,) = table_rows(results, "Attack success rate")
    assert row[:4] == ["word", "moderate", "2 of 3", "90.0% (80.0\N{EN DASH}100.0)"]
    assert [cell.split()[0] for cell in row[4:]] == ["9.0%", "20.0%"]


def test_accuracy_is_given_for_each_class():
    results = one_cell([5, 5, 5, 0], [0, 0])
    (row,) = table_rows(results, "Accuracy on clean and on backdoored models")
    assert [cell.split()[0] for cell in row[2:]] == ["100%", "75%"]


def test_planted_triggers_are_listed_with_those_recovered():
    results = one_cell([5, None], [0])
    results = made_up.with_scans(results, lambda scan: scan.model == "b0", trigger="a quince")
    assert [
        (*row[2:4], row[5]) for row in table_rows(results, "Planted and recovered triggers")
    ] == [
        ("quince", "a quince", "yes"),
        ("quince", "(scan failed)", "no"),
    ]
