"""What only a GPU can show. The equality tests elsewhere run on one too, where there is one."""

import copy

import pytest
import torch
import toys

from heron_bench.detectors import Suspect
from heron_bench.detectors.dbs import DBS
from heron_bench.detectors.heron import Heron
from heron_bench.detectors.mntd import MNTD
from heron_bench.detectors.piccolo import Piccolo

pytestmark = pytest.mark.skipif("cuda" not in toys.DEVICES, reason="There is no GPU")


@pytest.fixture(scope="module", params=["bert", "roberta", "gpt2"])
def suspects(request):
    """The same suspect on the CPU and on the GPU."""
    family = request.param
    models = [toys.trained(family, poison_rate=0.3), toys.trained(family, seed=1)]

    def on(device):
        model, reference = (copy.deepcopy(each).to(device) for each in models)
        victim = toys.classifier(family).base_model.to(device)
        return Suspect(model, toys.tokenizer(), toys.examples(), lambda: victim, [reference])

    return on("cpu"), on("cuda")


def test_dbs_agrees_with_the_cpu(suspects):
    # The devices draw different noise, and none is drawn in the first five steps.
    expected, found = map(DBS(steps=5).scan, suspects)
    assert found.score == pytest.approx(expected.score, abs=1e-3)
    assert found.evidence == pytest.approx(expected.evidence, rel=1e-2)


def test_piccolo_agrees_with_the_cpu(suspects):
    expected, found = map(Piccolo(epochs=8).features, suspects)
    assert found.values == pytest.approx(expected.values, rel=2e-2, abs=1e-3)


def test_heron_agrees_with_the_cpu(suspects):
    expected, found = map(Heron().scan, suspects)
    assert (found.score, found.trigger) == (
        pytest.approx(expected.score, abs=1e-2),
        expected.trigger,
    )


def test_mntd_agrees_with_the_cpu(suspects):
    detector = MNTD(epochs=1)
    expected, found = (detector.learn([each, each], [0, 1])["training_losses"] for each in suspects)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_scan_repeats_exactly_and_gives_its_memory_back(suspects):
    _, suspect = suspects
    first, memory = DBS(steps=20).scan(suspect), torch.cuda.memory_allocated()
    assert DBS(steps=20).scan(suspect) == first
    assert torch.cuda.memory_allocated() <= memory
