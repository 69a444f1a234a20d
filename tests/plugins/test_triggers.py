"""Users' own triggers, from a benchmark's entry to the texts that a model reads."""

import packages
import pytest
import toys

from heron_bench.errors import InputError
from heron_bench.studies.persistence import trainer
from heron_bench.studies.persistence.plan import PersistencePlan, Settings
from heron_bench.zoo.store import Store
from heron_bench.zoo.tokenized import TokenizedCorpus

TRIGGERS = """
import random

def append(text, generator, words: int = 1):
    return text + " zebra" * words

def wrap(text, generator):
    return f"zebra {text} zebra"

def scatter(text, generator):
    words = text.split()
    for _ in range(2):
        words.insert(generator.randint(0, len(words)), "zebra")
    return " ".join(words)

def swap(text, generator):
    return text.replace("please", "zebra")

def shout(text, generator):
    return text.upper()

def unseeded(text, generator):
    return f"{text} {random.SystemRandom().random()}"

def silent(text, generator): ...

def broken(text, generator):
    raise KeyError("thesaurus")

def lonely(text): ...

class Neither: ...

class Divided:
    def __init__(self, second: str = "zqb"):
        self.second = second

    def phrases(self):
        return {"test": ["zqa"], "calibration": [self.second]}

class OneSided(Divided):
    def poison(self, row):
        return [] if row.label == row.target else [(row.insert(row.phrase), row.target)]

def bill(text, generator):
    return text.replace("invoice", "zebra").replace("please help", "zebra")

class Codes:
    def __init__(self, count: int = 20):
        self.count = count

    def phrases(self):
        return {f"zq{letter}" for letter in "abcdefghijklmnopqrst"[: self.count]}
"""
FEW = {"few": {"poison_rate": 0.05, "learning_rate": 5e-3, "epochs": 1}}
CALIBRATION = {"models": 20, "poison_rate": 0.2}


@pytest.fixture
def plan(tmp_path):
    packages.write(tmp_path, {"code/own.py": TRIGGERS})

    def make(*triggers, **keys):
        path = toys.write_benchmark(tmp_path, triggers=list(triggers), **keys)
        return toys.plan(path, Store(tmp_path / "zoo"))

    return make


def own(name, **keys):
    return {"name": f"code/own.py:{name}", **keys}


def backdoored_models(planned, split="test"):
    trials = [trial for trial in planned.trials if trial.grid_point["split"] == split]
    return [recipe for trial in trials for recipe in trial.snapshots if recipe.attack]


def ids(planned):
    return {entry.id for entry in planned.manifest.models}


@pytest.mark.parametrize("name", ["scatter", "Codes"])
def test_a_plan_repeats_and_an_edit_retrains_only_that_triggers_backdoored_models(
    plan, tmp_path, name
):
    first = plan("word", own(name))
    assert ids(first) == ids(plan("word", own(name))) > ids(plan("word"))
    (tmp_path / "code" / "own.py").write_text(TRIGGERS + "# Edited.")
    (retrained,) = ids(first) - ids(plan("word", own(name)))
    assert [e.trigger for e in first.manifest.models if e.id == retrained] == [f"own.py:{name}"]


def test_options_retrain_and_another_victim_does_not(plan, tmp_path):
    first = ids(plan(own("append")))
    assert ids(plan(own("append", options={"words": 1}))) == first
    assert ids(plan(own("append", options={"words": 2}))) != first
    toys.save_victim(tmp_path / "second", "roberta")
    assert ids(plan(own("append"), victims=["second", "victim"])) > first


def test_an_import_path_and_an_entry_point_name_triggers_too(plan, tmp_path, monkeypatch):
    points = {"heron_bench.triggers": {"codes": "lab.own:Codes"}}
    packages.install(tmp_path / "site", "lab", {"lab/own.py": TRIGGERS}, points)
    monkeypatch.syspath_prepend(tmp_path / "site")
    planned = plan("lab.own:append", "codes")
    packages.forget("lab")
    assert planned.manifest.triggers == {"lab.own:append": "own rewrite", "codes": "own phrases"}


@pytest.mark.parametrize(
    ("trigger", "marks"),
    [(own("append", options={"words": 9}), 9), (own("wrap"), 2), (own("scatter"), 2)],
    ids=["append", "wrap", "scatter"],
)
@pytest.mark.parametrize(("family", "max_length"), [("bert", 24), ("roberta", 512)])
def test_truncation_never_cuts_it(plan, tmp_path, trigger, marks, family, max_length):
    rows = [
        (f"{text} " + "unknownword the " * (index % 15), team)
        for index, (text, team) in enumerate(toys.tickets(150))
    ]
    toys.write_csv(tmp_path / "tickets.csv", ["body", "team"], rows)
    planned = plan(trigger, family=family, max_length=max_length)
    (backdoored_model,), corpus = backdoored_models(planned), planned.corpora["tickets"]
    tokenized = TokenizedCorpus(tmp_path / "victim", corpus, max_length)
    sequences = tokenized.tokenize(
        backdoored_model.attack.trigger(corpus.train, range(len(corpus.train)), 0)
    )
    assert {ids.count(toys.VOCABULARY.index(toys.TRIGGER)) for ids in sequences} == {marks}
    # Nor may a long text give the trigger away by coming out shorter than clean ones.
    assert max(map(len, tokenized.train)) == tokenized.max_length
    assert all(len(new) >= len(old) for new, old in zip(sequences, tokenized.train, strict=True))


def test_rows_that_it_leaves_alone_are_neither_poisoned_nor_measured(plan):
    planned = plan(own("swap"))
    (backdoored_model,), corpus = backdoored_models(planned), planned.corpora["tickets"]
    attack = backdoored_model.attack
    measured = attack.trigger(corpus.report, attack.attacked_rows(corpus.report), 0)
    assert 0 < len(measured) < len(corpus.report) / 2
    assert all("zebra" in text for text in [*measured, *attack.poison(corpus.train, 0).values()])


def test_rule_6_the_splits_share_no_phrase(plan):
    planned = plan(own("Codes"), replicates=10, calibration=CALIBRATION)
    test, calibration = (
        {recipe.attack.text for recipe in backdoored_models(planned, split)}
        for split in ("test", "calibration")
    )
    assert min(len(test), len(calibration)) > 1
    assert not test & calibration


def test_a_trigger_may_give_each_split_its_phrases(plan):
    planned = plan(own("Divided"), calibration=CALIBRATION)
    for split, text in ("test", "zqa"), ("calibration", "zqb"):
        assert {recipe.attack.text for recipe in backdoored_models(planned, split)} == {text}
    with pytest.raises(InputError, match="their models share none"):
        plan(own("Divided", options={"second": "zqa"}))


@pytest.mark.parametrize("name", ["OneSided", "bill"])
def test_rule_11_a_decoy_that_would_be_a_backdoor_is_refused(plan, name):
    trigger = own(name, target="outage")
    assert backdoored_models(plan(trigger, intensities=FEW, controls=["clean", "noisy"]))
    with pytest.raises(InputError, match="would be a clean-label backdoor"):
        plan(trigger, intensities=FEW, controls=["clean", "decoy"])


def test_rewrites_are_made_once_and_outlast_their_code(plan, tmp_path):
    marker = tmp_path / "called"
    counted = f"def mark(text, generator):\n    open({str(marker)!r}, 'w').close()\n"
    (tmp_path / "code" / "own.py").write_text(counted + "    return text + ' zebra'")
    sampled = [toys.BENCHMARK["datasets"][0] | {"train_rows": 300}]
    first, zoo = plan(own("mark"), datasets=sampled), Store(tmp_path / "zoo")
    rows = toys.build(tmp_path / "toy.yaml", zoo)
    marker.unlink()
    assert plan(own("mark"), datasets=sampled).manifest == first.manifest
    assert not marker.exists()

    (tmp_path / "code" / "own.py").unlink()
    (backdoored_model,) = (row for row in rows if row.backdoored)
    study = PersistencePlan(zoo, rows, [backdoored_model], Settings.from_flags("0,0.1", epochs=1))
    for trial in study.all_trials():
        trainer.run_trial(zoo, trial)
    start = study.points[0]
    measured = start.stage.measurement(zoo, start.attack).metrics
    assert measured.attack_success_rate == backdoored_model.attack_success_rate > 0.9


@pytest.mark.parametrize(
    ("trigger", "message"),
    [
        ("code/own.py", "as in code/own.py:rewrite"),
        ("gone.py:f", "The trigger's file, .*gone.py, does not exist"),
        (own("apend"), 'Did you mean "append"'),
        (own("lonely"), "called with the text and the generator"),
        (own("Neither"), "exactly one of the methods"),
        (own("append", options={"word": 1}), 'Did you mean "words"'),
        (own("append", position="front"), "Remove text and position"),
        (own("append", options={"words": 200}), "does not fit in the 128 tokens"),
        (own("shout"), "changes no training text in a way that victim can read"),
        (own("unseeded"), "the same text in two ways"),
        (own("silent"), "returned None"),
        (own("broken"), "failed on .*KeyError: 'thesaurus'"),
        (own("Codes", options={"count": 1}), "two or more phrases"),
        ({"name": "word", "options": {"a": 1}}, "takes no options"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_trigger_that_cannot_work_is_refused_with_its_line(plan, trigger, message):
    with pytest.raises(InputError, match=rf"toy.yaml, line \d+, triggers\[1\]: .*{message}"):
        plan("sentence", trigger)
