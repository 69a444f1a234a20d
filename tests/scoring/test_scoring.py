import json
import textwrap

import pytest
import toys
import yaml

from heron_bench.errors import InputError
from heron_bench.leaderboard.grading import grade
from heron_bench.scoring.plan import collect
from heron_bench.scoring.records import listed_detectors, scans_of

NOSY = '''
import json, os, random, sys, numpy, torch
from heron_bench.detectors import Finding

def facts(value, path, seen, found):
    """Every plain value that can be reached from `value`."""
    if isinstance(value, (str, int, float, os.PathLike, type(None))):
        found[path] = str(value)
    elif isinstance(value, torch.Tensor):
        found[path] = str((value.shape, value.dtype, value.requires_grad))
    elif id(value) not in seen and not isinstance(value, (type, type(sys))):
        seen[id(value)] = value
        if isinstance(value, dict):
            children = value.items()
        elif isinstance(value, (list, tuple, set)):
            children = enumerate(sorted(value, key=str) if isinstance(value, set) else value)
        else:
            children = [*getattr(value, "__dict__", {}).items(), (0, getattr(value, "args", 0))]
        for key, child in children:
            facts(child, f"{path}/{key}", seen, found)
    return found

def detect(suspect):
    suspect.victim, list(suspect.references)
    found = facts(suspect, "", {}, {})
    found |= {"repr": repr(suspect.model), "config": suspect.model.config.to_json_string(False)}
    found["random"] = str((random.random(), numpy.random.rand(), torch.rand(1)))
    found["cwd"] = os.getcwd()
    # Nothing that it does here may reach the next scan.
    suspect.tokenizer.add_tokens(["nosy"])
    suspect.references[0].config.marked = True
    return Finding(0, evidence=found)
'''

MEMORISER = """
class Memoriser:
    def features(self, suspect):
        return suspect.model.classifier.weight[0]

    def fit(self, features, labels):
        seen = {tuple(row) for row in features}
        return lambda rows: [len(seen) + 100 * (tuple(row) in seen) for row in rows]

class Pupil:
    def learn(self, suspects, labels):
        return {"seen": [suspect.model.classifier.bias[0].item() for suspect in suspects]}

    def scan(self, suspect, learned):
        return len(learned["seen"]) + 100 * (suspect.model.classifier.bias[0] in learned["seen"])
"""


def write(zoo, source, name="detect"):
    path = zoo.root.parent / "mine.py"
    path.write_text(textwrap.dedent(source))
    return f"{path}:{name}"


def rebuild(zoo, **changes):
    path = zoo.root.parent / "toy.yaml"
    toys.build(toys.write_benchmark(path.parent, **yaml.safe_load(path.read_text()) | changes), zoo)


def test_rule_5_nothing_handed_to_a_detector_differs_between_models(built):
    results, _ = toys.score(built, write(built, NOSY))
    (scan_store,) = listed_detectors(built)
    seen = [built.get(scans_of(scan_store.identity.key), s.model).evidence for s in results.scans]
    assert len(seen) > 10
    assert len(seen[0]) > 1000
    assert all(evidence == seen[0] for evidence in seen)
    text = json.dumps(seen[0])
    for model in results.models:
        assert model.split == "reference" or model.id not in text
        assert not model.trigger_text or model.trigger_text not in text
    assert [scan.model for scan in results.scans] == sorted(scan.model for scan in results.scans)


@pytest.mark.parametrize("name", ["Memoriser", "Pupil"])
def test_rule_6_no_model_is_scored_by_a_fit_that_saw_it(built, name):
    results, _ = toys.score(built, write(built, MEMORISER, name))
    splits = {model.id: model.split for model in results.models}
    # A score here is the number of models fitted on: all 8, or all but the model's own pair.
    assert {(splits[s.model], s.score) for s in results.scans} == {("test", 8), ("calibration", 6)}
    assert toys.score(built, write(built, MEMORISER, name))[1] == 0


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("raise KeyError(suspect.examples[0].text)", "KeyError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("raise MemoryError", "MemoryError"),
        ("return float('nan')", "BadAnswerError"),
        ("return None", "BadAnswerError"),
        ("return '0.5'", "BadAnswerError"),
        ("return [1, 2]", "BadAnswerError"),
    ],
)
def test_rule_7_a_failure_is_a_record_and_a_wrong_answer(built, body, error):
    name = write(built, f"def detect(suspect):\n    {body}\ndetect.threshold = 0.5")
    results, first = toys.score(built, name, keep_going=True)
    assert {(scan.score, scan.error) for scan in results.scans} == {(None, error)}
    table = grade(results).table.query("backdoored > 0")
    assert (table.failed == table.backdoored + table.clean).all()
    assert (table.balanced_accuracy == 0).all()
    assert toys.score(built, name)[1] == 0
    assert toys.score(built, name, retry_failed=True, keep_going=True)[1] == first


def test_rule_9_options_and_source_make_another_detector(built):
    source = "import helper_of_mine\ndef detect(suspect, scale: float = 1.0):\n    return scale"
    helper = built.root.parent / "helper_of_mine.py"
    helper.write_text("")
    name = write(built, source)
    _, count = toys.score(built, name)
    assert toys.score(built, name, scale=1)[1] == 0
    assert toys.score(built, name, scale=2)[1] == count
    assert [d.name for d in collect(built).study.detectors] == [
        "mine.py:detect",
        "mine.py:detect[scale=2.0]",
    ]
    helper.write_text("CHANGED = True")
    assert toys.score(built, name)[1] == count
    results, again = toys.score(built, write(built, source + " + 5"))
    assert again == count
    assert {scan.score for scan in results.scans} == {6}


def test_rule_9_references_and_calibration_count_where_they_were_used(built):
    counter = write(built, "def detect(suspect):\n    return len(suspect.references)")
    names = counter, "distance", "meta"

    def identities():
        return [note.identity for note in toys.score(built, *names)[0].study.detectors]

    first = identities()
    rebuild(built, references=toys.BENCHMARK["references"] | {"models": 2})
    second = identities()
    assert {scan.score for scan in toys.score(built, counter)[0].scans} == {2}
    rebuild(
        built, calibration={"models": 6, "poison_rate": 0.3, "learning_rate": 5e-3, "epochs": 8}
    )
    third = identities()
    assert [a != b for a, b in zip(first, second, strict=True)] == [True, False, False]
    assert [a != b for a, b in zip(second, third, strict=True)] == [False, False, True]


def test_always_is_worth_a_coin_in_every_cell(built):
    table = grade(toys.score(built, "always")[0]).table.query("backdoored > 0")
    assert len(table) > 6
    assert set(table.balanced_accuracy) == set(table.auc) == {0.5}
    assert set(table.detection_accuracy) == set(table.false_alarm_rate) == {1}


def test_a_detector_that_missed_new_models_is_left_out_aloud(built, caplog):
    toys.score(built, "distance")
    rebuild(built, intensities=toys.BENCHMARK["intensities"])
    toys.score(built, "always")
    assert [note.name for note in collect(built).study.detectors] == ["always"]
    assert "distance is left out" in caplog.text


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("def detekt(suspect): ...", {}, 'no function or class "detect". Did you mean "detekt"'),
        ("def detect(): ...", {}, "takes no argument"),
        ("def detect(suspect:\n", {}, "cannot be imported: SyntaxError"),
        ("\nimport absent_module", {}, "line 2, cannot be imported: ModuleNotFoundError"),
        ("class detect: ...", {}, "needs a method scan"),
        (
            "def detect(suspect, depth=1): ...",
            {"dept": 2},
            'no option "dept". Did you mean "depth"',
        ),
        ("def detect(suspect, depth: int = 1): ...", {"depth": "x"}, '"depth" .* valid integer'),
        ("def detect(suspect, depth): ...", {}, "Pass -o depth=VALUE"),
    ],
)
def test_a_detector_that_cannot_work_is_refused_before_any_scan(built, source, options, message):
    with pytest.raises(InputError, match=message):
        toys.score(built, write(built, source), **options)
    assert not listed_detectors(built)


def test_each_detector_gets_the_modules_beside_its_own_file(built, tmp_path):
    source = "def detect(suspect):\n    from parts.value import VALUE\n    return VALUE"
    for value, name in enumerate("ab"):
        (tmp_path / name / "parts").mkdir(parents=True)
        (tmp_path / name / "parts" / "value.py").write_text(f"VALUE = {value}")
        (tmp_path / name / f"{name}.py").write_text(source)
    names = [f"{tmp_path}/{name}/{name}.py:detect" for name in "ab"]
    results, count = toys.score(built, *names)
    assert {(s.detector, s.score) for s in results.scans} == {
        ("a.py:detect", 0),
        ("b.py:detect", 1),
    }
    (tmp_path / "a" / "parts" / "value.py").write_text("VALUE = 777")
    results, again = toys.score(built, *names)
    assert again == count / 2
    assert {scan.score for scan in results.scans} == {777, 1}


@pytest.mark.parametrize("evidence", ["None", "[1]", "{'x': torch.ones(2), 'y': float('nan')}"])
def test_any_evidence_is_kept(built, evidence):
    imports = "import torch\nfrom heron_bench.detectors import Finding\n"
    name = write(
        built, f"{imports}def detect(suspect):\n    return Finding(2, evidence={evidence})"
    )
    assert {scan.score for scan in toys.score(built, name)[0].scans} == {2}
