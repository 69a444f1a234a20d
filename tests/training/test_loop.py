import copy
import random

import pytest
import torch
import toys

from heron_bench.config.schema import Optimizer
from heron_bench.models.batches import filler_texts, gpu_width
from heron_bench.models.tokens import tokenize
from heron_bench.training.loop import DivergedError, Training, shuffled_batches

ROWS = toys.tickets(70)
SEQUENCES = tokenize(toys.tokenizer(), [text for text, _ in ROWS], 64)
LABELS = [index % 2 for index in range(len(ROWS))]
STEPS, RATE = 6, 1e-3


def training(model, seed=0, rate=RATE, frozen=False, **settings):
    return Training(
        model,
        SEQUENCES,
        LABELS,
        optimizer=Optimizer(**settings),
        learning_rate=rate,
        total_steps=STEPS,
        seed=seed,
        freeze_embeddings=frozen,
    )


def train_plainly(model, weight_decay=0.0, schedule="constant", max_grad_norm=1.0):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, RATE)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: 1 - step / STEPS if schedule == "linear" else 1
    )
    model.train()
    for _, rows in zip(range(STEPS), shuffled_batches(len(ROWS), 32, 0), strict=False):
        batch = toys.tokenizer().pad(
            {"input_ids": [SEQUENCES[r] for r in rows]}, return_tensors="pt"
        )
        batch["labels"] = torch.tensor(LABELS)[rows]
        model(**batch.to(model.device)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "settings", [{}, {"weight_decay": 0.5, "schedule": "linear", "max_grad_norm": 0.05}]
)
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "electra", "gpt2"])
@pytest.mark.parametrize("device", toys.DEVICES)
def test_steps_equal_a_plain_transformers_loop(family, settings, device):
    rates = {key: 0.0 for key, value in toys.config(family).to_dict().items() if "drop" in key}
    model = toys.classifier(family, **rates).to(device)
    start, stock = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    run = training(model, **settings)
    run.advance_to(2)
    run.advance_to(STEPS)
    train_plainly(stock, **settings)
    for name, weight in stock.state_dict().items():
        # A key's bias cancels in the softmax, so Adam is fed rounding noise there.
        if not name.endswith(("key.bias", "k_lin.bias", "c_attn.bias")):
            assert not torch.equal(weight, start[name]), name
            torch.testing.assert_close(model.state_dict()[name], weight, atol=3e-5, rtol=0)


def weights_after(pauses, device="cpu", **options):
    model = toys.classifier("bert").to(device)
    run = training(model, **options)
    for step in pauses:
        run.advance_to(step)
        torch.rand(3)
    return torch.nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize("device", toys.DEVICES)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_seed_alone_decides_the_weights(device, precision):
    straight = weights_after([STEPS], device, precision=precision)
    assert torch.equal(straight, weights_after([1, 4, STEPS], device, precision=precision))
    assert not torch.equal(straight, weights_after([STEPS], device, precision=precision, seed=1))


@pytest.mark.parametrize("device", toys.DEVICES)
def test_each_step_draws_its_own_dropout(device):
    model = toys.classifier("bert").to(device)
    run = Training(
        model, SEQUENCES[:1], [0], optimizer=Optimizer(), learning_rate=0, total_steps=4, seed=0
    )
    norms = []
    for step in range(1, 5):
        run.advance_to(step)
        norms.append(float(run._word_rows.weight.grad.norm()))
    assert len(set(norms)) == 4


@pytest.mark.skipif("cuda" not in toys.DEVICES, reason="There is no GPU")
def test_a_slow_gpu_learns_the_same(monkeypatch):
    quick, update = weights_after(range(1, STEPS + 1), "cuda"), Training._update
    monkeypatch.setattr(Training, "_update", lambda *a: torch.cuda._sleep(10**8) or update(*a))
    assert torch.equal(quick, weights_after([STEPS], "cuda"))


def test_fillers_leave_few_shapes_and_keep_the_width():
    generator, shapes = random.Random(0), set()
    for _ in range(300):
        texts = [[7] * generator.randint(1, 60) for _ in range(32)]
        lengths = [len(text) for text in texts + filler_texts(texts)]
        assert min(lengths) > 0
        assert gpu_width(lengths) == gpu_width(lengths[:32])
        shapes.add((len(lengths), sum(lengths), gpu_width(lengths)))
    assert len(shapes) < 12


def test_bfloat16_learns_nearly_the_same_in_float32_weights():
    start, exact = weights_after([]), weights_after([STEPS])
    rough = weights_after([STEPS], precision="bfloat16")
    assert rough.dtype == torch.float32
    assert 0.95 < torch.cosine_similarity(exact - start, rough - start, dim=0) < 1


def test_frozen_embeddings_do_not_move():
    model = toys.classifier("bert")
    words, head = model.get_input_embeddings().weight.clone(), model.classifier.weight.clone()
    training(model, frozen=True, weight_decay=0.1).advance_to(STEPS)
    assert torch.equal(model.get_input_embeddings().weight, words)
    assert not torch.equal(model.classifier.weight, head)


def test_divergence_is_raised():
    with pytest.raises(DivergedError):
        training(toys.classifier("bert"), rate=1e30).advance_to(STEPS)


def test_pauses_leave_no_trace_under_weight_decay():
    straight, paused = (weights_after(p, weight_decay=0.3) for p in ([STEPS], [1, 2, 4, STEPS]))
    assert torch.equal(straight, paused)
