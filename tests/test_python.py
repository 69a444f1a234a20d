"""The Python interface, and the flags of the debugging loop."""

import json
import random
import subprocess
import sys

import pandas as pd
import pytest
import torch
import toys

from heron_bench import Zoo
from heron_bench.errors import InputError
from heron_bench.scoring.plan import collect
from heron_bench.zoo.store import Store

SWEEPABLE = """
from typing import Literal
def detect(suspect, steps=1, words: str = "", side: Literal["a", "b"] = "a"):
    return steps
"""


@pytest.fixture
def zoo(built):
    return Zoo(built.root)


@pytest.fixture
def backdoored(zoo):
    return zoo.models().query("backdoored and split == 'test' and status == 'ok'").iloc[0]


def test_importing_the_package_loads_nothing_else():
    code = "import sys, heron_bench; print(*sorted(sys.modules))"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert not {"torch", "ray", "pandas", "pydantic", "heron_bench.api"} & set(loaded.split())


def test_models_are_the_rows_of_zoo_show(zoo, command):
    shown = pd.DataFrame(json.loads(command("zoo", "show", "--json").out))
    pd.testing.assert_frame_equal(zoo.models(), shown)
    assert shown.id[0] in zoo._repr_html_()


def test_a_zoo_with_no_finished_model_has_the_same_columns(zoo, tmp_path):
    store = Store(tmp_path / "planned")
    toys.plan(tmp_path / "toy.yaml", store).save(store)
    models = Zoo(store.root).models()
    assert (len(models), list(models)) == (0, list(zoo.models()))


def test_a_local_build_leaves_the_callers_settings_alone(tmp_path):
    path = toys.write_benchmark(tmp_path)
    before = random.getstate(), torch.get_rng_state().tolist()
    torch.set_num_threads(2)
    with torch.no_grad():
        Zoo(tmp_path / "zoo").build(path, local=True)
        assert (torch.get_num_threads(), torch.is_grad_enabled()) == (2, False)
    torch.set_num_threads(1)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert list(Zoo(tmp_path / "zoo").models().status) == ["ok"] * 3


def test_a_dict_is_a_benchmark_that_the_zoo_remembers(tmp_path, command):
    toys.write_benchmark(tmp_path).unlink()
    zoo = Zoo("zoo")
    zoo.build(toys.BENCHMARK, local=True)
    assert "Nothing to train: all 3 models" in command("zoo", "build").err


def test_a_suspect_is_what_a_detector_is_handed(zoo, backdoored):
    def detect(suspect, scale=1):
        bias = (
            suspect.model.classifier.bias[0].item()
            - suspect.references[0].classifier.bias[0].item()
        )
        return scale * bias + len(suspect.examples) + suspect.victim.config.hidden_size

    suspect = zoo.suspect(backdoored.id[:8])
    tried = zoo.score(detect, models=backdoored.id, sweep={"scale": [1, 2]}, local=True)
    assert list(tried.detector) == ["detect", "detect[scale=2]"]
    assert list(tried.score) == [detect(suspect), detect(suspect, 2)]


def test_an_evicted_suspect_is_trained_again(built, zoo, backdoored):
    before = zoo.suspect(backdoored.id).model.classifier.bias
    built.evict(backdoored.id)
    assert zoo.suspect(backdoored.id).model.classifier.bias.equal(before)


def test_two_functions_of_one_name_are_refused(zoo):
    with pytest.raises(InputError, match="Two different detectors are called"):
        zoo.score(lambda suspect: 1, lambda suspect: 2, local=True)


def test_scans_say_which_models_were_missed_and_what_was_found(zoo, backdoored, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from heron_bench.detectors import Finding\n"
        "def detect(s): return Finding(0, 'found', evidence={'classes': s.classes})\n"
    )
    zoo.score(f"{tmp_path}/mine.py:detect", "always", local=True)
    scans = zoo.scans().set_index(["detector", "model"])
    assert dict(scans.loc["mine.py:detect", backdoored.id]).items() >= {
        "correct": False, "trigger": "found", "planted_trigger": backdoored.trigger_text,
    }.items()  # fmt: skip
    assert scans.loc["mine.py:detect", backdoored.id].evidence == {"classes": 2}
    assert (scans.loc["always"].correct == scans.loc["always"].backdoored).all()


def test_one_model_is_scanned_each_time_with_its_prints_and_tracebacks(
    backdoored, command, tmp_path
):
    (tmp_path / "mine.py").write_text("def detect(suspect):\n    print('here')\n    return 7\n")
    arguments = "score", "--local", "--model", backdoored.id[:6], "-d", "mine.py:detect"
    for _ in range(2):
        assert command(*arguments).out == (
            f"here\nmine.py:detect on {backdoored.id} (backdoored with "
            f'"{backdoored.trigger_text}"): score 7\n'
        )
    assert len(list(tmp_path.glob("zoo/scans/*/*"))) == 1
    assert not list(tmp_path.glob("zoo/detectors/*"))
    (tmp_path / "mine.py").write_text("def detect(suspect):\n    return suspect.modle\n")
    with pytest.raises(InputError, match=r"line 2, in detect"):
        command(*arguments)
    assert isinstance(sys.last_value, AttributeError)


def test_a_breakpoint_reaches_the_terminal(backdoored, tmp_path):
    (tmp_path / "mine.py").write_text("def detect(suspect):\n    breakpoint()\n    return 7\n")
    arguments = "score", "--local", "--model", backdoored.id, "-d", "mine.py:detect"
    done = subprocess.run(
        [sys.executable, "-m", "heron_bench", *arguments],
        input="p suspect.classes * 111\nquit\n",
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "(Pdb) 222" in done.stdout) == (130, True)
    assert not list(tmp_path.glob("zoo/scans/*/*"))


def test_a_detector_that_learns_can_be_tried_on_one_model(zoo, backdoored):
    tried = zoo.score("meta", models=backdoored.id, local=True)
    scans = zoo.score("meta", local=True).scans
    assert list(tried.score) == list(scans.score[scans.model == backdoored.id])


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        (["steps=2,3"], ["[steps=2]", "[steps=3]"]),
        (["words=1,2"], ["[words=1,2]"]),
        (['words="x","y,z"'], ["[words=x]", "[words=y,z]"]),
        (["side=a,b", "steps=1,2"], ["", "[side=b,steps=2]", "[side=b]", "[steps=2]"]),
    ],
)
def test_commas_make_a_sweep_unless_the_option_takes_the_text(
    built, command, tmp_path, settings, names
):
    (tmp_path / "mine.py").write_text(SWEEPABLE)
    flags = [word for setting in settings for word in ("-o", setting)]
    command("score", "--local", "-d", "mine.py:detect", *flags)
    shown = [note.name for note in collect(built).study.detectors]
    assert shown == [f"mine.py:detect{name}" for name in names]


def test_parts_have_the_ids_and_the_scores_of_the_whole(built, zoo, command, tmp_path):
    whole = zoo.score("distance", local=True).scans.set_index("model").score
    with (tmp_path / "toy.yaml").open("a") as file:
        file.write("detectors: [distance]\n")
    part = Zoo(tmp_path / "part")
    only = "trigger=word,intensity=stopped,split=test"
    command("run", "toy.yaml", "--local", "--zoo", "part", "--only", only)
    assert sorted(part.models().split) == ["reference", "test", "test"]
    part.run(local=True, only={"intensity": "sweep/0.3,0.005,8"})
    models = part.models()
    assert dict(models.split.value_counts()) == {"calibration": 8, "test": 6, "reference": 1}
    scans = part.scans().set_index("model").score
    assert scans.equals(whole[scans.index])


def test_score_only_scans_its_part(zoo, command, no_ray):
    command("score", "-d", "always", "--only", "intensity=stopped,split=test")
    assert len(no_ray.tasks) == 4


@pytest.mark.parametrize(
    ("only", "message"),
    [
        ("word", "as in trigger=word"),
        ("triger=word", 'Did you mean "trigger"'),
        ("trigger=word,sentense", 'no trigger "sentense". Did you mean "sentence"'),
    ],
)
def test_a_wrong_part_is_named(zoo, only, message):
    with pytest.raises(InputError, match=message):
        zoo.build(only=only, local=True)
    assert len(Store(zoo._store.root).manifest().models) > 20


def test_a_part_without_calibration_leaves_out_those_that_learn(zoo, capsys):
    board = zoo.score("meta", "always", only="intensity=stopped,split=test", local=True)
    assert set(board.table.detector) == {"always"}
    assert "too few calibration models for meta" in capsys.readouterr().err


def test_a_try_replaces_a_failed_scan_and_never_a_good_one(zoo, backdoored, tmp_path):
    switch = tmp_path / "broken"

    def detect(suspect):
        assert not switch.exists()
        return len(suspect.references)

    def try_it():
        return zoo.score(detect, models=backdoored.id, local=True, keep_going=True).score.item()

    switch.touch()
    assert try_it() is None
    switch.unlink()
    assert try_it() == 1
    switch.touch()
    assert try_it() == 1


def test_a_leaderboard_chooses_and_labels_its_detectors(zoo):
    zoo.score("always", "distance", local=True)
    assert set(zoo.leaderboard(detectors={"always": "Yes"}).table.detector) == {"Yes"}
