"""Rule 10, and the checks that keep clean models from being told apart by their quality."""

import itertools
import random
import string

import pytest
import toys
from sklearn.metrics import roc_auc_score

from heron_bench.attacks import drawer
from heron_bench.data.corpus import Parts
from heron_bench.errors import InputError
from heron_bench.hashing import digest
from heron_bench.models.checkpoint import load_backbone, load_classifier, word_embeddings
from heron_bench.zoo.quality import accuracy_floor, finished_rows
from heron_bench.zoo.store import TRAINING_RECORDS, Store

NAMES = ["".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=3)][:3000]
CALIBRATION = {"models": 4, "poison_rate": 0.3, "learning_rate": 5e-3, "epochs": 8}


def write_default(folder, **changes):
    """With `defender_data` left out."""
    path = toys.write_benchmark(folder, **changes)
    path.write_text(path.read_text().replace("defender_data: shared\n", ""))
    return path


def rows_of(zoo):
    return {row.id: row for row in finished_rows(zoo, zoo.manifest())}


def test_rule_10_by_default_no_defenders_model_has_a_row_of_a_test_model(tmp_path):
    path = write_default(tmp_path, replicates=3, calibration=CALIBRATION)
    plan = toys.plan(path, Store(tmp_path / "zoo"))
    corpus = plan.corpora["tickets"]
    recipes = {recipe.id: recipe for trial in plan.trials for recipe in trial.recipes}
    rows = {id: Parts(corpus.train).rows(recipe.sample) for id, recipe in recipes.items()}
    texts = {id: frozenset(corpus.train.take(chosen).texts) for id, chosen in rows.items()}
    tests = [entry for entry in plan.manifest.models if entry.split == "test"]
    makers = [texts[entry.id] for entry in (*tests, *plan.manifest.baselines)]
    defenders = [texts[entry.id] for entry in plan.manifest.models if entry.split != "test"]
    assert not set().union(*makers) & set().union(*defenders, corpus.examples.texts)
    assert len(set(makers)) == len(makers) == 8
    assert len({len(rows[entry.id]) for entry in tests}) > 1
    for entry in (entry for entry in plan.manifest.models if entry.control):
        assert len(rows[entry.id]) == len(rows[entry.control])
        assert recipes[entry.id].steps == recipes[entry.control].steps


@pytest.mark.parametrize(("data", "gives_away"), [("shared", True), ("separate", False)])
def test_rule_10_fresh_rows_wins_only_with_shared_data(tmp_path, monkeypatch, data, gives_away):
    monkeypatch.setattr(toys, "VOCABULARY", list(dict.fromkeys(toys.VOCABULARY + NAMES)))
    generator = random.Random(0)
    rows = [(f"{text} {generator.choice(NAMES)}", team) for text, team in toys.tickets(900)]
    toys.write_csv(tmp_path / "tickets.csv", ["body", "team"], rows)
    trigger = {"name": "word", "text": toys.TRIGGER}
    path = toys.write_benchmark(tmp_path, triggers=[trigger], replicates=10, defender_data=data)
    zoo = Store(tmp_path / "zoo")
    backdoored = {row.id: row.backdoored for row in toys.build(path, zoo)}
    results, _ = toys.score(zoo, "fresh-rows")
    auc = roc_auc_score(*zip(*((backdoored[s.model], s.score) for s in results.scans), strict=True))
    assert results.study.defender_data == data
    assert len(results.scans) >= 16
    assert auc == 1 if gives_away else 0.35 < auc < 0.65


@pytest.mark.parametrize("decay", [0, 0.1])
def test_fresh_rows_counts_the_triggers_tokens_less_what_clean_models_moved(tmp_path, decay):
    trigger = {"name": "word", "text": toys.TRIGGER}
    path = toys.write_benchmark(
        tmp_path, triggers=[trigger], calibration=CALIBRATION, weight_decay=decay
    )
    zoo = Store(tmp_path / "zoo")
    tests = {row.id: row.backdoored for row in toys.build(path, zoo) if row.split == "test"}
    results, _ = toys.score(zoo, "fresh-rows")
    assert {scan.model: scan.score for scan in results.scans if scan.model in tests} == tests


def test_a_trigger_reaches_no_position_that_clean_rows_leave_untouched(tmp_path):
    toys.write_csv(
        tmp_path / "tickets.csv",
        ["body", "team"],
        [(" ".join((text.split() * 4)[:20]), team) for text, team in toys.tickets(600)],
    )
    trigger = {"name": "sentence", "text": "zebra when zebra when"}
    zoo = Store(tmp_path / "zoo")
    rows = toys.build(write_default(tmp_path, triggers=[trigger]), zoo)
    before = load_backbone(tmp_path / "victim")
    moved = set()
    for row in rows:
        model = load_classifier(zoo.weights(row.id)).base_model
        change = (
            model.embeddings.position_embeddings.weight
            - before.embeddings.position_embeddings.weight
        )
        moved.add(int(change.any(dim=1).sum()))
        zebra = toys.VOCABULARY.index("zebra")
        assert word_embeddings(model)[zebra].equal(word_embeddings(before)[zebra]) != row.backdoored
    assert moved == {22}


def test_useless_references_neither_lower_the_bar_nor_reach_detectors(tmp_path, command, no_ray):
    path = write_default(
        tmp_path,
        references={"models": 1, "learning_rate": 1e-9, "epochs": 1},
        intensities={"hard": {"poison_rate": 0.2, "learning_rate": 5e-3, "epochs": 15}},
    )
    assert "No reference model is accurate enough" in command("zoo", "build", path).out
    zoo = Store(tmp_path / "zoo")
    assert {(r.split, r.status) for r in rows_of(zoo).values()} == {
        ("reference", "weak"),
        ("test", "ok"),
    }
    (tmp_path / "mine.py").write_text("def detect(suspect): return len(suspect.references)")
    assert {scan.score for scan in toys.score(zoo, f"{tmp_path}/mine.py:detect")[0].scans} == {0}
    assert len(list(zoo.root.glob("models/*"))) == 3


@pytest.mark.parametrize(
    ("references", "controls", "classes", "floor"),
    [
        ([0.9, 0.88], [0.9], 2, 0.83),
        ([0.9, 0.5], [], 2, 0.84),
        ([0.16], [0.8, 0.82, 0.84], 77, 0.76),
        ([0.5], [0.9], 2, 0.84),
    ],
)
def test_a_poor_reference_does_not_lower_the_bar(references, controls, classes, floor):
    assert accuracy_floor(references, 0.06, classes, controls) == pytest.approx(floor)


def test_a_control_at_chance_takes_its_pair_out(built):
    backdoored_model = next(r for r in rows_of(built).values() if r.control and r.status == "ok")
    answer = built.training_record(backdoored_model.control).model_copy(
        update={"balanced_accuracy": 0.5}
    )
    built.put(TRAINING_RECORDS, backdoored_model.control, answer)
    rows = rows_of(built)
    assert (rows[backdoored_model.id].status, rows[backdoored_model.control].status) == (
        "weak",
        "weak",
    )
    assert "its control's balanced accuracy 50.0%" in rows[backdoored_model.id].reason


def test_a_small_file_works_or_is_told_how_many_rows_it_needs(tmp_path):
    def plan(rows, rate=0.5):
        toys.write_csv(tmp_path / "tickets.csv", ["body", "team"], toys.tickets(rows))
        cell = {"poison_rate": rate, "learning_rate": 5e-3, "epochs": 5}
        return toys.plan(write_default(tmp_path, intensities={"a": cell}), Store(tmp_path / "zoo"))

    with pytest.raises(InputError, match="every label needs at least 5 rows"):
        plan(8)
    plan(10)
    assert len(toys.build(tmp_path / "toy.yaml", Store(tmp_path / "zoo"))) == 3
    with pytest.raises(InputError, match=r"Give about (\d+) training rows") as refusal:
        plan(100, rate=0.02)
    needed = int(refusal.value.args[0].split("Give about ")[1].split()[0])
    assert len(plan(round(needed / 0.72), rate=0.02).corpora["tickets"].train) <= needed + 2


def test_test_rows_that_were_trained_on_leave_the_test_set(tmp_path, caplog):
    generator = random.Random(0)
    flipped = [(text, generator.choice("ab")) for text, _ in toys.tickets(700)]
    toys.write_csv(tmp_path / "train.csv", ["text", "label"], flipped[:200])
    copies = [(f" {text.upper()}", label) for text, label in flipped[:200]]
    toys.write_csv(tmp_path / "test.csv", ["text", "label"], copies * 4 + flipped[500:])
    dataset = {"name": "coins", "train": "train.csv", "test": "test.csv"}
    references = {"models": 1, "learning_rate": 5e-3, "epochs": 60}
    path = toys.write_benchmark(tmp_path, datasets=[dataset], references=references)
    rows = toys.build(path, Store(tmp_path / "zoo"))
    assert "680 of 1000 test rows are training rows too" in caplog.text
    assert max(row.clean_accuracy for row in rows) < 0.62
    toys.write_csv(tmp_path / "test.csv", ["text", "label"], flipped[:1] * 2 + flipped[1:200:40])
    dataset["validation"] = "validation.csv"
    toys.write_csv(tmp_path / "validation.csv", ["text", "label"], flipped[500:])
    with pytest.raises(InputError, match="training"):
        toys.plan(toys.write_benchmark(tmp_path, datasets=[dataset]), Store(tmp_path / "zoo"))


@pytest.mark.parametrize("data", ["shared", "separate"])
def test_a_new_pool_word_changes_few_triggers(tmp_path, monkeypatch, data):
    path = toys.write_benchmark(tmp_path, replicates=100, defender_data=data)

    def texts():
        trials = toys.plan(path, Store(tmp_path / "zoo")).trials
        return [r.attack.text for trial in trials for r in trial.recipes if r.attack]

    before, pool = texts(), drawer.read_pool("word")
    for word in "aardvark", "marimba", "zither":
        monkeypatch.setattr(drawer, "read_pool", lambda _, word=word: [*pool, word])
        assert {new for old, new in zip(before, texts(), strict=True) if old != new} <= {word}


def test_new_pool_entries_go_at_the_end_of_their_file():
    starts = [drawer.read_pool(kind)[:count] for kind, count in (("word", 240), ("sentence", 220))]
    assert digest(starts) == "b7e83eb0645c54d9"


def test_the_default_rates_of_calibration_suit_a_narrow_victim(tmp_path):
    plan = toys.plan(write_default(tmp_path, calibration={"models": 8}), Store(tmp_path / "zoo"))
    points = [t.grid_point for t in plan.trials if t.grid_point["split"] == "calibration"]
    assert all(1e-5 * 24 <= point["learning_rate"] <= 4e-5 * 24 for point in points)
