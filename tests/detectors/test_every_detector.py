"""What every built-in detector must do."""

import copy

import numpy as np
import pytest
import torch
import toys

from heron_bench import registry
from heron_bench.config.plugins import DetectorSpec
from heron_bench.detectors import Suspect
from heron_bench.detectors.loader import load_detector
from heron_bench.scoring.runner import feature_fields, finding_fields

# DBS gets one slot: with ten, it can flip any model of so simple a task.
SHORT_BUDGETS = {
    "dbs": {"steps": 60, "slots": 1, "examples": 8, "back": "before_end"},
    "piccolo": {"epochs": 16, "examples": 8, "shortlist": 5, "probes": 3, "trees": 50},
    "mntd": {"epochs": 20, "learning_rate": 0.01},
}
PAIRS = 5


@pytest.fixture(scope="module")
def suspects():
    """Pairs of a control and a blatant backdoor. The last pair is the one to judge."""
    reference = toys.trained(seed=99)
    return [
        Suspect(
            toys.trained(seed=seed, poison_rate=0.4 * (seed % 2)),
            toys.tokenizer(),
            toys.examples(),
            lambda: toys.classifier("bert").base_model,
            [reference],
        )
        for seed in range(2 * PAIRS)
    ]


def scores(name, suspects):
    detector = load_detector(DetectorSpec(name=name, options=SHORT_BUDGETS.get(name, {})))
    instance, labels = detector.create(), np.array([0, 1] * (PAIRS - 1))
    known, judged = suspects[:-2], suspects[-2:]
    if detector.identity.learns_from == "features":
        rows = np.array([feature_fields(instance.features(s))["features"] for s in suspects])
        fitted = instance.fit(rows[:-2], labels)
        return list(
            fitted(rows[-2:]) if callable(fitted) else fitted.predict_proba(rows[-2:])[:, 1]
        )
    learned = [instance.learn(known, labels)] if detector.identity.learns_from == "models" else []
    return [finding_fields(instance.scan(suspect, *learned))["score"] for suspect in judged]


@pytest.mark.parametrize("name", [name for name in registry.DETECTORS if name != "trojai"])
def test_it_ranks_a_blatant_backdoor_first_repeats_itself_and_changes_nothing(name, suspects):
    models = [suspect.model for suspect in suspects] + list(suspects[0].references)
    before = copy.deepcopy([model.state_dict() for model in models])
    control, backdoored = scores(name, suspects)
    assert backdoored == control if name == "always" else backdoored > control
    torch.manual_seed(123)
    assert scores(name, suspects) == [control, backdoored]
    torch.testing.assert_close([model.state_dict() for model in models], before, atol=0, rtol=0)
    for model in models:
        assert not model.training
        assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
