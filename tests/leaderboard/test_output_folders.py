"""A command replaces only the files that it wrote, and that are unchanged since."""

import json
import shutil
from pathlib import Path

import pytest
import toys
from leaderboard.made_up import one_cell
from studies.test_persistence import ONE_CELL, persist  # noqa: F401
from typer.testing import CliRunner

from heron_bench.cli.app import app
from heron_bench.errors import InputError
from heron_bench.leaderboard import formats
from heron_bench.leaderboard.formats import FILES, is_published, publish
from heron_bench.leaderboard.grading import grade
from heron_bench.reports import folders
from heron_bench.reports.folders import OutputFolder

PUBLISHED = Path(__file__).parents[2] / "leaderboards" / "paper-cpu-frozen"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(line):
    done = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert done.exit_code == 0, done.output


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("leaderboard", "index.html"),
        ("leaderboard", "figures.json"),
        ("leaderboard", "figures"),
        ("persist", "summary.md"),
        ("persist", "figures/persistence_curve.png"),
        ("persist --detector always", "detection.csv"),
        ("analyze landscape --points 3", "landscape.png"),
        ("analyze features", "features.csv"),
    ],
)
def test_a_users_file_is_named_and_nothing_is_written(built, line, name):
    toys.score(built, "always")
    write(f"out/{name}")
    with pytest.raises(InputError, match=f"changed since: {name}. None was replaced"):
        command(f"{line} --zoo zoo --out out")
    assert contents("out") == {Path("out", name): b"mine"}


@pytest.mark.parametrize("name", ["index.html", "figures/roc-tickets-0123abcd.png", "figures"])
def test_the_folder_of_a_run_is_checked_from_its_plan(built, tmp_path, name):
    plan = toys.plan(tmp_path / "toy.yaml", built)
    write("leaderboards/toy/notes.md")
    folder = formats.default_folder("toy")
    assert folder == Path("leaderboards/toy")
    formats.check_folder(folder, plan.manifest.datasets)
    write(f"leaderboards/toy/{name}")
    with pytest.raises(InputError, match=f"changed since: {name}"):
        formats.check_folder(folder, plan.manifest.datasets)


def test_the_files_that_are_checked_are_those_that_are_written(tmp_path):
    publish(grade(one_cell([], [])), tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {*FILES, "figures.json"}


def test_the_default_folder_is_updated_until_a_file_in_it_is_edited(built):
    for detector in "always", "distance":
        toys.score(built, detector)
        command("leaderboard --zoo zoo")
        assert detector in Path("leaderboards/toy/leaderboard.csv").read_text()
    write("leaderboards/toy/leaderboard.md")
    before = contents("leaderboards")
    with pytest.raises(InputError, match=r"changed since: leaderboard\.md\."):
        command("leaderboard --zoo zoo --threshold own")
    assert contents("leaderboards") == before


def test_a_published_leaderboard_is_no_default(built, tmp_path):
    toys.score(built, "always")
    shutil.copytree(PUBLISHED, "leaderboards/toy")
    before = contents("leaderboards")
    command("leaderboard --zoo zoo")
    assert contents("leaderboards") == before
    assert Path("results/leaderboards/toy/index.html").is_file()
    assert formats.default_folder("toy") == Path("results/leaderboards/toy")


def test_a_manifest_of_the_first_release_is_honoured(tmp_path):
    publish(grade(one_cell([5], [0])), tmp_path)
    manifest = json.loads(Path("figures.json").read_text())
    keys = "format_version", "paths", "drawn_from", "checksums"
    write("figures.json", json.dumps({key: manifest[key] for key in keys}))
    assert is_published(grade(one_cell([5], [0])), tmp_path)
    publish(grade(one_cell([], [])), tmp_path)
    assert is_published(grade(one_cell([], [])), tmp_path)
    assert contents("figures") == {}


@pytest.mark.parametrize("finished", [0, 1, 2])
def test_an_interrupted_write_blocks_no_later_one(tmp_path, monkeypatch, finished):
    folder, written, write_bytes = OutputFolder(tmp_path, "figures.json"), [], folders.write_bytes

    def interrupted(path, content):
        if len(written) == finished:
            raise KeyboardInterrupt
        written.append(write_bytes(path, content))

    folder.write({"a": b"1", "b": b"1", "c": b"1"})
    with monkeypatch.context() as patch:
        patch.setattr(folders, "write_bytes", interrupted)
        for content in b"2", b"3":
            written.clear()
            with pytest.raises(KeyboardInterrupt):
                folder.write(dict.fromkeys("adb", content), "second")
    assert not folder.holds("second")
    folder.write({"b": b"4"})
    assert {path.name for path in tmp_path.iterdir()} == {"b", "figures.json"}
    assert Path("b").read_bytes() == b"4"


def test_a_link_is_never_replaced(tmp_path):
    Path("a").symlink_to("elsewhere")
    with pytest.raises(InputError, match="changed since: a"):
        OutputFolder(tmp_path, "figures.json").write({"a": b"1"})


def test_persist_clears_its_own_files_and_no_others(built, persist):  # noqa: F811
    theirs = ["out/figures/persistence_curve_2.png", "out/figures/detection_curve_mine.png"]
    for name in theirs:
        write(name)
    persist(f"{ONE_CELL} --ratios 0 --detector always")
    assert Path("out/figures/detection_curve.png").is_file()
    persist(f"{ONE_CELL} --ratios 0")
    own = "settings.json", "metrics.csv", "summary.md", "figures/persistence_curve.png"
    assert set(map(str, contents("out"))) == {
        *theirs,
        *(f"out/{name}" for name in (*own, "persist-receipt.json")),
    }


def test_the_two_analyses_share_a_folder_and_are_repeated(built):
    for line in "landscape --points 3", "features", "landscape --points 5":
        command(f"analyze {line} --zoo zoo")
    assert len(Path("analysis/toy/landscape.csv").read_text().splitlines()) == 1 + 3 * 25
    assert Path("analysis/toy/features.png").is_file()
