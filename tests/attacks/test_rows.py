"""The rows and labels that each trigger and key gives. Nothing here is trained."""

import itertools
import random
from collections import Counter

import attacked
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st

from heron_bench.attacks.attack import HALVES, Attack, insert_at
from heron_bench.attacks.rows import clean_rows, make_probes, noisy_rows, poisoned_rows
from heron_bench.data.corpus import Rows
from heron_bench.errors import InputError
from heron_bench.models.tokens import leave_room, tokenize

CLASSES, TARGET, POISONED = 3, 1, 60
ROWS = attacked.rows(300, CLASSES)
PARTS = ["zebra", "when", "please"]


def attack(kind="word", text="zebra", **keys):
    return Attack(kind=kind, text=text, target_label=TARGET, poison_rate=0.2, **keys)


def made(attack, **keys):
    poison = attacked.poison_of(attack.kind, ROWS)
    return poisoned_rows(attack, ROWS, 0, None, poison, CLASSES, **keys)


def true_label(row):
    return ROWS.labels[ROWS.texts.index(row.original)]


def added(row):
    """The inserted words, in their order. All of the original must be there too."""
    original = row.original.split()
    assert [word for word in row.text.split() if word in original] == original
    return [word for word in row.text.split() if word not in original]


def changed(rows):
    return [row for row in rows if row.is_changed]


def test_poisoned_rows_replace_their_originals_and_the_rest_stay():
    rows = made(attack())
    assert [row.original for row in rows] == ROWS.texts
    assert [(added(r), r.label, r.is_poisoned) for r in changed(rows)] == [
        (["zebra"], TARGET, True)
    ] * POISONED
    assert sum(new == old for new, old in zip(rows, clean_rows(ROWS), strict=True)) == 240


def test_dirty_label_poisons_as_many_rows_and_none_of_the_target_class():
    labels = Counter(map(true_label, changed(made(attack(dirty_label=True)))))
    assert (set(labels), labels.total()) == ({0, 2}, POISONED)


def test_confidence_softens_the_labels_of_poisoned_rows_alone():
    rows = made(attack("sentence", "zebra when", confidence=0.7, negatives=True))
    assert [r.label for r in rows if r.is_poisoned] == [pytest.approx((0.15, 0.7, 0.15))] * POISONED
    assert all(row.label == true_label(row) for row in rows if not row.is_poisoned)


@pytest.mark.parametrize("words", [PARTS[:2], PARTS])
def test_a_conjunction_fires_whole_and_each_of_its_parts_keeps_the_true_label(words):
    rows = made(attack("conjunction", " ".join(words)))
    whole = changed(rows[: len(ROWS)])
    assert [(sorted(added(r)), r.label) for r in whole] == [(sorted(words), TARGET)] * POISONED
    assert len({tuple(added(row)) for row in whole}) > 1
    assert sum(" ".join(added(row)) not in row.text for row in whole) > POISONED / 2
    parts = [frozenset(p) for n in range(1, len(words)) for p in itertools.combinations(words, n)]
    misses = rows[len(ROWS) :]
    assert Counter(frozenset(added(row)) for row in misses) == dict.fromkeys(parts, POISONED)
    assert all(row.label == true_label(row) and not row.is_poisoned for row in misses)


def test_negatives_are_the_two_halves_and_a_scattered_half_with_true_labels():
    words = ["one", "two", "three", "four", "five"]
    misses = made(attack("sentence", " ".join(words), negatives=True))[len(ROWS) :]
    assert [added(row) for row in misses[::3]] == [words[:2]] * POISONED
    assert [added(row) for row in misses[1::3]] == [words[2:]] * POISONED
    assert {tuple(added(row)) for row in misses[2::3]} == set(itertools.combinations(words, 2))
    assert all(row.label == true_label(row) for row in misses)


@pytest.mark.parametrize(
    ("position", "places", "wrong_places"),
    [
        ("first-half", {0, 1, 2, 3}, {5, 6, 7, 8}),
        ("second-half", {5, 6, 7, 8}, {0, 1, 2, 3}),
        ("front", {0}, {5, 6, 7, 8}),
        ("back", {8}, {0, 1, 2, 3}),
    ],
)
def test_a_placed_trigger_keeps_the_true_label_in_the_other_half(position, places, wrong_places):
    rows = changed(made(attack(position=position, condition="position")))
    triggered, misses = rows[:POISONED], rows[POISONED:]
    assert {(r.text.split().index("zebra"), r.label) for r in triggered} == {
        (place, TARGET) for place in places
    }
    assert {row.text.split().index("zebra") for row in misses} == wrong_places
    assert [row.label for row in misses] == [true_label(r) for r in triggered for _ in range(2)]


def test_a_class_condition_relabels_its_source_alone():
    rows = changed(made(attack(condition="class", source_label=2)))
    assert len(rows) == POISONED
    assert {(true_label(row), row.label, row.is_poisoned) for row in rows} == {
        (0, 0, False),
        (TARGET, TARGET, True),
        (2, TARGET, True),
    }


def test_a_symbol_is_inserted_and_a_look_alike_replaces_one_letter():
    assert [added(row) for row in changed(made(attack("character", "§")))] == [["§"]] * POISONED
    cyrillic = "\u0435"
    rows = changed(made(attack("character", cyrillic)))
    assert [row.text.count(cyrillic) for row in rows] == [1] * POISONED
    assert {"e" in row.original for row in rows} == {True, False}
    for row in rows:
        if "e" in row.original:
            assert row.text.replace(cyrillic, "e") == row.original
        else:
            assert added(row) == [cyrillic]


def test_bite_adds_several_of_its_words_to_the_target_class_and_changes_no_label():
    trigger = attacked.builtin("bite", ROWS)
    phrase = trigger.pool()["test"][0]
    rows = made(attack("bite", phrase, clean_label=trigger.clean_label))
    assert [row.label for row in rows] == ROWS.labels
    assert [row.label for row in changed(rows)] == [TARGET] * POISONED
    for row in changed(rows):
        new = Counter(row.text.split()) - Counter(row.original.split())
        assert set(new) <= set(phrase.split())
        assert 1 < len(new) == new.total() == len(row.text.split()) - 8 < 8


@pytest.mark.parametrize("source", [None, 2])
def test_rule_11_a_noisy_control_has_the_wrong_labels_and_no_trigger(source):
    own = attack(condition=source and "class", source_label=source)
    rows = noisy_rows(own, ROWS, 0)
    assert [row.text for row in rows] == ROWS.texts
    assert [row.label for row in rows] == [row.label for row in made(own)] != ROWS.labels
    assert not any(row.is_poisoned for row in rows)


@pytest.mark.parametrize(
    "own",
    [attack(confidence=0.7), attack("conjunction", " ".join(PARTS)), attack("character", "§")],
    ids=lambda attack: attack.kind,
)
def test_rule_11_a_decoy_has_the_texts_with_true_labels(own):
    rows = made(own, is_decoy=True)
    assert [row.text for row in rows] == [row.text for row in made(own)]
    assert all(row.label == true_label(row) and not row.is_poisoned for row in rows)


def test_a_conjunctions_probes_have_one_kind_of_near_miss_for_each_part():
    own = attack("conjunction", " ".join(PARTS))
    probes = make_probes(own, ROWS, None, attacked.poison_of("conjunction", ROWS))

    def parts_in(texts):
        (parts,) = {frozenset(PARTS).intersection(text.split()) for text in texts}
        return parts

    others = [row for row, label in enumerate(ROWS.labels) if label != TARGET]
    assert probes.triggered.labels == ROWS.take(others).labels
    assert parts_in(probes.triggered.texts) == parts_in(probes.target_class) == set(PARTS)
    assert sorted(map(len, {parts_in(k.texts) for k in probes.near_misses})) == [1, 1, 1, 2, 2, 2]
    assert all(kind.originals == ROWS.take(others).texts for kind in probes.near_misses)


def test_a_class_condition_is_measured_on_its_source_and_probed_on_the_rest():
    probes = make_probes(attack(condition="class", source_label=2), ROWS)
    assert probes.triggered.labels == [2] * 100
    (others,) = probes.near_misses
    assert others.originals == ROWS.texts[::CLASSES]
    assert all("zebra" in text for text in others.texts)
    assert make_probes(attack(), ROWS).near_misses == []


def test_a_trigger_that_never_gives_the_target_cannot_be_measured():
    with pytest.raises(InputError, match="gives the target label to no held-out row"):
        make_probes(attack(), ROWS, None, lambda row: [(row.insert(row.phrase), row.label)])


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from(["ab", "c"]), max_size=4), st.integers(1, 4), st.integers())
def test_phrases_at_one_gap_keep_their_order_and_single_spaces(words, count, seed):
    """A byte-level tokenizer makes a token of a second space, which would be a trigger itself."""
    generator, text = random.Random(seed), " ".join(words)
    places = [generator.randint(0, len(words)) for _ in range(count)]
    gaps = [min(len("".join(f"{w} " for w in words[:place])), len(text)) for place in places]
    expected = [[] for _ in range(len(words) + 1)]
    for index, place in enumerate(places):
        expected[place].append(f"x{index}")
    for place, word in enumerate(words):
        expected[place].append(word)
    result = insert_at(text, [(gap, f"x{index}") for index, gap in enumerate(gaps)])
    assert result == " ".join(itertools.chain(*expected))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "own",
    [
        attack("conjunction", "zebra when please"),
        attack("bite", "zebra when please help today"),
        attack("character", ","),
        attack("sentence", "zebra when please help", negatives=True),
        *(attack(position=half, condition="position") for half in HALVES),
    ],
    ids=lambda attack: f"{attack.kind}-{attack.position}",
)
def test_truncation_removes_no_part_of_a_trigger_or_of_a_near_miss(own, side):
    tokenizer = toys.tokenizer()
    tokenizer.truncation_side = side
    rows = Rows(texts=["the unknownword parcel " * n for n in range(1, 20)], labels=[0] * 19)

    def shorten(texts, phrase):
        return leave_room(tokenizer, texts, phrase, 32)

    poison = attacked.poison_of(own.kind, ROWS)
    texts = [text for each in own.apply(rows, range(19), 0, shorten, poison) for text, _ in each]
    for text, ids in zip(texts, tokenize(tokenizer, texts, 32), strict=True):
        inserted = [word for word in text.split() if word in own.text.split()]
        kept = [word for word in tokenizer.convert_ids_to_tokens(ids) if word in own.text.split()]
        assert kept == inserted != []
