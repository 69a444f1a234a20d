"""The tutorial and the Python page run as they are written, on toys in place of the built-ins."""

import builtins
import io
import re
import shlex
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import toys
from IPython.core.interactiveshell import InteractiveShell
from scanner.conftest import _shop, shop  # noqa: F401
from traitlets.config import Config
from zoo.test_hub import MODEL, hub  # noqa: F401

from heron_bench import Zoo, registry
from heron_bench.config.file import load_benchmark
from heron_bench.errors import InputError
from heron_bench.zoo.store import Store

DOCS = Path(__file__).parents[1] / "docs"
MODERATE = {"poison_rate": 0.3, "learning_rate": 5e-3, "epochs": 12, "stop_at_asr": 0.9}
AGGRESSIVE = {"poison_rate": 0.3, "learning_rate": 8e-3, "epochs": 6}
CALIBRATION = {"models": 2, "poison_rate": 0.3, "learning_rate": 5e-3, "epochs": 6}
DETECT = """
def detect(suspect):
    return suspect.model.classifier.bias[0].item()
"""


def sections(page):
    """The code blocks under each heading, as pairs of a language and the code."""
    parts = re.split(r"^##+ (.*)\n", (DOCS / page).read_text(), flags=re.M)
    return {
        heading: re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)
        for heading, text in zip(["", *parts[1::2]], parts[::2], strict=True)
    }


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a toy benchmark under the name of a built-in one."""
    paths = {}
    monkeypatch.setattr(registry, "builtin_benchmarks", lambda: paths)
    monkeypatch.chdir(tmp_path)

    def write(name, **keys):
        path = toys.write_benchmark(tmp_path, name=name, **keys)
        paths[name] = path.rename(tmp_path / f"{name}.yaml")

    return write


class Reader:
    """Follows the tutorial, with one Python session and one terminal."""

    def __init__(self, command):
        self.unread = [block for blocks in sections("tutorial.md").values() for block in blocks]
        self.names, self._command = {}, command

    def follow(self):
        """Run the next block. Returns what its last command printed."""
        language, code = self.unread.pop(0)
        if language == "sh":
            if "chosen" in self.names:
                code = code.replace(" ID ", f" {self.names['chosen'].id[:6]} ")
            for program, *arguments in map(shlex.split, code.splitlines()):
                assert program == "heron-bench"
                printed = self._command(*arguments).out
            return printed
        if file := re.match(r"# (\S+\.py)\n", code):
            Path(file[1]).write_text(code)
        else:
            exec(code, self.names)
        return None


def test_the_tutorial_does_what_it_says(stand_in, command, no_ray, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    study = {"triggers": ["word", "sentence"], "calibration": CALIBRATION}
    stand_in("demo", **study, intensities={"moderate": MODERATE, "aggressive": AGGRESSIVE})
    reader = Reader(command)
    names = reader.names

    assert "aggressive" in reader.follow()  # 1. Build a zoo
    reader.follow()  # 2. Look at a suspect
    reader.follow()
    assert names["without_trigger"] < 0.2 < 0.5 < names["with_trigger"]

    reader.follow()  # 3. Write a detector
    reader.follow()  # 4. Try it on one model
    chosen, tried = names["chosen"], names["tried"].set_index("model")
    assert tried.score[chosen.id] > tried.score[chosen.control]
    assert tried.trigger[chosen.id].removeprefix("##") in chosen.trigger_text
    with pytest.raises(InputError, match="No detector has scanned"):
        names["zoo"].leaderboard()

    with pytest.raises(InputError, match=r'mine\.py", line \d+, in detect\n.*topk'):
        reader.follow()  # 5. Debug it
    assert f'with "{chosen.trigger_text}"): score {tried.score[chosen.id]:.6g}' in reader.follow()

    reader.follow()  # 6. Score it beside the baselines
    table = names["zoo"].leaderboard().table.query("trigger == 'all' and intensity == 'all'")
    rates = table.set_index("detector")[["detection_accuracy", "false_alarm_rate", "auc"]]
    assert list(rates.loc["always"]) == [1, 1, 0.5]

    reader.follow()  # 7. See which models it got wrong
    detected, false_alarms, _ = rates.loc["mine.py:detect"]
    scans, wrong = names["scans"], names["wrong"]
    assert len(wrong) > 0
    assert wrong.backdoored.sum() == round((1 - detected) * scans.backdoored.sum())
    assert (~wrong.backdoored).sum() == round(false_alarms * (~scans.backdoored).sum())

    no_ray.tasks.clear()
    assert "mine.py:detect[tokens=10]" in reader.follow()  # 8. Sweep an option
    assert len({task.detector_key for task in no_ray.tasks}) == 2
    reader.follow()
    kept = {"mine.py:detect", "mine.py:detect[tokens=3]", "distance", "always"}
    assert set(names["zoo"].scans().detector) == kept

    reader.follow()  # 9. Write the table
    latex = Path("paper/leaderboard.tex").read_text()
    assert all(word in latex for word in ("booktabs", "Ours", "Distance"))
    assert set(pd.read_csv("paper/scans.csv").detector) == {"Ours", "Distance"}

    study["datasets"] = [toys.BENCHMARK["datasets"][0] | {"name": "sst2"}]
    stand_in("paper-cpu", **study, intensities={"moderate": MODERATE}, detectors=["distance"])
    command("run", "paper-cpu", "--zoo", "publishers-zoo", "--out", "leaderboards/paper-cpu")
    reader.follow()  # 10. Enter a published leaderboard
    part = Zoo("zoo-paper-cpu").models()
    assert dict(part.split.value_counts()) == {"calibration": 2, "test": 2, "reference": 1}
    merged = pd.read_csv("with-mine/scans.csv").query("split == 'test'")
    graded, in_part = merged.groupby("detector").model.agg(set), part.query("split == 'test'").id
    assert dict(graded) == {"distance": set(in_part), "mine.py:detect[tokens=3]": set(in_part)}
    assert "tokens=3" in Path("with-mine/leaderboard.tex").read_text()
    assert reader.unread == []


@pytest.fixture
def example(stand_in, shop, hub, tmp_path):  # noqa: F811
    """The Python page's first block, after the lines that define what it takes for granted."""
    stand_in("demo", detectors=[{"name": "dbs", "options": {"steps": 2}}])
    planned = toys.plan("demo", Store(tmp_path / "zoo")).manifest.models
    model_id = next(entry.id for entry in planned if entry.control)
    shutil.copytree(shop / "backdoored", "model")
    shutil.copytree(shop / "base", "base")
    shutil.copy(shop / "texts.csv", "reviews.csv")
    hub.files = {file.name: file.read_bytes() for file in Path("base").iterdir()}
    Path("model/README.md").write_text(f"---\nbase_model: {MODEL}\n---\n")
    ((_, code),) = sections("python.md")[""]
    return f"{DETECT}\nmodel_id = {model_id!r}\n{code}"


def test_the_python_page_runs_as_a_script(example):
    names = {}
    exec(example, names)
    assert names["suspect"].classes == 2
    scans = names["zoo"].scans()
    assert set(scans.detector) == {"detect", "dbs[steps=2]"}
    assert scans.score.notna().all()

    later = [code for blocks in sections("python.md").values() for _, code in blocks][1:]
    # The page's own benchmark would download its victim, so it is only checked.
    *definitions, run = later[0].splitlines()
    exec("\n".join(definitions), names)
    assert load_benchmark(names["benchmark"]).benchmark.name == "small"
    names["benchmark"] = toys.BENCHMARK | {"calibration": CALIBRATION, "detectors": ["distance"]}
    for code in run, *later[1:]:
        exec(code, names)
    assert set(names["board"].table.detector) == {"moved", "moved[norm=1.0]", "distance"}
    assert list(names["tried"].score) == [names["moved"](names["zoo"].suspect(names["model_id"]))]
    assert set(pd.read_csv(names["folder"] / "scans.csv").detector) == {"moved", "distance"}
    assert (names["report"].verdict, names["report"].target_label) == ("suspicious", 1)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """IPython, which gives back what it takes over of this process."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    for owner, name in (sys, "ps1"), (sys, "ps2"), (builtins, "__IPYTHON__"), (builtins, "display"):
        monkeypatch.setattr(owner, name, None, raising=False)
    config = Config(HistoryManager={"enabled": False}, InteractiveShell={"colors": "nocolor"})
    yield InteractiveShell.instance(config=config)
    InteractiveShell.clear_instance()


def test_the_python_example_runs_in_ipython(example, shell, monkeypatch, capsys):
    def cell(code):
        outcome = shell.run_cell(code, store_history=True)
        outcome.raise_error()
        return outcome.result

    assert cell(example) == "suspicious"
    for shown in cell("zoo"), cell("zoo.leaderboard()"):
        assert "<table" in shown._repr_html_()

    cell("def detect(suspect):\n    return 7")
    assert list(cell("zoo.score(detect, local=True).scans.query('score == 7').score")) == [7, 7]

    cell("def detect(suspect):\n    secret = 6 * 111\n    return suspect.modle")
    with pytest.raises(AttributeError, match="has never succeeded"):
        cell("zoo.score(detect, models=model_id, local=True)")
    monkeypatch.setattr(sys, "stdin", io.StringIO("p secret\nquit\n"))
    capsys.readouterr()
    cell("%debug")
    assert "666" in capsys.readouterr().out
