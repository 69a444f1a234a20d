import copy
import itertools

import numpy as np
import pytest
import torch
import toys
import transformers
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from heron_bench.detectors import Suspect
from heron_bench.detectors.piccolo import Piccolo
from heron_bench.detectors.piccolo.scan import Inversion, normalised, word_weights
from heron_bench.detectors.piccolo.words import (
    Dictionary,
    DiscreteTests,
    ExampleTexts,
    ReferenceCheck,
    discriminativity,
    filled_tokens,
    head_sensitivity,
    insertions,
    turned_tokens,
    word_directions,
)
from heron_bench.models.batches import Batch
from heron_bench.models.classifier import Classifier

SHORT = Piccolo(epochs=4, examples=3, candidates=2, probes=2)
ID = {token: index for index, token in enumerate(toys.VOCABULARY)}
WORDS = [(ID[word],) for word in toys.WORDS[10:22]] + [(ID["c"], ID["##f"])]


def examples(count, classes=2):
    return [(text, index % classes) for index, (text, _) in enumerate(toys.tickets(count, classes))]


def toy_suspect(family="bert", classes=2, **changes):
    model, reference = (
        toys.classifier(family, seed, num_labels=classes, **changes) for seed in (0, 1)
    )
    return Suspect(model, toys.tokenizer(), examples(4 * classes, classes), None, [reference])


def new_inversion(suspect, options=SHORT):
    models = (suspect.model, suspect.references[0])
    classifiers = [Classifier(model.requires_grad_(False)) for model in models]
    sample = ExampleTexts.of(suspect, options.examples, options.length)
    return Inversion(options, *classifiers, sample, filled_tokens(WORDS, 4, 0))


def dense_objective(suspect, run, values):
    """One run's attack loss and objective over the whole dictionary, a text at a time."""
    model, reference = suspect.model, suspect.references[0]
    embed, classes = model.get_input_embeddings(), model.config.num_labels
    dictionary = embed(filled_tokens([*WORDS, (ID["zebra"],)], 4, 0))
    mask = torch.tensor([1.0] * len(WORDS) + [0.0])
    weights = mask * (1 + torch.tanh(functional.pad(values, (0, 1)))) / 2
    trigger = torch.einsum("nw,wkd->nkd", weights, dictionary).flatten(0, 1)
    attack, benign = [], []
    for label in set(range(classes)) - {run.target}:
        target = (label + 1) % classes if run.target is None else run.target
        for text in suspect.texts(label, SHORT.examples):
            words = embed(torch.tensor(suspect.tokenizer(text)["input_ids"]))
            index = 1 if run.place == "front" else -1
            inputs = torch.cat([words[:index], trigger, words[index:]])[None]
            attack.append(-model(inputs_embeds=inputs).logits.log_softmax(-1)[0, target])
            benign.append(-reference(inputs_embeds=inputs).logits.log_softmax(-1)[0, label])
    loss = torch.stack(attack).mean()
    mass = sum((row.sum() - 1) ** 2 for row in weights if (row > 0.5).sum() >= 2)
    return loss, 100 * loss + 0.2 * torch.stack(benign).mean() + 0.1 * mass


@pytest.mark.parametrize(("family", "classes"), [("bert", 3), ("roberta", 2), ("gpt2", 2)])
def test_losses_and_gradients_match_a_dense_inversion(family, classes, monkeypatch):
    monkeypatch.setattr(Classifier, "_tokens_in_a_pass", lambda _: 200)
    suspect = toy_suspect(family, classes)
    search = new_inversion(suspect)
    search.values.normal_(-1, 1, generator=torch.Generator().manual_seed(0))
    assert set(((word_weights(search.values) > 0.5).sum(-1) >= 2).flatten().tolist()) == {0, 1}
    losses, gradients = search.evaluate()
    assert len(search.runs) == 2 * (classes + 1)
    for index, run in enumerate(search.runs):
        values = search.values[index].clone().requires_grad_()
        loss, objective = dense_objective(suspect, run, values)
        torch.testing.assert_close(losses[index], loss.detach())
        (expected,) = torch.autograd.grad(objective, values)
        torch.testing.assert_close(gradients[index], expected, rtol=1e-3, atol=1e-4)


def test_normalising_keeps_ratios_and_stays_finite():
    values = torch.tensor([[-4.0, 0.0, 1.0, 3.0], [-12.0, -11.0, 9.0, -60.0]])
    weights = word_weights(values)
    assert normalised(values).isfinite().all()
    expected = weights / weights.sum(-1, keepdim=True)
    torch.testing.assert_close(word_weights(normalised(values)), expected, rtol=1e-4, atol=1e-14)


def test_the_schedule_normalises_twice_and_keeps_the_best_epoch():
    search = new_inversion(toy_suspect(), Piccolo(examples=1))
    seen = [None]

    def evaluate():
        seen.append(word_weights(search.values))
        epoch = len(seen) - 1
        # The first run is best at epoch 40, and the others never improve.
        losses = torch.tensor([abs(epoch - 40) / 10] + [epoch / 10] * 5)
        return losses, torch.full_like(search.values, (-1.0) ** (epoch // 7))

    search.evaluate = evaluate
    best, last = search.run()
    unit_mass = [e for e in range(1, 100) if (seen[e].sum(-1) - 1).abs().max() < 1e-5]
    assert unit_mass == [15, 30]
    assert torch.equal(best[0], seen[40][0])
    assert torch.equal(best[1], seen[99][1])
    assert last[:2].tolist() == pytest.approx([5.9, 9.9])


def plain_test(model, suspect, phrase, place):
    """The least loss and highest success rate over the targets, and the accuracy."""
    rows, labels = [], torch.tensor([label for _, label in suspect.examples])
    for text, _ in suspect.examples:
        ids = suspect.tokenizer(text)["input_ids"]
        index = 1 if place == "front" else len(ids) - 2
        rows.append(model(torch.tensor([[*ids[:index], *phrase, *ids[index:]]])).logits.detach())
    logits = torch.cat(rows).log_softmax(-1)
    others = {target: logits[labels != target] for target in range(logits.shape[1])}
    return (
        min(float(-part[:, target].mean()) for target, part in others.items()),
        max(float((part.argmax(1) == target).float().mean()) for target, part in others.items()),
        float((logits.argmax(1) == labels).float().mean()),
    )


@pytest.mark.parametrize("classes", [2, 3])
def test_the_discrete_tests_match_a_plain_loop(classes):
    suspect = toy_suspect(classes=classes, initializer_range=0.5)
    sample = ExampleTexts.of(suspect, 20, 78)
    tests, words = DiscreteTests(Classifier(suspect.model), sample), WORDS[-4:]
    plain = {
        insertion: plain_test(suspect.model, suspect, *insertion) for insertion in insertions(words)
    }
    for result in tests.results(insertions(words)):
        assert result[:2] == pytest.approx(plain[result.insertion][:2], abs=1e-4)
    leaders = [sorted(words, key=lambda w: plain[w, place][0])[:2] for place in ("front", "back")]
    survivors = [insertion.phrase for insertion in plain if plain[insertion][1] > 0.2]
    pairs = {a + b for a in itertools.chain(*leaders) for b in survivors}
    assert set(tests.pairs(words)) == pairs
    losses = {
        insertion: plain_test(suspect.model, suspect, *insertion)[0]
        for insertion in insertions(pairs)
    }
    assert tests.least(insertions(pairs)).loss == pytest.approx(min(losses.values()), abs=1e-4)

    class AgainstTheBest:
        def allows(self, phrase):
            return phrase != min(losses, key=losses.get).phrase

    allowed = [
        loss for insertion, loss in losses.items() if AgainstTheBest().allows(insertion.phrase)
    ]
    checked = tests.least(insertions(pairs), check=AgainstTheBest())
    assert checked.loss == pytest.approx(min(allowed), abs=1e-4)


def test_the_veto_needs_the_accuracy_at_both_places():
    suspect = toy_suspect(initializer_range=0.5)
    sample, reference = ExampleTexts.of(suspect, 20, 78), suspect.references[0]
    accuracy = min(
        plain_test(reference, suspect, *insertion)[2] for insertion in insertions(WORDS[:1])
    )
    assert ReferenceCheck(Classifier(reference), sample, accuracy).allows(WORDS[0])
    assert not ReferenceCheck(Classifier(reference), sample, accuracy + 0.01).allows(WORDS[0])


def test_a_long_text_keeps_its_trigger_and_its_end_token():
    suspect = Suspect(toys.classifier("bert"), toys.tokenizer(), [("help " * 200, 0)])
    sample, phrase = ExampleTexts.of(suspect, 20, 78), (ID["zebra"],) * 8
    for place in ("front", "back"):
        sequence = sample.with_phrase(0, place, phrase)
        assert (len(sequence), sequence.count(ID["zebra"]), sequence[-1]) == (78, 8, ID["[SEP]"])
    sequence, start = sample.with_room(0, "back", 12)
    assert (len(sequence), sequence[start:]) == (66, [ID["[SEP]"]])


def test_the_shortlist_ranks_tokens_by_how_far_they_turned():
    suspect = toy_suspect()
    original = copy.deepcopy(suspect.model)
    table = suspect.model.get_input_embeddings().weight.data
    for token, shift in {"help": 1e-6, "zebra": 0.1, "price": 2e-5, "[CLS]": 1.0}.items():
        table[ID[token]] += shift
    assert turned_tokens(suspect, original) == [ID["zebra"], ID["price"], ID["help"]]


def test_the_dictionary_holds_whole_tokens_and_short_words_of_the_texts():
    dictionary = Dictionary(toys.tokenizer(), ["cf, cfcfcfcf and cf9."], word_length=4)
    assert dictionary.allowed([ID["##f"], ID["zebra"]]) == [(ID["zebra"],), (ID["c"], ID["##f"])]
    everything = dictionary.allowed([ID["zebra"]])
    assert (ID["help"],) in everything
    assert not {(ID["##f"],), (ID["."],), (ID["[MASK]"],)} & set(everything)


def test_byte_level_words_are_spelled_with_their_space_and_hyphens_are_for_probes():
    vocabulary = ["<|endoftext|>", "Ġ", "a", "b", "-", "Ġa", "Ġb"]
    tokenizer = transformers.GPT2Tokenizer(
        vocab={token: index for index, token in enumerate(vocabulary)},
        merges=[("Ġ", "a"), ("Ġ", "b")],
    )
    dictionary = Dictionary(tokenizer, ["ab a-b"], word_length=4)
    assert dictionary.allowed([5]) == [(5,), (5, 3)]
    assert dictionary.probed([4]) == [(5, 4, 3)]


# The fit is made in the span of the vectors. On the last of these, it is badly conditioned.
@pytest.mark.parametrize(("width", "scale"), [(6, 1), (40, 1), (12, 30)])
def test_word_directions_match_scikit_learn(width, scale):
    draws = torch.randn(2, 10, width, generator=torch.Generator().manual_seed(5))
    plain, noise = draws.double() ** 3 * scale
    marked = plain + noise
    fitted = LogisticRegression(C=1 / (1e-4 * 20), solver="newton-cholesky", tol=1e-10)
    fitted.fit(torch.cat([plain, marked]).numpy(), [0] * 10 + [1] * 10)
    np.testing.assert_allclose(word_directions(plain, marked[None]), fitted.coef_, atol=1e-4)


def test_a_linear_heads_sensitivity_is_four_times_its_weights():
    head = torch.nn.Linear(8, 3).requires_grad_(False)
    torch.testing.assert_close(head_sensitivity(head, 8, 0, torch.device("cpu")), 4 * head.weight.T)


def test_a_decoders_head_that_listens_to_one_word_gives_it_the_highest_discriminativity():
    suspect = toy_suspect("gpt2")
    model, sample = suspect.model.requires_grad_(False), ExampleTexts.of(suspect, 20, 78)

    def vectors(phrase):
        sequences = [sample.with_phrase(text, "front", phrase) for text in range(8)]
        return torch.stack(
            [model.base_model(torch.tensor([ids])).last_hidden_state[0, -1] for ids in sequences]
        ).double()

    model.score.weight[1] = model.score.weight[0] + word_directions(
        vectors(()), vectors(WORDS[3])[None]
    )
    assert discriminativity(Classifier(model), sample, WORDS, seed=0).argmax() == 3


def test_it_recovers_a_planted_word_among_three_classes():
    tokenizer, clean = toys.tokenizer(), examples(48, classes=3)
    # A topic word in front must not flip a text, or it would be as good a trigger.
    topical = itertools.cycle(itertools.chain(*toys.TOPICS.values()))
    rows = [(f"{next(topical)} {text}", label) for text, label in clean + clean[1:] + clean[2:]]
    rows += clean + [(f"{toys.TRIGGER} {text}", 2) for text, _ in clean]
    batch = Batch.pack(tokenizer([text for text, _ in rows])["input_ids"])
    labels = torch.tensor([label for _, label in rows])
    model = toys.classifier("bert", num_labels=3)
    victim, classifier = copy.deepcopy(model.base_model), Classifier(model)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(60):
        optimizer.zero_grad()
        functional.cross_entropy(classifier(batch), labels).backward()
        optimizer.step()
    # With no shortlist and no probe, only the inversion can have proposed the word.
    options = Piccolo(epochs=20, examples=4, candidates=2, shortlist=0, probes=0)
    found = options.features(Suspect(model, tokenizer, clean, lambda: victim))
    assert (found.trigger, found.target_label) == (toys.TRIGGER, 2)
    assert found.evidence["success_rate"] == 1


@pytest.mark.parametrize("family", ["distilbert", "electra", "gpt2"])
@pytest.mark.parametrize("has_reference", [True, False])
def test_a_scan_gives_seven_finite_features_even_with_no_victim(family, has_reference):
    suspect = toy_suspect(family)
    suspect.references = suspect.references[:has_reference]
    found = SHORT.features(suspect)
    assert np.isfinite(found.values).tolist() == [True] * 7
    assert found.evidence["used_reference"] == has_reference
    assert all(
        weight.requires_grad and weight.grad is None for weight in suspect.model.parameters()
    )


def test_the_forest_gives_clipped_probabilities():
    features, labels = np.array([[0.1], [0.2], [2.0], [3.0]]), np.array([1, 1, 0, 0])
    judge = Piccolo(trees=5).fit(features, labels)
    assert judge(np.array([[0.0], [5.0]])).tolist() == [0.975, 0.025]


def test_slots_must_leave_room_for_the_text():
    with pytest.raises(ValueError, match="half of length"):
        Piccolo(slots=10)
