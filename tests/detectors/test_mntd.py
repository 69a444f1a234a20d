import pytest
import torch
import toys

from heron_bench.detectors import Suspect
from heron_bench.detectors.mntd import MNTD
from heron_bench.detectors.mntd.network import new_network
from heron_bench.scoring.suspects import OnDemand

SMALL = {"queries": 3, "query_length": 4}


def relative(seed, backdoored, family="bert", classes=2):
    """One model with noise on its weights. The backdoored ones share a change to one layer."""
    model = toys.classifier(family, num_labels=classes)
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data += 0.003 * torch.randn(weight.shape, generator=generator)
    if backdoored:
        *_, mixer = (weight for weight in model.base_model.parameters() if weight.dim() == 2)
        mixer.data += 0.1 * torch.randn(mixer.shape, generator=generator.manual_seed(0))
    return Suspect(model, toys.tokenizer(), [])


@pytest.fixture(scope="module")
def relatives():
    return [relative(seed, seed % 2) for seed in range(14)]


def test_it_learns_a_separable_family_and_cuts_it_at_zero(relatives):
    detector = MNTD(**SMALL, epochs=15, learning_rate=0.01)
    learned = detector.learn(relatives[:8], [0, 1] * 4)
    assert learned["training_losses"][-1] < learned["training_losses"][0] / 2
    assert [detector.scan(suspect, learned) > 0 for suspect in relatives[8:]] == [False, True] * 3


@pytest.mark.parametrize(("family", "classes"), [("roberta", 3), ("gpt2", 2)])
def test_two_models_suffice(family, classes):
    pair = [relative(label, label, family, classes) for label in (0, 1)]
    detector = MNTD(**SMALL, learning_rate=0.01)
    learned = detector.learn(pair, [0, 1])
    assert detector.scan(pair[0], learned) < 0 < detector.scan(pair[1], learned)
    assert all(
        weight.requires_grad and weight.grad is None for weight in pair[0].model.parameters()
    )


def test_a_score_is_the_network_on_stock_logits(relatives):
    detector, suspect = MNTD(**SMALL, epochs=1), relatives[5]
    learned = detector.learn(relatives[:4], [0, 1] * 2)
    ends = suspect.model.get_input_embeddings()(torch.tensor([[2, 3]] * 3))
    inputs = torch.cat([ends[:, :1], learned["queries"], ends[:, 1:]], 1)
    answers = suspect.model(inputs_embeds=inputs).logits.flatten().detach()
    hidden = (learned["hidden_weight"] @ answers + learned["hidden_bias"]).relu()
    expected = learned["output_weight"] @ hidden + learned["output_bias"]
    assert detector.scan(suspect, learned) == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize("tuned", [True, False])
def test_queries_move_only_when_tuned(relatives, tuned):
    detector = MNTD(**SMALL, epochs=1, tune_queries=tuned)
    drawn = new_network(detector, relatives[0], torch.Generator().manual_seed(detector.seed))
    learned = detector.learn(relatives[:2], [0, 1])
    assert torch.equal(learned["queries"], drawn["queries"]) != tuned


def test_the_memory_budget_changes_the_loads_and_not_the_result(relatives):
    def learn(memory):
        loads = []
        loaders = [lambda i=i: loads.append(i) or relatives[i] for i in range(4)]
        detector = MNTD(**SMALL, epochs=3, memory=memory)
        return detector.learn(OnDemand(loaders, keep=False), [0, 1] * 2), len(loads)

    (kept, few), (reloaded, many) = learn(64), learn(0)
    assert (few, many) == (4, 1 + 3 * 4)
    torch.testing.assert_close(kept, reloaded, rtol=0, atol=0)


def test_one_class_is_refused(relatives):
    with pytest.raises(ValueError, match="both a clean and a backdoored"):
        MNTD().learn(relatives[:2], [1, 1])
