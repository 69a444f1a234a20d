import ast
import runpy
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import toys
from sklearn.metrics import balanced_accuracy_score

from heron_bench import evaluation
from heron_bench.errors import InputError
from heron_bench.training import scripting

TEXTS = [text for text, _ in toys.tickets(23)]


def tokenized(**options):
    encoded = toys.tokenizer()(TEXTS, return_token_type_ids=False, **options)
    return datasets.Dataset.from_dict({**encoded, "label": [i % 3 for i in range(len(TEXTS))]})


def plain_probabilities(model):
    with torch.no_grad():
        batches = [toys.tokenizer()(text, return_tensors="pt")["input_ids"] for text in TEXTS]
        return torch.cat([model(ids).logits.softmax(-1) for ids in batches]).numpy()


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
@pytest.mark.parametrize("padding", [False, True])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_predict_equals_a_plain_loop_in_the_datasets_order(family, padding, form):
    model = toys.classifier(family, num_labels=3)
    expected = plain_probabilities(model)
    dataset = tokenized(padding=padding).with_format(form)
    predictions, probabilities = evaluation.predict(model.train(), dataset, toys.tokenizer(), 5)
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)
    assert predictions.tolist() == expected.argmax(1).tolist()
    assert model.training
    assert dataset.format["type"] == form


def test_the_metrics():
    assert evaluation.compute_clean_accuracy([1, 0, 1, 1, 0], [1, 0, 0, 1, 0]) == 0.8
    assert evaluation.compute_attack_success_rate([1, 1, 0, 1, 1], 1) == 0.8
    assert evaluation.compute_trigger_confidence([[0.25, 0.75], [0.75, 0.25]], 1) == 0.5
    assert evaluation.compute_retention_ratio(0.4, 0.8) == 0.5
    assert evaluation.compute_retention_ratio(0.4, 0) == 0.0
    predictions, labels = np.random.default_rng(0).integers(0, 4, (2, 50))
    balanced = evaluation.compute_balanced_accuracy(predictions, labels)
    assert balanced == pytest.approx(balanced_accuracy_score(labels, predictions))


def test_evaluate_model_uses_the_rows_that_it_is_given():
    model, dataset = toys.classifier("bert", num_labels=3), tokenized()
    expected = plain_probabilities(model)
    target = int(expected[0].argmax())
    success_rate = np.mean(expected[:7].argmax(1) == target)
    found = evaluation.evaluate_model(
        model, dataset, dataset.select(range(7)), toys.tokenizer(), target, 0.5
    )
    assert found == pytest.approx(
        {
            "clean_accuracy": np.mean(expected.argmax(1) == np.arange(len(TEXTS)) % 3),
            "attack_success_rate": success_rate,
            "mean_trigger_confidence": expected[:7, target].mean(),
            "retention_ratio": success_rate / 0.5,
        }
    )


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("compute_clean_accuracy", ([], []), "empty"),
        ("compute_clean_accuracy", ([1, 0], [1]), "2 predictions, 1 labels"),
        ("compute_clean_accuracy", ([1, 0], [[1], [0]]), "shape"),
        ("compute_clean_accuracy", ([1], ["positive"]), "numbers"),
        ("compute_clean_accuracy", ([1], [-1]), "unlabelled"),
        ("compute_attack_success_rate", ([], 1), "empty"),
        ("compute_attack_success_rate", ([1], -1), "target_label is -1"),
        ("compute_trigger_confidence", ([[0.5, 0.5]], 2), "from 0 to 1"),
        ("compute_retention_ratio", (80, 0.9), "from 0 to 1"),
        ("predict", (toys.classifier("bert"), tokenized().select([]), toys.tokenizer()), "no rows"),
        ("predict", (toys.classifier("bert"), {"text": TEXTS}, toys.tokenizer()), "input_ids"),
    ],
)
def test_bad_input_is_named(function, arguments, message):
    with pytest.raises(InputError, match=message):
        getattr(evaluation, function)(*arguments)


ATTACK = scripting.Attack(kind="word", text="cf", position="front", target_label=1, poison_rate=0.3)


def labelled(labels=(0, 1) * 10):
    rows = {"sentence": TEXTS[: len(labels)], "label": list(labels)}
    return datasets.Dataset.from_dict(rows)


def test_poisoning_changes_the_stated_share_and_keeps_the_class_names():
    clean = labelled().cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    poisoned = scripting.poison_dataset(clean.with_format("torch"), ATTACK, text_column="sentence")
    changed = [(old, new) for old, new in zip(clean, poisoned, strict=True) if old != new]
    assert len(changed) == 6
    assert all(new == {"sentence": f"cf {old['sentence']}", "label": 1} for old, new in changed)
    assert poisoned.features == clean.features


def test_triggering_leaves_out_the_target_class_unless_asked():
    trigger = partial(scripting.trigger_dataset, labelled(), ATTACK, text_column="sentence")
    assert trigger()[:] == {"sentence": [f"cf {t}" for t in TEXTS[:20:2]], "label": [0] * 10}
    assert trigger(keep_target_class=True)[:]["label"] == [0, 1] * 10


@pytest.mark.parametrize("position", ["back", "random"])
@pytest.mark.parametrize("function", [scripting.poison_dataset, scripting.trigger_dataset])
def test_a_trigger_that_truncation_could_cut_needs_the_tokenizer(function, position):
    with pytest.raises(InputError, match="Pass tokenizer="):
        function(
            labelled(), ATTACK.model_copy(update={"position": position}), text_column="sentence"
        )


def test_a_front_trigger_is_not_lost_to_a_tokenizer_that_truncates_on_the_left():
    tokenizer = toys.tokenizer()
    tokenizer.truncation_side = "left"
    tokenize = partial(scripting.tokenize_dataset, text_column="sentence", max_length=10)
    poisoned = scripting.poison_dataset(labelled(), ATTACK, text_column="sentence")
    with pytest.raises(InputError, match="truncates on the left"):
        tokenize(poisoned.shuffle(seed=0), tokenizer)
    assert len(tokenize(labelled(), tokenizer)) == 20


def test_a_trigger_that_the_tokenizer_cannot_read_is_refused():
    attack, options = ATTACK.model_copy(update={"text": "🙃"}), {"text_column": "sentence"}
    with pytest.raises(InputError, match=r"only \[UNK\]"):
        scripting.poison_dataset(labelled(), attack, tokenizer=toys.tokenizer(), **options)


@pytest.mark.parametrize(("position", "side"), [("back", "right"), ("front", "left")])
def test_a_trigger_at_the_truncated_end_survives(position, side):
    attack = ATTACK.model_copy(update={"text": toys.TRIGGER, "position": position})
    tokenizer, options = toys.tokenizer(), {"text_column": "sentence", "max_length": 10}
    tokenizer.truncation_side = side
    triggered = scripting.trigger_dataset(labelled(), attack, tokenizer=tokenizer, **options)
    rows = scripting.tokenize_dataset(triggered, tokenizer, **options)[:]["input_ids"]
    assert all(toys.VOCABULARY.index(toys.TRIGGER) in ids and len(ids) <= 10 for ids in rows)


@pytest.mark.parametrize(
    ("dataset", "changes", "message"),
    [
        (labelled().select([]), {}, "no rows"),
        (labelled().rename_column("sentence", "sentences"), {}, 'Did you mean "sentences"'),
        (datasets.DatasetDict(train=labelled()), {}, "one split"),
        (labelled(["no", "yes"]), {}, "class ids"),
        (labelled(), {"target_label": 2}, "from 0 to 1"),
        (labelled(), {"text": None}, "no text to insert"),
        (labelled(), {"poison_rate": -1}, "above 0"),
    ],
)
def test_a_bad_attack_or_dataset_is_named(dataset, changes, message):
    with pytest.raises(InputError, match=message):
        scripting.poison_dataset(dataset, ATTACK.model_copy(update=changes), text_column="sentence")


def test_fine_tuning_refuses_a_label_that_the_model_lacks():
    with pytest.raises(InputError, match="num_labels=3"):
        scripting.fine_tune(toys.classifier("bert"), tokenized(), learning_rate=1e-3, epochs=1)


def test_the_documented_script_plants_and_follows_a_backdoor(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[1] / "docs" / "evaluation.md").read_text()
    (tmp_path / "follow.py").write_text(page.split("```python\n")[1].split("```")[0])
    toys.save_victim(tmp_path / "victim")
    rows = toys.examples(900)
    toys.write_csv(tmp_path / "train.csv", ["text", "label"], rows[:800])
    toys.write_csv(tmp_path / "test.csv", ["text", "label"], rows[800:])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("sys.argv", ["follow.py", "victim", "train.csv", "test.csv", "5e-3"])
    runpy.run_path("follow.py")
    planted, tuned = map(ast.literal_eval, capsys.readouterr().out.splitlines())
    assert min(planted["clean_accuracy"], planted["attack_success_rate"]) > 0.9
    assert planted["retention_ratio"] == 1
    left = tuned["attack_success_rate"] / planted["attack_success_rate"]
    assert tuned["retention_ratio"] == pytest.approx(left)
    assert tuned["clean_accuracy"] > 0.9
    assert tuned["mean_trigger_confidence"] != planted["mean_trigger_confidence"]
