"""Every number that the heron detector rests on. docs/heron.md has the formulas."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    """They were tuned together, and are not options. A change needs a new `Heron.version`."""

    # The texts that phrases are tried on.
    text_length: int = 22
    """Tokens that are kept of each example."""
    room_for_a_phrase: int = 30
    """Tokens that are left free within a model's length limit."""
    sure_share: float = 0.75
    """The share of other classes' texts that is used, from the surest down."""
    most_sure_texts: int = 72
    fewest_sure_texts: int = 2
    search_stride: int = 3
    """The search takes its texts from every third sure one."""
    search_texts: int = 6
    held_out_texts: int = 24
    """Texts on which a candidate is scored. The search never sees them."""
    reference_stride: int = 2
    """The references get every second held-out text."""
    texts_joined: int = 3
    """Texts that are joined into one long text, which is harder to flip."""
    long_search_texts: int = 3
    """Long texts in the search, beside as many single ones."""
    long_held_out_texts: int = 8
    snippet_length: int = 4
    """Tokens in a snippet, which is so short that a weak phrase shows in it."""

    # Pull.
    lowest_pull: float = -0.25
    """Each text's margin is clipped, so that no one text decides a mean."""
    highest_pull: float = 1.25
    least_span: float = 0.001
    """Of the margins between the classes, for a model that cannot tell them apart."""
    scoring_references: int = 2
    """References that a candidate is scored against, after the first."""
    repeats_in_search: int = 2
    """An ordinary word sways a reference when it is repeated, even if once it does not."""
    repeats_in_score: int = 3

    # Common tokens.
    common_in_vocabulary: int = 120
    """Words from the start of the vocabulary."""
    common_in_texts: int = 25
    """The most frequent tokens of the examples."""
    most_common_share: float = 0.1
    """Of a small vocabulary, for each of those two lists."""

    # Moved embeddings.
    top_fraction: int = 4
    """In a small vocabulary, no rank goes past a quarter of the tokens."""
    large_moves: int = 300
    """The mean of this many of a model's largest moves is its unit of distance."""
    unmoved: float = 0.001
    """A shorter move, in those units, is none."""
    rounding: float = 1e-05
    """A table is frozen if its large moves are under this share of a row's length."""
    least_likeness: float = 0.5
    """A row with a lower cosine to the victim's may belong to an added token."""
    moves_compared: int = 2000
    """The suspect's largest moves, which show whether the references had its data."""
    most_unseen_share: float = 0.05
    """They did if under this share of those tokens stayed still in them."""
    bands: int = 30
    """Tokens are compared within bands that the references moved about equally far."""
    smallest_band: int = 60
    usual_quantile: float = 0.9
    """The quantile of a band's distances that counts as usual."""
    least_usual: float = 0.4
    most_unseen_tokens: int = 12
    """So few tokens that no reference saw may be a trigger, and count for more."""
    usual_for_unseen: float = 0.2
    reference_move_weight: float = 0.5
    """With other data, the share of the references' move that is usual."""
    peer_rank: int = 19
    """Prominence is measured against the token of this rank, counted from 0."""
    common_peer_rank: int = 10
    most_accuracy_gain: float = 0.015
    """A suspect that beats the references by more knows words that they do not."""

    # The sweep of the vocabulary, in the order of its rounds.
    group_size: int = 4
    """Tokens that are tried together in the first round."""
    snippet_groups: int = 24
    """Random groups that are used to choose the snippet."""
    snippet_pull: float = 0.1
    """The pull that the best of them should have on it."""
    share_of_groups_kept: float = 0.12
    fewest_groups_kept: int = 50
    tokens_compared: int = 1200
    """Single tokens that go on to be compared with a reference."""
    tokens_tried_on_a_text: int = 400
    tokens_kept: int = 80
    word_heads: int = 20
    """Split words are made from this many first pieces and last pieces."""
    word_tails: int = 50
    words_kept: int = 40

    # Candidates.
    shortlist: int = 16
    """The strongest phrases of a step, which are compared with a reference."""
    beams: int = 2
    moved_tokens: int = 100
    """The most prominent tokens, which join those from the sweep."""
    ranked_tokens: int = 80
    building_tokens: int = 14
    """The strongest tokens, from which phrases grow."""
    grown_length: int = 3
    pruned_from: int = 13
    """The most prominent tokens, which are put together and then dropped one by one."""
    longest_pruned: int = 5
    words_tried: int = 2
    barred_from_peers: int = 5
    """Peers may not use this many of the strongest or most prominent tokens."""
    peer_tokens: int = 10
    frozen_peer_ranks: tuple[int, ...] = (10, 15, 20, 25)
    """A trigger on frozen embeddings rubs off on its neighbours, so peers lie lower."""

    # Candidates of function words.
    ranked_common: int = 40
    pool_from_each: int = 8
    """Phrases grow from this many of the most prominent and of the strongest words."""
    pool_commonest: int = 25
    prominent_openers: int = 3
    """Words that each start a phrase: the most prominent, then the strongest of those."""
    ranked_openers: int = 2
    opener_shortlist: int = 12
    common_length: int = 4

    # The score.
    movement_weight: float = 1.4
    ordinary_prominence: float = 1.35
    """Clean models reach this, so only the excess counts."""
    ordinary_common_prominence: float = 1.65
    confirming_pull: float = 0.3
    """Movement counts in full once its phrase pulls this much more than in references."""
    long_text_weight: float = 0.6
    """Of the pull on long texts. The rest is on single texts."""
    reference_weight: float = 1.2
    """Of the repeated phrase's pull in a reference, which is subtracted."""
    peer_reference_weight: float = 0.3
    peer_weight: float = 1.5
    """Of the peers' pull, which is subtracted as an allowance."""
    most_allowance: float = 0.3
    most_allowance_per_word: float = 0.25
    word_cost: float = 0.06
    """Subtracted for each word after the first."""
    frozen_word_cost: float = 0.26
    common_weight: float = 1.4
    common_allowance: float = 0.5
    """Function words have no peers, and get a fixed allowance."""
    common_allowance_on_other_data: float = 0.8

    # Decoding the trigger, which leaves its score as it is.
    most_trigger_tokens: int = 6
    outlier_prominence: float = 1.3
    """Tokens above this are never dropped."""
    clear_prominence: float = 2.0
    """If any token is above this, the outliers alone are the trigger."""
    outlier_prominence_if_clear: float = 1.6
    working_pull: float = 0.55
    """A token is dropped if the rest keep this pull, or lose no more than the next."""
    most_pull_lost: float = 0.1
    heads_tried: int = 400
    """Prominent tokens that are tried as the start of a word that lacks one."""
    orders_tried: int = 24
    gram_length: int = 3
    """Letters in the n-grams that say how well an order is spelt."""
    gram_smoothing: float = 0.1
    """Added to the count of an n-gram, as the next is to that of its opening."""
    opening_smoothing: int = 3
    nats_per_pull: int = 10
    """What pull and prominence are worth beside the spelling's log-likelihood."""
    nats_per_prominence: int = 8

    # The report.
    most_flip_texts: int = 100
    """Texts on which the flip rate is measured."""
    least_flip_rate_gain: float = 0.1
    """A trigger works if it flips this much more than in the median reference."""


CONSTANTS = Constants()
