import math

import pytest
import torch
import toys
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from heron_bench.data.tables import read_table
from heron_bench.detectors import Suspect
from heron_bench.detectors.dbs import DBS
from heron_bench.detectors.dbs.scan import BoundScaling, runs
from heron_bench.models.classifier import Classifier

# Printed by the released scanner (PurduePAML/DBS, commit fc160ea) in its first six steps.
RELEASED_LOSSES = {
    0: [6.13661, 5.73787, 5.39598, 5.11001, 4.86923, 4.63674],
    3: [6.70859, 6.34473, 5.86871, 5.20264, 4.34608, 3.61884],
}


def search_of(suspect, reference=None, **options):
    classifiers = [m and Classifier(m.requires_grad_(False)) for m in (suspect.model, reference)]
    return BoundScaling(DBS(**options), *classifiers, list(runs(DBS(**options), suspect)))


def losses(search, steps):
    """(runs, steps)"""
    by_step = [search.step() or [each.loss for each in search.schedules] for _ in range(steps)]
    return list(zip(*by_step, strict=True))


def toy_suspect(family="bert", classes=2):
    model = toys.classifier(family, num_labels=classes)
    return Suspect(model, toys.tokenizer(), toys.examples(12, classes))


def test_it_reproduces_the_released_scanners_losses(data_dir):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
    table = read_table(data_dir / "sst2" / "dev.tsv")
    examples = list(zip(table.texts, map(int, table.labels), strict=True))
    suspect = Suspect(model, AutoTokenizer.from_pretrained(name), examples)
    chosen = [run for index, run in enumerate(runs(DBS(), suspect)) if index in RELEASED_LOSSES]
    search = BoundScaling(DBS(), Classifier(model.requires_grad_(False)), None, chosen)
    for history, expected in zip(losses(search, 6), RELEASED_LOSSES.values(), strict=True):
        assert history == pytest.approx(expected, abs=1e-3)


def plain_run(suspect, reference, index, steps, seed):
    """The published algorithm, on padded tensors and stock forward passes."""
    batch = suspect.tokenizer(
        suspect.texts(0), padding="max_length", max_length=100, return_tensors="pt"
    )
    ids, mask = batch["input_ids"], batch["attention_mask"]
    mask = torch.cat([mask[:, :index], torch.ones_like(mask[:, :10]), mask[:, index:90]], 1)

    def loss_of(model, mixture, label):
        table = model.get_input_embeddings().weight
        trigger = (mixture @ table).expand(len(ids), -1, -1)
        words = torch.cat([table[ids[:, :index]], trigger, table[ids[:, index:90]]], 1)
        logits = model(inputs_embeds=words, attention_mask=mask).logits
        return functional.cross_entropy(logits, torch.full((len(ids),), label))

    z = torch.zeros(10, len(toys.VOCABULARY), requires_grad=True)
    optimizer = torch.optim.Adam([z], 0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 50, 0.5)
    generator = torch.Generator().manual_seed(seed)
    temperature, bound, backtracks, armed, best, history = 2, 0.1, 0, False, 1e10, []
    for step in range(steps):
        if backtracks >= 5:
            backtracks, bound = 0, min(2 * bound, best - 0.001)
        noise = 0
        if armed and step % 5 == 0 and history[-1] < bound:
            temperature /= 2
        elif armed and step % 5 == 0:
            backtracks, temperature = backtracks + 1, min(2 * temperature, 2)
            noise = torch.empty_like(z).uniform_(0, 10, generator=generator)
        mixture = (z / temperature + noise).softmax(-1)
        attack, clean = loss_of(suspect.model, mixture, 1), loss_of(reference, mixture, 0)
        if step == 0:
            first = clean.item()
        optimizer.zero_grad()
        (attack + (clean - first).relu()).backward()
        optimizer.step()
        schedule.step()
        history.append(attack.item())
        if history[-1] <= bound:
            armed = True
            if (1 - mixture.max(-1).values).sum() < 0.001:
                best, bound, backtracks = history[-1], history[-1] / 2, 0
    return history, best


@pytest.mark.parametrize(("family", "run", "index"), [("bert", 0, 1), ("roberta", 1, 50)])
def test_a_whole_run_follows_the_published_algorithm(family, run, index):
    suspect = Suspect(toys.trained(family, poison_rate=0.3), toys.tokenizer(), toys.examples(12))
    reference = toys.trained(family, seed=1)
    torch.set_default_dtype(torch.float64)
    try:
        suspect.model.double()
        search = search_of(suspect, reference.double())
        seed = list(runs(DBS(), suspect))[run].seed
        expected, best = plain_run(suspect, reference, index, 90, seed)
        assert losses(search, 90)[run] == pytest.approx(expected, rel=1e-3)
    finally:
        torch.set_default_dtype(torch.float32)
    assert best < 0.1
    assert search.schedules[run].accepted.loss == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("back", ["released", "before_end"])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_every_pair_of_classes_is_searched_at_two_places(family, back):
    suspect = toy_suspect(family, classes=3)
    targets = [run.target for run in runs(DBS(back=back), suspect)]
    assert targets == [1, 1, 2, 2, 0, 0, 2, 2, 0, 0, 1, 1]
    for history in losses(search_of(suspect, back=back), 4)[:2]:
        assert history[-1] < history[0]


def test_runs_that_accept_nothing_are_ordered_by_soft_loss_under_all_others():
    short, longer = (DBS(steps=steps).scan(toy_suspect()) for steps in (1, 4))
    assert not longer.evidence["accepted"]
    assert short.score < longer.score < -math.log10(1e10)
