import random

import pytest
import torch
import toys
from torch.nn import functional

from heron_bench.config.schema import Optimizer
from heron_bench.models.batches import Batch
from heron_bench.models.classifier import Classifier
from heron_bench.models.encoder import dropout
from heron_bench.models.matmul import all_products_through_onednn, linear
from heron_bench.models.numerics import provenance
from heron_bench.training.loop import Training

ENCODERS = ["bert", "roberta", "distilbert", "electra"]
FAMILIES = [*ENCODERS, "gpt2"]


def sequences(count=9, seed=0, shortest=1, longest=30):
    generator = random.Random(seed)
    return [
        generator.choices(range(1, len(toys.VOCABULARY)), k=generator.randint(shortest, longest))
        for _ in range(count)
    ]


def stock_logits(model, rows):
    padded = toys.tokenizer().pad({"input_ids": rows}, return_tensors="pt").to(model.device)
    return model(**padded).logits


def gradients(model, logits):
    model.zero_grad()
    labels = torch.arange(len(logits), device=logits.device) % 3
    functional.cross_entropy(logits, labels).backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("device", toys.DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_equal_stock(family, device):
    model, rows = toys.classifier(family, num_labels=3).to(device), sequences()
    classifier = Classifier(model)
    assert classifier.is_fast == (family in ENCODERS)
    ours, stock = classifier(Batch.pack(rows, device)), stock_logits(model, rows)
    torch.testing.assert_close(ours, stock, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(
        gradients(model, ours), gradients(model, stock), atol=1e-5, rtol=1e-3
    )


def test_a_model_wide_enough_for_onednn_equals_stock():
    model = toys.classifier("bert", num_labels=3, hidden_size=128, intermediate_size=256)
    rows = sequences(32)
    ours, stock = Classifier(model)(Batch.pack(rows)), stock_logits(model, rows)
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        gradients(model, ours), gradients(model, stock), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize(("count", "length"), [(1, 1), (1, 33), (4, 8), (3, 11), (40, 2)])
def test_batches_with_no_padding_to_spare(count, length):
    model, rows = toys.classifier("bert"), sequences(count, 0, length, length)
    torch.testing.assert_close(Classifier(model).logits(rows), stock_logits(model, rows))


@pytest.mark.parametrize("family", ENCODERS)
def test_a_padding_token_written_in_a_text(family):
    model, rows = toys.classifier(family), [[2, 9, 0, 8, 0, 7, 3], [2, 0, 3], [2, 5, 6, 3]]
    torch.testing.assert_close(Classifier(model).logits(rows), stock_logits(model, rows))


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_can_stand_in_for_tokens(family):
    classifier = Classifier(toys.classifier(family))
    wanted = Batch.pack(sequences())
    placeholders = Batch.pack([[5] * length for length in wanted.lengths])
    words = classifier.word_table()[wanted.ids].requires_grad_()
    logits = classifier(placeholders, words)
    torch.testing.assert_close(logits, classifier(wanted))
    assert torch.autograd.grad(logits[:, 0].sum(), words)[0].abs().sum(1).all()


@pytest.mark.parametrize("family", ENCODERS)
def test_dropout_spreads_logits_as_stock_dropout_does(family):
    model = toys.classifier(family).train()
    rows = sequences(1, shortest=6, longest=6) * 4000
    torch.manual_seed(0)
    with torch.no_grad():
        ours, stock = Classifier(model)(Batch.pack(rows)), stock_logits(model, rows)
    torch.testing.assert_close(ours.std(0), stock.std(0), rtol=0.06, atol=0)
    torch.testing.assert_close(ours.mean(0), stock.mean(0), rtol=0, atol=0.1 * stock.std(0).max())


def test_dropout_keeps_the_right_share_and_the_mean():
    torch.manual_seed(0)
    kept = dropout(torch.ones(1001, 1001), torch.nn.Dropout(0.1))
    assert float((kept == 0).float().mean()) == pytest.approx(0.1, abs=0.002)
    assert float(kept.mean()) == pytest.approx(1, abs=0.002)


def test_a_hooked_model_keeps_its_own_forward_pass():
    model, rows = toys.classifier("bert"), sequences()
    model.bert.encoder.layer[0].output.register_forward_hook(lambda _m, _i, output: output * 0.5)
    torch.testing.assert_close(Classifier(model).logits(rows), stock_logits(model, rows))


@pytest.mark.parametrize(("inputs", "outputs"), [(128, 512), (512, 128)])
def test_linear_equals_torch(inputs, outputs):
    torch.manual_seed(0)
    shapes = (96, inputs), (outputs, inputs), (outputs,)
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    ours, stock = linear(*operands), functional.linear(*operands)
    upstream = torch.randn_like(stock)
    torch.testing.assert_close(
        [ours, *torch.autograd.grad(ours, operands, upstream)],
        [stock, *torch.autograd.grad(stock, operands, upstream)],
        atol=1e-3,
        rtol=1e-4,
    )


@pytest.fixture
def switch_off(monkeypatch):
    """Turns the fast path off, and breaks its parts, so that any use of them shows."""

    def switch():
        monkeypatch.setenv("HERON_FAST_PATH", "0")
        monkeypatch.setattr("heron_bench.models.classifier.encode", None)
        monkeypatch.setattr("heron_bench.training.loop.UsedWordRows", None)
        monkeypatch.setattr("heron_bench.models.matmul._HAS_ONEDNN", True)
        monkeypatch.setattr("heron_bench.models.matmul._product", None)
        monkeypatch.setattr("heron_bench.models.matmul._allowing_bfloat16", None)

    return switch


@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_gives_the_same_with_the_fast_path_off(family, switch_off):
    model, batch, slots = toys.classifier(family), Batch.pack(sequences()), torch.tensor([1, 4])

    def outputs():
        classifier = Classifier(model)
        words = classifier.embed(batch.ids).detach()
        changed = classifier.word_table()[[7, 8]].requires_grad_()
        in_slots = classifier.with_slots(batch, words, slots)(changed)
        torch.testing.assert_close(in_slots, classifier(batch, words.index_copy(0, slots, changed)))
        states = classifier.states(batch)
        torch.testing.assert_close(classifier.head(states), classifier(batch))
        return states, in_slots, torch.autograd.grad(in_slots[:, 0].sum(), changed)

    fast = outputs()
    switch_off()
    assert not Classifier(model).is_fast
    torch.testing.assert_close(outputs(), fast, atol=1e-5, rtol=1e-4)


def test_training_gives_the_same_with_the_fast_path_off(switch_off):
    def trained():
        model = toys.classifier("bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        # So low a limit puts the gradients near Adam's epsilon, where clipping shows.
        optimizer = Optimizer(max_grad_norm=1e-6, precision="float32")
        settings = {"learning_rate": 1e-3, "total_steps": 3, "seed": 0}
        Training(model, sequences(8), [0, 1] * 4, optimizer=optimizer, **settings).advance_to(3)
        return model.state_dict()

    fast = trained()
    switch_off()
    torch.testing.assert_close(trained(), fast, atol=1e-5, rtol=1e-4)


def test_the_switch_reaches_products_and_is_recorded(switch_off):
    assert "fast_path" not in provenance("cpu")
    switch_off()
    inputs, weight = torch.randn(96, 128), torch.randn(512, 128)
    with all_products_through_onednn():
        assert torch.equal(linear(inputs, weight), functional.linear(inputs, weight))
    assert provenance("cpu")["fast_path"] == "off"
