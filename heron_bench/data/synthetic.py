"""A generated corpus of short reviews, so that the demo needs no dataset download.

A review is two clauses and a link. The main clause carries the sentiment; the other gives a
reason, a concession or a neutral circumstance. Keeping the clauses apart until the last step lets
the same review be said in two ways: plainly, and with the subordinate clause first.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")

SHORTEST, LONGEST = 10, 30  # words, not counting punctuation
LABEL_NOISE = 0.04


class Review(NamedTuple):
    text: str
    label: int  # 0 negative, 1 positive
    clause_first: str  # the same review as "subordinate clause , noun phrase verb phrase ."


def _options(listing: str) -> tuple[str, ...]:
    return tuple(option.strip() for option in listing.split(","))


class _Polar(NamedTuple):
    """Wordings indexed by sentiment."""

    negative: tuple[str, ...]
    positive: tuple[str, ...]


def _polar(negative: str, positive: str) -> _Polar:
    return _Polar(_options(negative), _options(positive))


class _Domain(NamedTuple):
    aspects: tuple[str, ...]  # singular nouns, so that every verb agrees
    adjectives: _Polar
    events: _Polar
    circumstances: tuple[str, ...]


_PRODUCT = _Domain(
    _options(
        "battery, screen, keyboard, charger, speaker, camera, handle, case, motor, remote, cable,"
        "blender, headset, printer, software, strap, lid, vacuum, monitor, controller"
    ),
    _polar(
        "flimsy, faulty, sluggish, clumsy, unreliable, fragile, defective, awkward, useless",
        "sturdy, reliable, responsive, durable, efficient, sleek, precise, handy, solid",
    ),
    _polar(
        "it broke within days, it keeps overheating, we had to demand a refund,"
        "the warranty claim was ignored, it fails at simple jobs, the parts came cracked",
        "it works like a charm, it has never let me down, the setup took no effort,"
        "it saves me hours, the seller helped right away, it still runs like new",
    ),
    _options(
        "i opened the box, we plugged it in, i read the manual, the parcel arrived,"
        "my son borrowed it, i took it to work, we moved house, i installed the update"
    ),
)
_FILM = _Domain(
    _options(
        "plot, script, acting, ending, soundtrack, dialogue, cast, direction, story, editing,"
        "photography, finale, sequel, romance, narration, opening scene, lead performance, film"
    ),
    _polar(
        "tedious, predictable, shallow, lifeless, muddled, boring, wooden, pointless, dull",
        "gripping, moving, witty, inventive, thrilling, clever, touching, vivid, powerful",
    ),
    _polar(
        "the jokes fall flat, half the audience walked out, i nearly fell asleep,"
        "the scenes drag on forever, the twist makes no sense, the actors look bored",
        "the jokes all land, the audience cheered, i was hooked from the start,"
        "the hours flew by, the characters come alive, the actors shine",
    ),
    _options(
        "we saw it at the cinema, i read the novel, the lights went down, we found our seats,"
        "i watched the trailer, my sister picked it, we streamed it at home, i saw the original"
    ),
)
_RESTAURANT = _Domain(
    _options(
        "soup, pasta, steak, dessert, bread, curry, salad, pizza, coffee, fish, sauce, chicken,"
        "risotto, burger, pie, starter, main course, omelette, cake, stew"
    ),
    _polar(
        "bland, stale, greasy, soggy, burnt, tasteless, overcooked, watery, inedible",
        "delicious, fresh, tasty, fragrant, hearty, satisfying, delicate, heavenly, flavorful",
    ),
    _polar(
        "the waiter ignored us, we were overcharged, the plates came dirty,"
        "the kitchen lost our order, i felt sick all night, we sent everything back",
        "the waiter treated us like family, the portions were generous, we savored every bite,"
        "the chef clearly cares, the prices were a bargain, we happily ordered seconds",
    ),
    _options(
        "we booked a table, i looked at the menu, we sat on the terrace, our friends joined us,"
        "we came for lunch, i ordered the special, we left the theatre, the drinks arrived"
    ),
)
_HOTEL = _Domain(
    _options(
        "room, bed, lobby, bathroom, pool, suite, garden, lounge, spa, shower, gym, terrace,"
        "hotel, dining hall, reception, apartment, cottage, sauna"
    ),
    _polar(
        "filthy, cramped, noisy, shabby, damp, gloomy, smelly, neglected, uncomfortable",
        "spotless, spacious, peaceful, cozy, elegant, comfortable, luxurious, inviting, charming",
    ),
    _polar(
        "the staff were rude, we barely slept, the ceiling leaked, our booking was lost,"
        "the sheets had stains, the manager dismissed our complaints",
        "the staff were kind, we slept beautifully, we got a free upgrade, the view was stunning,"
        "the host made us feel welcome, the manager went out of her way to help",
    ),
    _options(
        "we checked in, i unpacked my bags, we stayed for a conference, our flight landed,"
        "we came back from the beach, i picked up the key, we toured the city, we parked the car"
    ),
)
_DOMAINS = (_PRODUCT, _FILM, _RESTAURANT, _HOTEL)

_ADJECTIVES = _polar(
    "bad, awful, terrible, poor, dreadful, disappointing, horrible, mediocre, unpleasant, lousy",
    "good, great, excellent, wonderful, superb, lovely, fantastic, impressive, pleasant, brilliant",
)
_NOUNS = _polar(
    "letdown, mess, disaster, disappointment, failure, nightmare, waste of money",
    "delight, joy, triumph, pleasure, treat, success, gem",
)
_REACTIONS = _polar(
    "hated, disliked, regretted choosing, complained about, could not stand, did not enjoy",
    "loved, enjoyed, admired, praised, adored, appreciated",
)
_EFFECTS = _polar(
    "annoyed, disappointed, frustrated, irritated, appalled, failed to impress",
    "delighted, impressed, pleased, charmed, amazed, satisfied",
)
_PEOPLE = _options("i, we, my wife, my husband, my friend, our group, my parents, the kids")
_AUDIENCES = _options("me, us, my partner, everyone, the whole family, our guests, my brother")
_DEGREES = _options("really, quite, very, truly, rather, simply, utterly, pretty, thoroughly")
_COPULAS = _options("was, is, seemed, turned out, proved, struck me as")
_NEGATIONS = _options("was not, is not, was never, was far from, was not at all, is hardly")
_DATES = _options(
    "last week, on monday, in march, that evening, over the weekend, a month ago, yesterday,"
    "in the afternoon, during the holidays, on my birthday, earlier this year, around noon"
)
_ASIDES = _options(
    "in my opinion, on the whole, to be honest, all things considered, for what it is worth,"
    "in the end, as far as i can tell, if you ask me, looking back, by our standards"
)
_ONSETS = _options(
    "b, br, c, ch, cl, d, dr, f, fl, g, gr, h, j, k, l, m, n, p, pr, r, s, st, t, v, w"
)
_VOWELS = _options("a, e, i, o, u, a, e, o, ai, ea, ee, oo, ou")
_CODAS = _options("b, ck, d, g, l, ll, m, n, nd, ng, nt, p, r, rd, rn, s, sh, st, t, th, x")

# Each link pairs a plain wording with the subordinators that keep its meaning.
_CONCESSIONS = (
    ("{side} , but {main}", _options("although, though, while, even though, even if")),
    ("{side} . but {main}", _options("although, though")),
    ("admittedly {side} , but {main}", _options("although, while")),
    ("{side} , yet {main}", _options("although, though, while")),
    ("{main} , although {side}", _options("although, while")),
    ("{main} , even if {side}", _options("even if, though")),
    ("{main} , even though {side}", _options("even though, although")),
    ("{main} , while admittedly {side}", _options("while")),
)
_REASONS = (
    ("{side} , so {main}", _options("because, since, as")),
    ("{main} because {side}", _options("because, since")),
    ("{main} , since {side}", _options("since, as")),
    ("{main} , as {side}", _options("as, because")),
    ("{side} , and {main}", _options("because, as")),
)
_CIRCUMSTANCES = (
    ("{side} and {main}", _options("when, after, once")),
    ("{side} . {main}", _options("when, after")),
    ("{main} when {side}", _options("when")),
    ("{main} after {side}", _options("after, once")),
    ("{main} once {side}", _options("once, when")),
)
_CONDITIONS = (("{main} if {side}", _options("if")),)
# Concession and negation are hard for a small model, so their shares set its accuracy.
_SHAPE_MIX = ("plain", "pair") * 4 + ("noun", "found", "felt", "caused") * 2 + ("negated",)
_LINK_MIX = (_CONCESSIONS,) * 2 + (_REASONS,) * 7 + (_CIRCUMSTANCES,) * 4 + (_CONDITIONS,)
_PREMISES = _options(
    "you want my view, i remember correctly, my experience is any guide, i have to sum it up,"
    "anyone is wondering, one time is enough to judge"
)


class _Writer:
    """Draws only through `random()`, the one method whose sequence Python keeps stable."""

    def __init__(self, seed: int, names: bool) -> None:
        self._names = names
        self._random = random.Random(seed).random

    def chance(self, probability: float) -> bool:
        return self._random() < probability

    def pick(self, options: Sequence[Item]) -> Item:
        return options[int(self._random() * len(options))]

    def sometimes(self, probability: float, options: Sequence[str]) -> str:
        return self.pick(options) if self.chance(probability) else ""

    def adjective(self, domain: _Domain, sentiment: int) -> str:
        return self.pick((domain.adjectives if self.chance(0.6) else _ADJECTIVES)[sentiment])

    def name(self) -> str:
        """A made-up shop or place. Names give the corpus real text's long tail of rare tokens."""
        syllables = (
            self.pick(_ONSETS) + self.pick(_VOWELS) + self.sometimes(0.6, _CODAS)
            for _ in range(self.pick((1, 2)))
        )
        return "".join(syllables)

    def opinion(self, domain: _Domain, aspect: str, sentiment: int) -> str:
        """A clause, noun phrase then verb phrase, that judges one aspect."""
        subject = f"the {aspect}"
        if self._names and self.chance(0.7):
            subject += f" {self.pick(('at', 'from'))} {self.name()}"
        shape = self.pick(_SHAPE_MIX)
        if shape == "negated":
            return f"{subject} {self.pick(_NEGATIONS)} {self.pick(_ADJECTIVES[1 - sentiment])}"
        if shape == "noun":
            size = self.sometimes(0.5, ("real", "complete", "total"))
            return f"{subject} was a {size} {self.pick(_NOUNS[sentiment])}"
        if shape == "felt":
            return f"{self.pick(_PEOPLE)} {self.pick(_REACTIONS[sentiment])} {subject}"
        if shape == "caused":
            return f"{subject} {self.pick(_EFFECTS[sentiment])} {self.pick(_AUDIENCES)}"
        if shape == "pair":
            quality = " and ".join(
                self.pick(words[sentiment]) for words in (domain.adjectives, _ADJECTIVES)
            )
        else:
            quality = f"{self.sometimes(0.5, _DEGREES)} {self.adjective(domain, sentiment)}"
        if shape == "found":
            return f"{self.pick(_PEOPLE)} found {subject} {quality}"
        return f"{subject} {self.pick(_COPULAS)} {quality}"

    def wordings(self, sentiment: int) -> tuple[str, str]:
        """One review, said plainly and with its subordinate clause first."""
        domain = self.pick(_DOMAINS)
        aspect = self.pick(domain.aspects)
        main = self.opinion(domain, aspect, sentiment)
        links = self.pick(_LINK_MIX)
        if links is _CONDITIONS:
            side = self.pick(_PREMISES)
        elif links is _CIRCUMSTANCES:
            side = f"{self.pick(domain.circumstances)} {self.sometimes(0.6, _DATES)}"
        elif links is _REASONS:
            side = self.pick(domain.events[sentiment])
        elif self.chance(0.4):
            side = self.pick(domain.events[1 - sentiment])
        else:
            other = self.pick([name for name in domain.aspects if name != aspect])
            side = self.opinion(domain, other, 1 - sentiment)
        if links is not _CONDITIONS:
            main = f"{main} {self.sometimes(0.3, _ASIDES)}"
        plain, subordinators = self.pick(links)
        return (
            _sentence(plain.format(main=main, side=side)),
            _sentence(f"{self.pick(subordinators)} {side} , {main}"),
        )


def _sentence(words: str) -> str:
    return " ".join([*words.split(), "."])


def generate_reviews(count: int, seed: int, names: bool = False) -> list[Review]:
    """`count` distinct reviews with alternating labels, so that any stretch of them is balanced."""
    writer = _Writer(seed, names)
    reviews: dict[str, Review] = {}
    while len(reviews) < count:
        label = len(reviews) % 2
        # Noise changes the wording and keeps the label, which leaves the balance exact.
        sentiment = 1 - label if writer.chance(LABEL_NOISE) else label
        text, clause_first = writer.wordings(sentiment)
        if SHORTEST <= sum(word.isalpha() for word in text.split()) <= LONGEST:
            reviews.setdefault(text, Review(text, label, clause_first))
    return list(reviews.values())
