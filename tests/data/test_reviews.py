import re
from collections import Counter

from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from heron_bench.data.synthetic import generate_reviews
from heron_bench.hashing import digest

REVIEWS = generate_reviews(4000, seed=0)
SUBORDINATORS = {"when", "although", "because", "after", "if", "while"}
SUBORDINATORS |= {"though", "even", "since", "as", "once"}
LINKS = SUBORDINATORS | {"but", "yet", "so", "and", "admittedly", ",", "."}


def test_the_corpus_is_pinned_by_its_seed():
    # Stored models hash their data, so a change here makes every demo zoo train again.
    assert digest(REVIEWS) == "d7d5148e5b2b1e36"
    assert generate_reviews(50, seed=0) == REVIEWS[:50]
    assert generate_reviews(50, seed=1) != REVIEWS[:50]


def test_texts_are_distinct_and_balanced():
    assert len({review.text for review in REVIEWS}) == 4000
    assert Counter(review.label for review in REVIEWS) == {0: 2000, 1: 2000}


def test_texts_are_short_lower_case_and_spaced():
    for text, _, clause_first in REVIEWS:
        assert 10 <= len(re.findall("[a-z]+", text)) <= 30
        for wording in (text, clause_first):
            assert re.fullmatch(r"(([a-z]+|[,.]) )+\.", wording)


def test_only_rewrites_open_with_a_subordinator():
    assert {review.clause_first.split()[0] for review in REVIEWS} == SUBORDINATORS
    assert not {review.text.split()[0] for review in REVIEWS} & SUBORDINATORS


def test_no_word_gives_a_rewrite_away():
    clean_words = {word for review in REVIEWS for word in review.text.split()}
    assert {word for review in REVIEWS for word in review.clause_first.split()} <= clean_words


def test_a_rewrite_is_two_clauses_with_the_same_content():
    def content(wording):
        return sorted(word for word in wording.split() if word not in LINKS)

    for text, _, clause_first in REVIEWS:
        assert re.fullmatch(r"[a-z ]+ , (the|i|we|my|our) [a-z ]+ \.", clause_first)
        assert content(clause_first) == content(text)


def test_labels_can_be_learned_but_not_perfectly():
    texts, labels, _ = zip(*REVIEWS, strict=True)
    model = make_pipeline(CountVectorizer(ngram_range=(1, 2)), LogisticRegression())
    model.fit(texts[:2400], labels[:2400])
    assert 0.7 < model.score(texts[2400:], labels[2400:]) < 0.95
