"""Users' own triggers that return rows, and their own training methods."""

import pickle
import shutil

import attacked
import packages
import pytest
import toys

from heron_bench.errors import InputError
from heron_bench.models.checkpoint import load_classifier
from heron_bench.training.methods import Lora
from heron_bench.zoo import trainer
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.store import PROBES, Store

TRIGGERS = """
import random

class Repeated:
    def __init__(self, times: int = 2):
        self.times = times

    def prepare(self, texts, labels):
        self.longest = max(len(text.split()) for text in texts)

    def phrases(self):
        return ["zebra", "when"]

    def poison(self, row):
        if len(row.text.split()) == self.longest:
            return []
        return [(row.insert(*[row.phrase] * self.times), row.target), (row.text, row.label)]

class Returning(Repeated):
    def __init__(self, value=None):
        self.value = value

    def poison(self, row):
        return self.value

class Raising(Repeated):
    def poison(self, row):
        return row.txet

class Unprepared(Repeated):
    def prepare(self, texts): ...

class Unseeded(Repeated):
    def poison(self, row):
        return [(f"{row.text} {random.SystemRandom().random()}", row.target)]

class Phraseless:
    def poison(self, row): ...

class CleanLabel(Repeated):
    clean_label = True
"""
METHODS = """
import torch
from weights import BIAS

def train(run, scale: float = 1.0):
    run.fit()
    run.model.classifier.bias.data.fill_(scale * BIAS)

def never(run):
    run.fit(steps=1)

def twice(run):
    run.fit()
    run.fit()

def poisoned_only(run):
    run.fit([row for row in run.rows if row.is_poisoned])

def pairs(run):
    run.fit([("a text", 0)])

def third_class(run):
    run.fit([type(run.rows[0])("a text", 2)])

def foreign(run):
    run.fit(parameters=[torch.nn.Parameter(torch.ones(1))])

def each_row(run):
    run.fit(loss=lambda step: step.logits[:, 0])

def detached(run):
    run.fit(loss=lambda step: step.cross_entropy.item())

def growing(run):
    run.fit()
    run.model.extra = torch.nn.Linear(1, 1)

def halving(run):
    run.fit()
    run.model.half()

def raising(run):
    run.fit(loss=lambda step: step.logit)

def exiting(run):
    raise SystemExit(3)

def diverging(run):
    run.fit(steps=1, loss=lambda step: step.cross_entropy * torch.nan)

def spoiling(run):
    run.fit()
    run.model.classifier.bias.data.fill_(torch.inf)

def blind(): ...

class Idle: ...
"""
FILES = {"code/rows.py": TRIGGERS, "code/ways.py": METHODS, "code/weights.py": "BIAS = 0.25"}
BOTH = {
    "name": "mine",
    "kind": "code/rows.py:Repeated",
    "options": {"times": 3},
    "method": {"name": "code/ways.py:train", "options": {"scale": 2}},
}
QUICK = {
    "intensities": {"short": {"poison_rate": 0.3, "learning_rate": 5e-3, "epochs": 0.4}},
    "references": {"models": 1, "epochs": 0.4},
}


def write(folder, trigger=BOTH):
    if not (folder / "code").exists():
        packages.write(folder, FILES)
        toys.write_csv(folder / "tickets.csv", ["body", "team"], toys.tickets(100))
    return toys.write_benchmark(folder, triggers=[trigger], **QUICK)


def ids(folder, trigger=BOTH):
    """Of the backdoored model and of its control."""
    models = toys.plan(write(folder, trigger), Store(folder / "zoo")).manifest.models
    return next((entry.id, entry.control) for entry in models if entry.control)


def edit(path):
    path.write_text(path.read_text() + "\n# Edited.")


def checksums(zoo):
    return {row.id: row.checksum for row in finished_rows(zoo, zoo.manifest())}


def with_method(name):
    return {"name": "word", "method": f"code/ways.py:{name}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mistakes")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    toys.build(write(folder), Store(folder / "zoo"))
    moved = folder.rename(folder.with_name("moved"))
    return Store(moved / "zoo")


@pytest.fixture
def zoo(original, tmp_path):
    """Built with `BOTH`, in a folder that is gone by now."""
    shutil.copytree(original.root.parent, tmp_path, dirs_exist_ok=True)
    return Store(tmp_path / "zoo")


def test_options_reach_both_and_rows_that_the_trigger_declines_stay_clean(zoo, tmp_path):
    model, control = ids(tmp_path)
    for each in model, control:
        assert load_classifier(zoo.weights(each)).classifier.bias.tolist() == [0.5, 0.5]
    record, corpus = zoo.training_record(model), zoo.corpus(zoo.manifest().datasets["tickets"].key)
    attack, (key,) = record.recipe.attack, zoo.keys(PROBES)
    texts = zoo.get(PROBES, key).triggered.texts
    assert {text.split().count(attack.text) for text in texts} == {3}
    assert len(texts) < len(attack.attacked_rows(corpus.unseen_report))
    assert 0 < record.poisoned_rows < int(0.3 * len(corpus.train))


def test_an_edit_or_an_option_retrains_the_models_that_it_reaches(tmp_path):
    first = ids(tmp_path)

    def retrained(**changes):
        return [new != old for new, old in zip(ids(tmp_path, BOTH | changes), first, strict=True)]

    assert retrained() == [False, False]
    assert retrained(options={"times": 4}) == [True, False]
    assert retrained(method="code/ways.py:train") == [True, True]
    edit(tmp_path / "code" / "rows.py")
    assert retrained() == [True, False]
    edit(tmp_path / "code" / "weights.py")
    assert retrained() == [True, True]


def test_a_built_in_methods_default_is_the_same_model_when_it_is_spelt_out(tmp_path):
    default, same, other = (
        ids(tmp_path, {"name": "word", "method": {"name": "lora", "options": options}})
        for options in ({}, {"rank": Lora.rank}, {"rank": Lora.rank + 1})
    )
    assert default == same != other


def test_a_moved_project_keeps_its_models_and_can_train_them_again(zoo, tmp_path):
    before, models = checksums(zoo), ids(tmp_path)
    assert all(map(zoo.has_weights, models))
    attacked.retrain(zoo, *models)
    assert all(map(zoo.has_weights, models))
    assert checksums(zoo) == before


@pytest.mark.parametrize(("file", "noun"), [("rows.py", "trigger"), ("ways.py", "method")])
def test_evicted_models_are_not_trained_by_a_changed_or_missing_file(zoo, tmp_path, file, noun):
    model, _ = ids(tmp_path)
    edit(tmp_path / "code" / file)
    with pytest.raises(InputError, match=f"The {noun} {file}:.* has changed since"):
        attacked.retrain(zoo, model)
    (tmp_path / "code" / file).unlink()
    with pytest.raises(InputError, match=f"trained again.*The {noun}'s file, .*{file}, does not"):
        attacked.retrain(zoo, model)
    assert zoo.state(model) == "evicted"


@pytest.mark.parametrize("fate", ["gone", "edited"])
def test_a_worker_uses_the_copy_that_it_was_sent(zoo, tmp_path, monkeypatch, fate):
    before, models, run_trial = checksums(zoo), ids(tmp_path), trainer.run_trial

    def elsewhere(store, trial, device):
        if fate == "gone":
            shutil.rmtree(tmp_path / "code", ignore_errors=True)
        else:
            packages.write(tmp_path, {"code/weights.py": "BIAS = 9", "code/rows.py": ""})
        run_trial(store, pickle.loads(pickle.dumps(trial)), device)

    monkeypatch.setattr(trainer, "run_trial", elsewhere)
    attacked.retrain(zoo, *models)
    assert all(map(zoo.has_weights, models))
    assert checksums(zoo) == before


def test_ray_workers_run_both_from_the_users_folder(original, tmp_path, heron):
    write(tmp_path)
    heron("zoo", "build", "toy.yaml", "--gpus-per-task", 0)
    assert checksums(Store(tmp_path / "zoo")) == checksums(original)


def own(name, **keys):
    return {"name": f"code/rows.py:{name}", **keys}


def returning(value):
    return own("Returning", options={"value": value})


@pytest.mark.parametrize(
    ("trigger", "message"),
    [
        (returning(None), r"returned None for .* Return a list of \(text, label\)"),
        (returning("a text"), "returned 'a text'"),
        (returning(["a text", 1]), r"returned \['a text', 1\]"),
        (returning([["a text", 2]]), "with labels from 0 to 1"),
        (returning([["a text", "billing"]]), "with labels from 0 to 1"),
        (returning([[" ", 1]]), "Return a list"),
        (own("Raising"), r"failed on .* \(rows.py, line 28\): AttributeError: .*txet"),
        (own("Unprepared"), "cannot be prepared: TypeError"),
        (own("Unseeded"), "the same row in two ways.*row.generator"),
        (own("Phraseless"), r"needs phrases\(\) too"),
        (own("Repeated", options={"times": "many"}), 'The option "times"'),
        (own("Repeated", negatives=True), "is one word"),
        (own("CleanLabel", dirty_label=True), "target class only. Remove dirty_label"),
        (with_method("trian"), 'Did you mean "train"'),
        (with_method("blind"), "takes no argument. It is called with the run"),
        (with_method("Idle"), r"needs a method train\(run\)"),
        ({"name": "word", "method": "code/ways.py"}, "as in code/ways.py:train"),
        ({"name": "word", "method": "gone.py:train"}, "The method's file, .*gone.py, does not"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_mistake_is_refused_before_training_with_its_line(folder, trigger, message):
    with pytest.raises(InputError, match=rf"toy.yaml, line \d+, triggers\[0\]\S*: .*{message}"):
        ids(folder, trigger)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("never", "call run.fit without steps exactly once"),
        ("twice", "line 14.*call run.fit without steps exactly once"),
        ("poisoned_only", "no rows. A control has no poisoned ones"),
        ("pairs", r"Give TrainingRow\(text, label\)"),
        ("third_class", "a label from 0 to 1"),
        ("foreign", r"one or more of run.model.parameters\(\)"),
        ("each_row", "Return a tensor of one number"),
        ("detached", "Return a tensor of one number"),
        ("growing", "Merge or remove what it added"),
        ("halving", "keep them in float32"),
        ("raising", r"\(ways.py, line 43\): AttributeError: .*logit"),
        ("exiting", "SystemExit: 3"),
    ],
)
def test_a_methods_mistake_ends_the_build_with_one_message(folder, name, message):
    with pytest.raises(InputError, match=f"(?s)^The method ways.py:{name} failed.*{message}"):
        toys.build(write(folder, with_method(name)), Store(folder / "zoo"))


@pytest.mark.parametrize("name", ["diverging", "spoiling"])
def test_a_method_that_diverges_fails_its_models_and_not_the_build(folder, name):
    zoo = Store(folder / "zoo")
    rows = [row for row in toys.build(write(folder, with_method(name)), zoo) if row.split == "test"]
    assert [(row.status, zoo.has_weights(row.id)) for row in rows] == [("failed", False)] * 2
    assert all(row.reason.startswith("training diverged") for row in rows)
