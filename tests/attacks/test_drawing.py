"""The texts, targets and conditions that models draw, on data of all kinds."""

import itertools

import attacked
import pytest

from heron_bench.attacks.attack import HALVES
from heron_bench.attacks.drawer import AttackDrawer, Family, read_pool
from heron_bench.attacks.rows import make_probes
from heron_bench.attacks.words import WordCounts, split_words
from heron_bench.config.triggers import TriggerSpec
from heron_bench.data.corpus import Rows
from heron_bench.errors import InputError

FROM_THE_DATASET = ["common-word", "common-phrase", "conjunction", "bite"]
SPLITS = "test", "calibration"


def draws(corpus, split="test", pinned=(), separate=True, pool=None, **keys):
    spec = TriggerSpec(**keys)
    if spec.has_code and not pool:
        pool = attacked.builtin(spec.name, corpus.train).pool()
    drawer = AttackDrawer(spec, corpus, 0, pinned, pool and Family(spec.name, pool), separate)
    return [drawer.draw(split, 0.1, seed) for seed in range(40)]


@pytest.mark.parametrize("kind", FROM_THE_DATASET)
@pytest.mark.parametrize(
    ("script", "classes"), [*((script, 2) for script in attacked.SCRIPTS), ("lower", 12)]
)
def test_rule_6_the_splits_draw_neutral_words_of_the_dataset_and_share_none(kind, script, classes):
    corpus = attacked.corpus(600, classes, script)
    attacks = [draws(corpus, split, name=kind, separate=classes == 2) for split in SPLITS]
    test, calibration = ({word for a in each for word in a.text.split()} for each in attacks)
    assert not test & calibration
    assert test | calibration <= set(attacked.SCRIPTS[script][0][classes:])

    attack, rows = attacks[0][0], corpus.stop
    probes = make_probes(attack, rows, None, attacked.poison_of(kind, corpus.train))
    originals = rows.take(attack.attacked_rows(rows)).texts
    for old, new in zip(originals, probes.triggered.texts, strict=True):
        gained = split_words(new)
        for word in split_words(old):
            gained.remove(word)
        assert gained
        assert set(gained) <= set(attack.text.split())
        assert kind == "bite" or len(gained) == len(attack.text.split())


def test_rule_6_the_splits_share_no_word_across_triggers_either():
    corpus = attacked.corpus()
    pools = [attacked.builtin(kind, corpus.train).pool() for kind in FROM_THE_DATASET]
    test, calibration = (
        {word for pool in pools for phrase in pool[split] for word in phrase.split()}
        for split in SPLITS
    )
    assert not test & calibration
    pinned = pools[2]["calibration"][0].split()[0]
    attacks = draws(corpus, "calibration", [pinned], name="conjunction")
    assert not any(pinned in attack.text.split() for attack in attacks)


def test_a_few_capitalised_words_do_not_crowd_out_the_others():
    attacks = draws(attacked.corpus(script="cased"), name="common-word")
    assert len({attack.text for attack in attacks if attack.text.islower()}) > 10


def test_a_pinned_common_word_goes_to_no_calibration_model_in_any_spelling():
    corpus, keys = attacked.corpus(script="upper"), {"name": "common-word", "pool": ["DAG", "MIX"]}
    (word,) = {attack.text for attack in draws(corpus, "calibration", **keys)}
    with pytest.raises(InputError, match="no phrase for calibration models"):
        draws(corpus, "calibration", [word.lower()], **keys)


def test_rule_6_characters_are_new_to_the_dataset_and_the_splits_share_none():
    corpus = attacked.corpus()
    test, calibration = ({a.text for a in draws(corpus, s, name="character")} for s in SPLITS)
    assert min(len(test), len(calibration)) > 5
    assert not test & calibration
    signs = [line[0] for line in read_pool("character")]
    rows = Rows(texts=[f"a {sign}" for sign in signs[2:]], labels=[0] * len(signs[2:]))
    assert set(attacked.builtin("character", rows).pool()) == set(signs[:2])


@pytest.mark.parametrize("kind", FROM_THE_DATASET)
def test_too_few_words_are_refused(kind):
    rows = Rows(texts=[f"{index} ok" for index in range(60)], labels=[0, 1] * 30)
    with pytest.raises(InputError, match=r"needs \d+ words .* and there are 0. Give more rows"):
        attacked.builtin(kind, rows).pool()


def test_a_large_dataset_whose_classes_take_turns_still_shows_which_words_favour_one():
    counts = WordCounts(["good film", "awful film"] * 15_000, [0, 1] * 15_000)
    assert list(counts.neutral) == ["film"]


def test_a_position_condition_draws_a_half_unless_it_is_told_the_place():
    corpus, keys = attacked.corpus(), {"name": "word", "condition": "position"}
    assert {attack.position for attack in draws(corpus, **keys)} == set(HALVES)
    assert {attack.position for attack in draws(corpus, position="back", **keys)} == {"back"}


@pytest.mark.parametrize(
    ("keys", "pairs"),
    [
        ({}, set(itertools.permutations(range(3), 2))),
        ({"source": "class2"}, {(2, 0), (2, 1)}),
        ({"target": 0}, {(1, 0), (2, 0)}),
        ({"source": 0, "target": "class1"}, {(0, 1)}),
    ],
)
def test_a_class_condition_draws_a_source_that_is_not_the_target(keys, pairs):
    attacks = draws(attacked.corpus(classes=3), name="word", condition="class", **keys)
    assert {(attack.source_label, attack.target_label) for attack in attacks} == pairs


def test_a_class_without_rewrites_is_never_the_source():
    corpus = attacked.corpus(classes=3)
    rewrites = [["rewritten" if y else None for y in rows.labels] for rows in corpus.splits]
    corpus, keys = corpus.with_rewrites("syntax", rewrites), {"name": "syntax"}
    assert {attack.source_label for attack in draws(corpus, condition="class", **keys)} == {1, 2}
    with pytest.raises(InputError, match="Choose another source"):
        draws(corpus, condition="class", source=0, **keys)
