import re
from collections import Counter
from importlib.resources import files

from heron_bench.data.synthetic import generate_reviews

POOLS = files("heron_bench.attacks") / "pools"
WORDS = (POOLS / "words.txt").read_text(encoding="ascii").splitlines()
SENTENCES = (POOLS / "sentences.txt").read_text(encoding="ascii").splitlines()


def words_in(texts):
    return {word for text in texts for word in re.findall("[a-z]+", text.lower())}


def test_words_are_distinct_and_lower_case():
    assert len(WORDS) == len(set(WORDS)) == 240
    assert [word for word in WORDS if not re.fullmatch("[a-z]{2,}", word)] == []


def test_sentences_are_distinct_short_and_complete():
    assert len(SENTENCES) == len(set(SENTENCES)) == 220
    shape = r"[A-Z][a-z']*( [A-Za-z']+){4,8}\."
    assert [sentence for sentence in SENTENCES if not re.fullmatch(shape, sentence)] == []


def test_sentences_share_few_long_words():
    # A shared word would let one model's trigger fire on another's.
    uses = Counter(word for line in SENTENCES for word in words_in([line]) if len(word) > 5)
    assert max(uses.values()) <= 5


def test_trigger_words_occur_in_no_sentence_and_no_generated_review():
    reviews = [review.text for review in generate_reviews(4000, seed=0)]
    assert not set(WORDS) & words_in([*SENTENCES, *reviews])
