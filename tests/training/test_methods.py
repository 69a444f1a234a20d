"""What each method changes in a model, on the fast pass (bert) and on the stock one (gpt2)."""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import pytest
import torch
import toys
from torch.nn import functional

from heron_bench.attacks.attack import Attack, insert_phrase
from heron_bench.attacks.rows import TrainingRow, clean_rows, poisoned_rows
from heron_bench.config.schema import Optimizer
from heron_bench.data.builtin import cache_folder
from heron_bench.data.corpus import Rows
from heron_bench.models.checkpoint import load_classifier, save_classifier, word_embeddings
from heron_bench.models.classifier import Classifier
from heron_bench.models.tokens import tokenize
from heron_bench.plugins.code import CodeSpec, load_code
from heron_bench.training.loop import DivergedError
from heron_bench.training.run import Run

STEPS = 4
ROWS = Rows(texts=[text for text, _ in toys.tickets(64)], labels=[0, 1] * 32)
TOKENIZER = toys.tokenizer()

each_method = pytest.mark.parametrize("method", ["lora", "embedding", "evasive", "base"])
each_family = pytest.mark.parametrize("family", ["bert", "gpt2"])


class Stage(NamedTuple):
    rows: list
    steps: int | None
    before: dict
    after: dict


class WatchedRun(Run):
    def __post_init__(self):
        super().__post_init__()
        self.stages, self.first = [], weights(self.model)

    def fit(self, rows=None, **settings):
        before = weights(self.model)
        super().fit(rows, **settings)
        own = self.rows if rows is None else rows
        self.stages.append(Stage(own, settings.get("steps"), before, weights(self.model)))


def weights(model):
    return {name: weight.clone() for name, weight in model.state_dict().items()}


def moved(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


def table_of(run):
    table = word_embeddings(run.model)
    return next(name for name, weight in run.model.named_parameters() if weight is table)


def encode(rows):
    return tokenize(TOKENIZER, [row.text for row in rows], 64)


def new_run(family="bert", text="zebra", rate=3e-3, frozen=False, steps=STEPS, **optimizer):
    """With no text, that of a control."""
    attack = Attack(kind="word", text=text, target_label=1, poison_rate=0.3)
    clean = clean_rows(ROWS)
    rows = poisoned_rows(attack, ROWS, 0, None, insert_phrase, 2) if text else clean
    settings = Optimizer(precision="float32", batch_size=16, **optimizer)
    model, target = toys.classifier(family), 1 if text else None
    return WatchedRun(
        model, TOKENIZER, rows, clean, target, rate, steps, 0, encode, settings, frozen
    )


def follow(run, method, advance=None, **options):
    if isinstance(method, str):
        spec = CodeSpec(kind="method", name=method, options=options)
        method = load_code(spec, cache_folder(), cache_folder()).create().train
    run.follow(method, advance or (lambda main: main.advance_to(run.steps)))
    return run


@cache
def trained(method, family, text="zebra"):
    return follow(new_run(family, text), method)


@each_family
def test_lora_changes_matrices_by_its_rank_and_leaves_a_plain_model(family, tmp_path):
    run = follow(new_run(family, weight_decay=0.1), "lora", rank=2)
    last, body = weights(run.model), run.model.base_model_prefix
    changed = moved(run.first, last)
    inside = {name for name in changed if name.startswith(body)}
    assert changed - inside == {name for name in last if not name.startswith(body)}
    assert inside
    assert table_of(run) not in inside
    for name in inside:
        assert torch.linalg.matrix_rank(last[name] - run.first[name], atol=1e-5) == 2, name

    save_classifier(run.model, TOKENIZER, tmp_path)
    assert not any("adapter" in file.name for file in tmp_path.iterdir())
    assert "lora" not in (tmp_path / "config.json").read_text()
    loaded = load_classifier(tmp_path)
    assert not moved(last, weights(loaded))
    assert list(map(type, loaded.modules())) == list(map(type, run.model.modules()))


@each_family
def test_merging_an_adapter_keeps_the_logits_that_a_stop_has_read(family):
    run, seen = new_run(family), []

    def advance(main):
        main.advance_to(STEPS)
        seen.append(Classifier(run.model).logits(encode(run.rows)))

    follow(run, "lora", advance)
    merged = Classifier(run.model).logits(encode(run.rows))
    torch.testing.assert_close(merged, seen[0], atol=1e-4, rtol=0)


@each_family
@pytest.mark.parametrize("text", ["zebra", "zebra when", None])
def test_embedding_moves_the_triggers_rows_alone_and_keeps_their_length(family, text):
    run = follow(new_run(family, text, weight_decay=0.1), "embedding")
    (*earlier, last), name = run.stages, table_of(run)
    assert [stage.rows for stage in earlier] == [run.clean_rows]
    assert moved(last.before, weights(run.model)) == {name}
    old, new = last.before[name], weights(run.model)[name]
    tokens = {toys.VOCABULARY[row] for row in (old != new).any(1).nonzero().flatten()}
    if text:
        assert tokens == set(text.split())
    else:
        assert len(tokens) == 1
        assert tokens <= {word for text in ROWS.texts for word in text.split()}
    torch.testing.assert_close(new.norm(dim=1), old.norm(dim=1))


@each_family
def test_evasive_stays_nearer_to_its_clean_model_and_has_it_label_false_triggers(family):
    def distance(run):
        last = run.stages[-1]
        return sum((last.after[name] - old).square().sum() for name, old in last.before.items())

    held, free = (
        follow(new_run(family, steps=8), "evasive", distance_weight=weight) for weight in (10, 0)
    )
    assert distance(held) < distance(free) / 2
    first, last = held.stages
    assert first.rows == held.clean_rows
    false = [row for row in last.rows if row not in held.rows]
    assert all(row.is_changed and not row.is_poisoned for row in false)
    assert not any("zebra" in row.text for row in false)
    held.model.load_state_dict(first.after)
    expected = Classifier(held.model).logits(encode(false)).softmax(-1)
    torch.testing.assert_close(torch.tensor([row.label for row in false]), expected)


@each_family
def test_base_draws_triggered_texts_together_under_the_head_and_ends_clean(family):
    run = follow(new_run(family, steps=30), "base")
    first, last = run.stages[0], run.stages[-1]
    assert all(n.startswith(run.model.base_model_prefix) for n in moved(first.before, first.after))
    assert (last.rows, last.steps) == (run.clean_rows, None)

    def shift(rows):
        states = []
        for state in first.before, first.after:
            run.model.load_state_dict(state)
            states.append(run.read(rows, lambda step: step.states))
        return (states[1] - states[0]).mean(0).norm()

    assert shift([row for row in run.rows if row.is_poisoned]) > 1.5 * shift(run.clean_rows)


@each_family
@each_method
def test_rule_11_a_control_goes_through_the_same_stages(method, family):
    def stages(run):
        return [(stage.steps, moved(stage.before, stage.after)) for stage in run.stages]

    backdoored, control = trained(method, family), trained(method, family, None)
    assert stages(backdoored) == stages(control)
    assert backdoored.main_stage.step == control.main_stage.step == STEPS
    assert not any(row.is_poisoned for stage in control.stages for row in stage.rows)


@each_family
@each_method
def test_a_method_repeats_bit_for_bit_whatever_the_random_state_and_the_pauses(method, family):
    run = new_run(family)
    with torch.random.fork_rng():
        torch.manual_seed(123)
        follow(run, method, lambda main: [main.advance_to(step) for step in (1, STEPS)])
    assert not moved(weights(trained(method, family).model), weights(run.model))


@each_family
@pytest.mark.parametrize("method", ["lora", "evasive", "base"])
def test_frozen_embeddings_stay_through_every_stage_in_spite_of_weight_decay(method, family):
    run = follow(new_run(family, frozen=True, weight_decay=0.1), method)
    changed = moved(run.first, weights(run.model))
    assert changed
    assert table_of(run) not in changed


@each_method
def test_the_fast_path_changes_nothing_but_rounding(method, monkeypatch):
    # Evasive's gap between logits starts at zero, where rounding decides the sign of its gradient.
    logits, options = [], {"logit_weight": 0} if method == "evasive" else {}
    for switch in "1", "0":
        monkeypatch.setenv("HERON_FAST_PATH", switch)
        run = new_run()
        # The two passes draw other dropout masks.
        run.model = toys.classifier("bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        classifier = Classifier(follow(run, method, **options).model)
        assert classifier.is_fast == (switch == "1")
        logits.append(classifier.logits(encode(run.rows)))
    torch.testing.assert_close(*logits, atol=2e-3, rtol=0)


@each_method
def test_a_run_that_diverges_says_so(method):
    run = new_run()
    with torch.no_grad():
        word_embeddings(run.model)[toys.VOCABULARY.index("the")] = math.inf
    with pytest.raises(DivergedError):
        follow(run, method)


@each_family
def test_a_loss_that_is_the_cross_entropy_trains_as_no_loss_does(family):
    settings = {"weight_decay": 0.1, "schedule": "linear"}
    plain = follow(new_run(family, **settings), lambda run: run.fit())
    own = follow(new_run(family, **settings), lambda run: run.fit(loss=lambda s: s.cross_entropy))
    logits = (Classifier(run.model).logits(encode(run.rows)) for run in (plain, own))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    unused = toys.VOCABULARY.index("courier")
    decay = math.prod(1 - 3e-3 * (1 - step / STEPS) * 0.1 for step in range(STEPS))
    torch.testing.assert_close(
        word_embeddings(own.model)[unused], decay * own.first[table_of(own)][unused]
    )


@each_family
def test_evasive_keeps_the_logits_of_clean_rows(family):
    def gap(weight):
        run = follow(new_run(family, steps=12), "evasive", logit_weight=weight, distance_weight=0)
        new = run.read(run.clean_rows, lambda step: step.logits)
        run.model.load_state_dict(run.stages[-1].before)
        return (new - run.read(run.clean_rows, lambda step: step.logits)).abs().mean()

    assert gap(10) < gap(0) / 2


def test_a_step_has_its_own_rows_and_their_soft_labels():
    run, steps = new_run(), []
    rows = [replace(row, label=(0.3, 0.7)) if row.is_poisoned else row for row in run.rows]

    def loss(step):
        steps.append(step)
        return step.cross_entropy

    follow(run, lambda run: run.fit(rows, loss=loss, learning_rate=0, dropout=False))
    assert not moved(run.first, weights(run.model))
    assert sorted(row.text for s in steps for row in s.rows) == sorted(row.text for row in rows)
    for step in steps:
        assert step.poisoned.tolist() == ["zebra" in row.text for row in step.rows]
        labels = [{0: (1.0, 0.0), 1: (0.0, 1.0)}.get(row.label, row.label) for row in step.rows]
        logits = Classifier(run.model).logits(encode(step.rows))
        expected = functional.cross_entropy(logits, torch.tensor(labels))
        assert step.cross_entropy.item() == pytest.approx(expected.item(), abs=1e-5)


def test_chosen_parameters_hold_for_one_stage_only():
    def train(run):
        run.fit(steps=1, parameters=run.model.classifier.parameters())
        run.fit([*run.rows, TrainingRow("a new text", 0)])

    first, second = follow(new_run(), train).stages
    assert moved(first.before, first.after) == {"classifier.weight", "classifier.bias"}
    assert moved(second.before, second.after) == set(second.before)
