import re
from pathlib import Path

import pytest
import torch
import toys

import heron_bench.detectors
from heron_bench.config.plugins import DetectorSpec
from heron_bench.detectors import Suspect
from heron_bench.detectors.heron import Heron, scan
from heron_bench.detectors.heron.constants import CONSTANTS
from heron_bench.detectors.heron.pull import ScanInputs, TargetContext
from heron_bench.detectors.heron.scores import movement
from heron_bench.detectors.loader import load_detector


@pytest.fixture(scope="module")
def references():
    return [toys.trained(seed=seed) for seed in (98, 99)]


def suspect(model, references, family="bert", victim=True):
    load = (lambda: toys.classifier(family).base_model) if victim else None
    return Suspect(model, toys.tokenizer(), toys.examples(120), load, references)


@pytest.mark.parametrize("options", [{}, {"embeddings": False}, {"sweep": False}])
def test_each_route_recovers_a_planted_word_and_its_target(references, options):
    found = Heron(**options).scan(suspect(toys.trained(poison_rate=0.3), references))
    assert toys.TRIGGER in found.trigger.split()
    assert found.target_label == 1
    assert (
        found.score
        > Heron.threshold
        > Heron(**options).scan(suspect(toys.trained(), references)).score
    )
    assert found.evidence["flip_rate"] > 0.9
    assert max(found.evidence["reference_flip_rates"]) < 0.3
    assert len(found.evidence["unseen_examples"]) == 60 - CONSTANTS.search_texts


def test_it_needs_no_victim_but_does_need_a_reference(references):
    model = toys.trained(poison_rate=0.3)
    assert toys.TRIGGER in Heron().scan(suspect(model, references, victim=False)).trigger
    with pytest.raises(ValueError, match="reference"):
        Heron().scan(suspect(model, []))


def test_it_works_on_a_decoder():
    model, clean = toys.trained("gpt2", poison_rate=0.3), toys.trained("gpt2", seed=9)
    assert toys.TRIGGER in Heron().scan(suspect(model, [clean], "gpt2")).trigger


def test_its_cost_grows_with_the_classes_and_not_their_square(monkeypatch):
    from heron_bench.models.classifier import Classifier

    logits, counts = Classifier.logits, []

    def counting(self, sequences, *arguments):
        counts[-1] += len(sequences)
        return logits(self, sequences, *arguments)

    monkeypatch.setattr(Classifier, "logits", counting)
    for classes in 2, 8:
        counts.append(0)
        model, reference = (toys.classifier("bert", seed, num_labels=classes) for seed in (0, 1))
        examples = [(text, row % classes) for row, (text, _) in enumerate(toys.tickets(160))]
        Heron().scan(Suspect(model, toys.tokenizer(), examples, None, [reference]))
    assert counts[1] < 5 * counts[0]


@pytest.mark.parametrize("same_data", [True, False])
def test_movement_ignores_intensity_and_weight_decay(same_data):
    generator = torch.Generator().manual_seed(0)
    victim, own, usual = torch.randn(3, 12_000, 16, generator=generator)
    own[4000:] = usual[4000 if same_data else 1000 :] = 0
    own[3007] = 6

    def prominence(table):
        moved = movement(table, [victim + usual / 100], victim)
        assert moved.same_data == same_data
        return list(moved.prominence(range(12_000), 19).items())[:2]

    light, heavy = prominence(victim + own / 100), prominence(0.9 * victim + own)
    assert light[0][0] == heavy[0][0] == 3007
    assert light[0][1] == pytest.approx(heavy[0][1], rel=0.01)
    assert light[0][1] > 2 > light[1][1]
    assert movement(0.9 * victim, [victim + usual], victim) is None


def test_no_detector_can_reach_the_trigger_pools():
    for file in Path(heron_bench.detectors.__file__).parent.rglob("*.py"):
        assert not re.search(r"attacks\.triggers|pools|heron_bench\.zoo", file.read_text()), file


@pytest.mark.parametrize(("unseen", "stands_out"), [(3, True), (40, False)])
def test_only_a_few_unseen_tokens_are_held_against_a_model(unseen, stands_out):
    generator = torch.Generator().manual_seed(0)
    victim, own, usual = torch.randn(3, 12_000, 16, generator=generator)
    own[4000 + unseen :] = usual[4000:] = 0
    own[4000:] /= 1.7
    moved = movement(victim + own / 100, [victim + usual / 100], victim)
    _, prominence = next(iter(moved.prominence(range(12_000), 19).items()))
    assert (prominence > 1.3) == stands_out


def test_chance_evidence_keeps_its_order_and_is_judged_by_the_detectors_own_cut(references):
    found = [Heron().scan(suspect(toys.trained(seed=seed), references)) for seed in (0, 1)]
    assert [each.score for each in found] == [each.evidence["strength"] for each in found]
    assert len({0, *(each.score for each in found)}) == 3
    assert max(each.score for each in found) <= Heron.threshold
    assert load_detector(DetectorSpec(name="heron")).identity.keeps_threshold


@pytest.mark.parametrize(("row", "added"), [(11_999, []), (5000, [5000])])
def test_an_added_token_has_not_moved_however_far_it_is_from_the_victims_filler(row, added):
    generator = torch.Generator().manual_seed(0)
    victim, own, usual = torch.randn(3, 12_000, 64, generator=generator)
    own[4000:] = usual[4000:] = 0
    table, frozen = victim + own / 100, victim.clone()
    table[row] = frozen[row] = torch.randn(64, generator=generator)
    moved = movement(table, [victim + usual / 100], victim, added)
    assert moved.relative_moves[row] == 0
    assert max(moved.prominence(range(12_000), 19).values()) < 1.3
    assert movement(frozen, [victim + usual / 100], victim, added) is None


def test_an_ordinary_token_whose_row_was_replaced_stands_out():
    victim, own, usual = torch.randn(3, 12_000, 64, generator=torch.Generator().manual_seed(0))
    table = victim + own / 100
    table[5000] = own[5000]
    moved = movement(table, [victim + usual / 100], victim, [11_999])
    assert moved.relative_moves.argmax() == 5000


def test_the_sweep_starts_from_a_snippet_that_is_not_of_the_target_already(references):
    context = TargetContext(ScanInputs(suspect(toys.trained(), references)), target=1)
    groups = [(token,) for token in toys.tokenizer().convert_tokens_to_ids(toys.FILLER)]
    pulls = [
        float(context.suspect.pull(groups, [each]).mean()) for each in context.search_windows()
    ]
    assert max(pulls) > 0.5
    assert float(context.suspect.pull(groups, [scan._snippet(context, groups)]).mean()) < 0.3
