import numpy as np
import pytest
import toys

from heron_bench.detectors import Suspect
from heron_bench.detectors.baselines import Distance
from heron_bench.detectors.meta import Meta, tensor_statistics


@pytest.mark.parametrize("size", [1, 2, 7, 200_000, 200_001])
def test_statistics_equal_numpys(size):
    values = np.random.default_rng(0).normal(100, 0.01, size).astype(np.float32)
    exact = values.astype(np.float64)
    expected = [exact.min(), exact.max(), np.median(exact), exact.mean(), exact.std()]
    assert tensor_statistics(values) == pytest.approx(expected, rel=1e-10)


def test_there_are_five_features_a_tensor_in_the_order_of_names():
    model = toys.classifier("bert")
    features = Meta().features(Suspect(model, toys.tokenizer(), []))
    assert len(features) == 5 * len(list(model.parameters()))
    assert features[-5] == model.classifier.weight.min().item()


@pytest.mark.parametrize("models", [2, 4, 100])
def test_the_smallest_forest_that_does_best_is_chosen(models):
    labels = np.arange(models) % 2
    features = labels[:, None] + np.random.default_rng(0).normal(0, 0.01, (models, 5))
    forest = Meta().fit(features, labels)
    assert (forest.n_estimators, forest.max_depth) == (50, 1)
    assert list(forest.predict(features)) == list(labels)


def test_distance_is_the_norm_of_the_backbones_change():
    model = toys.classifier("roberta")
    model.roberta.embeddings.LayerNorm.bias.data[0] += 3
    model.roberta.encoder.layer[0].output.dense.weight.data[0, 0] -= 4
    model.classifier.dense.bias.data += 9
    suspect = Suspect(model, toys.tokenizer(), [], lambda: toys.classifier("roberta").base_model)
    assert Distance().scan(suspect) == pytest.approx(5)
