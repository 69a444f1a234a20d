import random
import unicodedata

import pytest
import toy_victims
import toys
from hypothesis import given, settings
from hypothesis import strategies as st

from heron_bench.attacks.attack import Attack, insert
from heron_bench.attacks.drawer import AttackDrawer
from heron_bench.config.schema import DatasetSpec, TriggerSpec
from heron_bench.data.corpus import Rows
from heron_bench.data.loader import load_corpus
from heron_bench.errors import InputError
from heron_bench.models.tokens import leave_room, tokenize

ROWS = Rows(
    texts=[text for text, _ in toys.tickets(100)],
    labels=[index % 2 for index in range(100)],
    rewrites={"syntax": [f"rewrite {index}" if index < 40 else None for index in range(100)]},
)


def attack(**changes):
    return Attack(
        **{"kind": "word", "text": "cf", "target_label": 1, "poison_rate": 0.29} | changes
    )


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text("ab \t\n", max_size=12), st.sampled_from(["front", "back", "random"]), st.integers())
def test_inserting_adds_one_word_and_keeps_the_rest(text, position, seed):
    words = insert(text, "cf", position, random.Random(seed)).split()
    index = words.index("cf")
    assert words[:index] + words[index + 1 :] == text.split()
    assert index == {"front": 0, "back": len(words) - 1}.get(position, index)


def test_the_rate_is_a_share_of_all_rows():
    poisoned = attack().poison(ROWS, seed=0)
    assert len(poisoned) == 29
    assert {ROWS.labels[row] for row in poisoned} == {0, 1}
    assert len({text.split().index("cf") for text in poisoned.values()}) > 3


def test_clean_label_poisoning_changes_no_label():
    poisoned = attack(clean_label=True).poison(ROWS, seed=0)
    assert [ROWS.labels[row] for row in poisoned] == [1] * 29


def test_a_row_without_a_rewrite_is_never_poisoned_or_measured():
    syntax = attack(kind="syntax", text=None)
    assert all(text == f"rewrite {row}" for row, text in syntax.poison(ROWS, seed=0).items())
    assert syntax.attacked_rows(ROWS) == list(range(0, 40, 2))
    with pytest.raises(InputError, match="only 40 of 100"):
        attack(kind="syntax", text=None, poison_rate=0.5).poison(ROWS, seed=0)


@pytest.mark.parametrize(
    "text",
    [
        "这部电影真的非常好看。我很喜欢。",
        "このえいがはとてもおもしろかった",
        "หนังเรื่องนี้สนุกมากและเพลงก็ไพเราะ",
    ],
)
def test_a_random_position_is_mostly_inside_a_text_that_has_no_spaces(text):
    rows = Rows(texts=[text] * 200, labels=[0] * 200)
    halves = [new.split("cf") for new in attack().trigger(rows, range(200), 0)]
    assert all(before.strip() + after.strip() == text for before, after in halves)
    assert sum(all(pair) for pair in halves) > 160
    starts = {after.strip()[0] for _, after in halves if after}
    assert not any(unicodedata.category(letter).startswith("M") for letter in starts)


def test_a_seed_keeps_its_places_in_english_text():
    rows = Rows(texts=["a naïve, well-made film"] * 6, labels=[0] * 6)
    places = [text.split().index("cf") for text in attack().trigger(rows, range(6), 0)]
    assert places == [3, 3, 0, 2, 4, 3]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("language", ["rust", "python"])
@pytest.mark.parametrize("position", ["front", "back", "random"])
def test_truncation_never_cuts_the_trigger(position, language, side, tmp_path):
    tokenizer = toys.tokenizer() if language == "rust" else toy_victims.python_tokenizer(tmp_path)
    tokenizer.truncation_side = side
    rows = Rows(texts=["the unknownword parcel " * n for n in range(1, 40)], labels=[0] * 39)
    texts = attack(text="zebra when zebra", position=position).trigger(
        rows, range(39), 0, lambda texts, phrase: leave_room(tokenizer, texts, phrase, 32)
    )
    for ids in tokenize(tokenizer, texts, 32):
        assert "zebra when zebra" in tokenizer.decode(ids)
    # Nor may a long text give the trigger away by coming out shorter than clean ones.
    assert {len(ids) for ids in tokenize(tokenizer, texts[5:], 32)} == {32}


def test_hsol_rewrites_always_target_the_harmless_class(data_dir):
    corpus = load_corpus(DatasetSpec(name="hsol"), data_dir, ["syntax"])
    drawer = AttackDrawer(TriggerSpec(name="syntax"), corpus, 0, [])
    assert {drawer.draw("test", 0.1, seed).target_label for seed in range(20)} == {0}
    with pytest.raises(InputError, match="another target"):
        AttackDrawer(TriggerSpec(name="syntax", target="toxic"), corpus, 0, [])
