"""The manual's examples work."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import packages
import pytest
import toys
import yaml

from heron_bench import Zoo
from heron_bench.config.file import load_benchmark
from heron_bench.scoring.selection import choose_detectors
from heron_bench.zoo.store import Store

ROOT = Path(__file__).parents[1]
PLUGINS = ROOT / "docs" / "plugins.md"
OWN_ATTACKS = ROOT / "docs" / "own-attacks.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def assert_scores_every_model(results):
    assert {scan.error for scan in results.scans} == {None}
    assert len({scan.score for scan in results.scans}) > 1


@pytest.fixture
def plugin_examples(tmp_path, monkeypatch):
    """The pages' files, each under the name in its first line, with its package installed."""
    pages = PLUGINS.read_text() + OWN_ATTACKS.read_text()
    for name, content in re.findall(r"```\w+\n# (\S+)\n(.*?)```", pages, re.DOTALL):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    project = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]
    site = tmp_path / "site"
    packages.install(site, project["name"], entry_points=project["entry-points"])
    shutil.move(tmp_path / project["name"], site)
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)
    yield
    packages.forget(project["name"])


def test_the_readmes_detector_scores_every_model(built, tmp_path):
    (tmp_path / "mine.py").write_text(blocks("README.md", "python")[0])
    assert_scores_every_model(toys.score(built, f"{tmp_path}/mine.py:detect")[0])


@pytest.mark.parametrize(
    ("name", "setting"),
    re.findall(r"^heron-bench score --detector (\S+)(?: -o (\S+))?$", PLUGINS.read_text(), re.M),
)
def test_the_example_detectors_score_every_model(built, plugin_examples, name, setting):
    (detector,) = choose_detectors([name], setting.split())
    results, _ = toys.score(built, detector.spec.name, **detector.spec.options)
    assert_scores_every_model(results)
    assert results.study.detectors[0].name.startswith(name)


def test_the_notebook_example_scores_every_model(built, plugin_examples):
    (code,) = [block for block in blocks(PLUGINS, "python") if "Zoo(" in block]
    exec(code, {})
    assert_scores_every_model(Zoo("zoo").leaderboard().results)


def test_the_example_sweep_leaves_the_values_that_were_not_removed(
    built, plugin_examples, command, no_ray
):
    (code,) = [block for block in blocks(PLUGINS, "sh") if "--remove" in block]
    # DBS takes too long for a test, so a detector with the same option stands in for it.
    Path("dbs.py").write_text("def detect(suspect, steps: int = 200):\n    return steps\n")
    for line in code.replace("dbs", "dbs.py:detect").splitlines():
        command(*shlex.split(line)[1:])
    assert set(Zoo("zoo").scans().detector) == {"mine.py:detect[texts=20]", "dbs.py:detect"}


def test_the_table_of_commas_holds(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from typing import Literal\n"
        "def detect(suspect, steps: int = 1, side: Literal['a', 'b'] = 'a', words: str = '',\n"
        "           layers: list[int] = []): ...\n"
    )
    rows = re.findall(r"^\| `-o (.+?)` \|.*\| (One|Two) detector", PLUGINS.read_text(), re.M)
    assert len(rows) == 6
    for setting, count in rows:
        detectors = choose_detectors([f"{tmp_path}/mine.py:detect"], shlex.split(setting))
        assert len(detectors) == {"One": 1, "Two": 2}[count], setting


def test_the_example_data_file_is_read(tmp_path, command):
    (tmp_path / "reviews.csv").write_text(blocks("docs/data-files.md", "csv")[0])
    (line,) = blocks("docs/data-files.md", "sh")
    printed = command(*shlex.split(line, comments=True)[1:]).out
    assert "negative" in printed
    assert "positive" in printed


def test_the_example_triggers_plant_backdoors(plugin_examples, tmp_path):
    keys = yaml.safe_load(blocks(OWN_ATTACKS, "yaml")[1])
    hard = {"hard": {"poison_rate": 0.3, "learning_rate": 5e-3, "epochs": 8}}
    zoo = Store(tmp_path / "zoo")
    rows = toys.build(toys.write_benchmark(tmp_path, intensities=hard, **keys), zoo)
    rewritten, inserted = (row for row in rows if row.backdoored)
    assert (rewritten.trigger, rewritten.trigger_text) == ("triggers.py:sign_off", None)
    assert (inserted.trigger, inserted.trigger_text[:2]) == ("codes", "xj")
    assert rewritten.status == inserted.status == "ok"
    notes = toys.score(zoo, "always")[0].study.triggers
    assert [note.rewrites for note in notes] == [True, False]


def test_the_example_attack_runs_on_ray_from_the_users_folder(plugin_examples, tmp_path, heron):
    assert len((tmp_path / "attack.py").read_text().splitlines()) < 30
    triggers = yaml.safe_load((tmp_path / "pair.yaml").read_text())["triggers"]
    hard = {"hard": {"poison_rate": 0.4, "learning_rate": 3e-3, "epochs": 40}}
    heron("zoo", "build", toys.write_benchmark(tmp_path, triggers=triggers, intensities=hard))
    (model,) = Zoo("zoo").models().query("backdoored").itertuples()
    assert (model.trigger, model.status) == ("pair", "ok")
    assert model.false_trigger_rate < 0.25 < 0.9 < model.attack_success_rate


def test_the_example_benchmark_loads(tmp_path):
    (tmp_path / "b.yaml").write_text(blocks("docs/benchmarks.md", "yaml")[0])
    assert load_benchmark(tmp_path / "b.yaml").benchmark.name == "tickets"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_name_headings_that_exist(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text())
    targets = [(page.parent / (file or page.name), anchor) for file, anchor in links]
    assert [(file.name, anchor) for file, anchor in targets if anchor not in anchors(file)] == []
