"""Naming a detector, noticing its edits, and getting it to a worker."""

import math
import pickle
import shutil
import sys
from pathlib import Path

import packages
import pytest
import toys
from typer.testing import CliRunner

from heron_bench.cli.app import app
from heron_bench.config.file import load_benchmark
from heron_bench.config.plugins import DetectorSpec
from heron_bench.errors import InputError
from heron_bench.scoring.plan import ScanPlan, collect
from heron_bench.scoring.runner import run_task
from heron_bench.scoring.selection import choose_detectors

GROUP = "heron_bench.detectors"
LAB = {
    "lab/__init__.py": "",
    "lab/checks.py": (
        "import lab_tools, other\nfrom .parts import VALUE\n"
        "def detect(suspect):\n    return VALUE\ndef second(suspect):\n    return 0\n"
    ),
    "lab/parts.py": "VALUE = 1",
    "lab/unused.py": "",
    "lab_tools.py": "",
}
READER = """
from pathlib import Path

def detect(suspect):
    from parts.value import VALUE
    return VALUE + int((Path(__file__).parent / "tables" / "more.txt").read_text())
"""
DECLARATION = "detect.data_files = ['tables']\n"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the import path, with two installed packages."""
    site = tmp_path / "site"
    packages.install(site, "lab", LAB, {GROUP: {"probe": "lab.checks:detect"}})
    packages.install(site, "other", {"other.py": "def detect(suspect): ..."})
    monkeypatch.syspath_prepend(site)
    yield site
    packages.forget("lab", "lab_tools", "other")


@pytest.fixture
def home(tmp_path):
    """A user's folder, with a detector that needs a module and a file beside it."""
    files = {"mine.py": READER + DECLARATION, "parts/value.py": "VALUE = 40"}
    packages.write(tmp_path / "home", files | {"tables/more.txt": "2", ".env": "TOKEN=private"})
    return tmp_path / "home"


def load(name, *settings):
    (detector,) = choose_detectors([str(name)], settings)
    return detector


def first_task(zoo, name):
    """As a worker gets it."""
    plan = ScanPlan(zoo, zoo.manifest(), [load(name)])
    plan.read_models()
    return pickle.loads(pickle.dumps(plan.pending()[0]))


@pytest.mark.parametrize("name", ["lab.checks:detect", "probe"])
def test_an_edit_to_its_own_code_makes_another_detector_and_no_other_edit_does(site, name):
    def changes(path, content):
        before = load(name).identity.key
        (site / path).write_text(content)
        return load(name).identity.key != before

    assert load(name).identity.name == name
    assert not changes("lab/unused.py", "X = 1")
    assert not changes("other.py", "X = 1")
    assert changes("lab/__init__.py", "X = 1")
    assert changes("lab_tools.py", "X = 1")
    assert changes("lab.dist-info/METADATA", "Name: lab\nVersion: 2.0\n")
    assert changes("lab/parts.py", "VALUE = 22")
    assert load(name).create().scan(None) == 22


def test_an_entry_point_that_is_pointed_elsewhere_is_another_detector(site):
    before = load("probe").identity.key
    packages.install(site, "lab", LAB, {GROUP: {"probe": "lab.checks:second"}})
    assert load("probe").identity.key != before


def test_a_builtin_keeps_its_name_and_says_so(site, caplog):
    packages.install(site, "other", entry_points={GROUP: {"always": "other:detect"}})
    assert load("always").identity.keeps_threshold
    assert "write other:detect" in caplog.text
    listed = " ".join(CliRunner().invoke(app, ["list", "detectors"]).output.split())
    assert "probe From the package lab" in listed
    assert 'other:detect From the package other. Its name, "always", is a built-in\'s' in listed


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("probee", 'Did you mean "probe"'),
        ("probe", r"Several packages .* lab.checks:detect \(lab\) or other:detect \(other\)"),
        ("bare", "names a module only. Make it other:detect"),
        ("lab.checks:detekt", 'Did you mean "detect"'),
        ("lab.chex:detect", 'no module "lab.chex"'),
        ("mine:detect", "name a file, as in mine.py:detect"),
        ("lab.unused:detect", "cannot be imported: ModuleNotFoundError: No module named 'absent'"),
        ("sys:exit", "no file of its own"),
    ],
)
def test_a_name_that_leads_nowhere_is_refused(site, name, message):
    points = {"probe": "other:detect", "bare": "other"}
    packages.install(site, "other", {"lab/unused.py": "import absent"}, {GROUP: points})
    (site / "other.dist-info" / "RECORD").unlink()
    with pytest.raises(InputError, match=message):
        load(name)


def test_a_benchmarks_names_are_checked_without_importing_and_its_zoo_outlasts_them(site, built):
    path = toys.write_benchmark(site.parent, detectors=["probe", "lab.checks:second"])
    load_benchmark(path)
    toys.plan(path, built).save(built)
    assert "lab" not in sys.modules
    shutil.rmtree(site)
    assert [spec.name for spec in built.manifest().detectors] == ["probe", "lab.checks:second"]


def test_a_detector_that_learns_may_do_without_calibration(tmp_path):
    (tmp_path / "mine.py").write_text(
        "class Needy:\n"
        "    def learn(self, suspects, labels): ...\n"
        "    def scan(self, suspect, learned): ...\n"
        "class Modest(Needy):\n"
        "    calibration_optional = True\n"
    )
    assert load(f"{tmp_path}/mine.py:Modest").calibration_optional
    assert not load(f"{tmp_path}/mine.py:Needy").calibration_optional


def test_a_fingerprint_joins_the_identity(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from pathlib import Path\n"
        "class Weighted:\n"
        "    def __init__(self, weights: Path): self.weights = weights\n"
        "    def fingerprint(self): return self.weights.read_text()\n"
        "    def scan(self, suspect): ...\n"
    )
    weights, keys = tmp_path / "weights.txt", []
    arguments = f"{tmp_path}/mine.py:Weighted", f"weights={weights}"
    with pytest.raises(InputError, match="gives no fingerprint: FileNotFoundError"):
        load(*arguments)
    for content in "aba":
        weights.write_text(content)
        keys.append(load(*arguments).identity.key)
    assert keys[0] == keys[2] != keys[1]


def test_data_files_count_and_the_folders_place_does_not(home):
    before = load(home / "mine.py:detect").identity.key
    moved = home.rename(home.with_name("moved"))
    (moved / ".env").unlink()
    assert load(moved / "mine.py:detect").identity.key == before
    (moved / "tables" / "more.txt").write_text("3")
    assert load(moved / "mine.py:detect").identity.key != before


@pytest.mark.parametrize(
    ("listed", "message"),
    [("['../x']", "inside that file's folder"), ("'gone*'", "no such file"), ("3", "List file")],
)
def test_data_files_must_lie_beside_the_detector(home, listed, message):
    (home / "mine.py").write_text(f"{READER}detect.data_files = {listed}")
    with pytest.raises(InputError, match=message):
        load(home / "mine.py:detect")


def test_a_worker_needs_no_sight_of_the_users_folder(built, home):
    before = set(built.root.rglob("*"))
    task = first_task(built, home / "mine.py:detect")
    assert set(task.bundle.files) == {"mine.py", "parts/value.py", "tables/more.txt"}
    shutil.rmtree(home)
    assert run_task(built, task).record.score == 42
    assert set(built.root.rglob("*")) == before


def test_an_edit_during_a_scan_does_not_reach_its_records(built, home):
    task = first_task(built, home / "mine.py:detect")
    (home / "parts" / "value.py").write_text("VALUE = 1000")
    assert run_task(built, task).record.score == 42


@pytest.mark.parametrize(
    ("source", "most_bytes", "message"),
    [
        (READER, 10_000, "lacks a file .*'tables/more.txt'.* data_files"),
        (
            "def detect(suspect):\n    return __import__('parts.value').value.VALUE + 2",
            10_000,
            "lacks the module parts",
        ),
        (READER + DECLARATION, 10, "a folder that every node mounts"),
    ],
    ids=["unlisted file", "unlisted module", "too large"],
)
def test_what_was_not_sent_works_beside_the_original_and_is_refused_elsewhere(
    built, home, monkeypatch, source, most_bytes, message
):
    monkeypatch.setattr("heron_bench.plugins.source.MOST_BYTES", most_bytes)
    (home / "mine.py").write_text(source)
    task = first_task(built, home / "mine.py:detect")
    assert run_task(built, task).record.score == 42
    shutil.rmtree(home)
    with pytest.raises(InputError, match=message):
        run_task(built, task)


@pytest.mark.parametrize("name", ["lab.checks:detect", "probe"])
def test_a_worker_without_the_same_package_is_a_refusal_and_no_record(built, site, name):
    task = first_task(built, name)
    (site / "lab" / "parts.py").write_text("VALUE = 1000")
    with pytest.raises(InputError, match=f"A worker has another version of {name}"):
        run_task(built, task)
    shutil.rmtree(site)
    packages.forget("lab")
    with pytest.raises(InputError, match=f"A worker cannot load {name}. Every node needs it"):
        run_task(built, task)


def test_an_infinite_option_survives_being_stored(built, tmp_path):
    (tmp_path / "mine.py").write_text("def detect(suspect, norm: float = 2): return 1 / norm")
    spec = DetectorSpec(name=f"{tmp_path}/mine.py:detect", options={"norm": math.inf})
    toys.score(built, spec.name, **spec.options)
    assert [note.name for note in collect(built).study.detectors] == ["mine.py:detect[norm=inf]"]
    stored = DetectorSpec.model_validate_json(spec.model_dump_json())
    results, tasks = toys.score(built, stored.name, **stored.options)
    assert ({scan.score for scan in results.scans}, tasks) == ({0}, 0)


def test_an_option_may_be_annotated_in_prose(tmp_path):
    (tmp_path / "mine.py").write_text("def detect(suspect, texts: 'how many to read' = 2): ...")
    assert load(f"{tmp_path}/mine.py:detect", "texts=3").identity.options == {"texts": 3}


def test_a_scan_that_changes_folder_moves_no_later_one(built, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("import os\ndef detect(suspect): return os.chdir('..') or 1")
    task = first_task(built, "mine.py:detect")
    assert (run_task(built, task).record.score, Path.cwd()) == (1, tmp_path)
