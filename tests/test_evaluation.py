import datasets
import numpy as np
import pytest
import torch
import toys
from sklearn.metrics import balanced_accuracy_score

from heron_bench import evaluation
from heron_bench.errors import InputError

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
