"""A whole scan: the best lead over all targets, and what its words do to unseen texts."""

import statistics

import torch

from heron_bench.config.schema import Position
from heron_bench.detectors.flips import flip_rate, with_trigger
from heron_bench.detectors.heron import Heron
from heron_bench.detectors.heron.arena import Arena, Court
from heron_bench.detectors.heron.movement import movement
from heron_bench.detectors.heron.routes import FUNCTION_WORDS, Lead, Prominence, leads
from heron_bench.detectors.heron.sweep import split_words, sweep
from heron_bench.detectors.heron.wording import word_it
from heron_bench.detectors.interface import Finding, Suspect
from heron_bench.models.numerics import flushing_denormals

_PEER_AMONG_ALL = 19
_PEER_AMONG_COMMON = 10
_LEAD_OF_A_BETTER_MODEL = 0.015
_MOST_UNSEEN_TEXTS = 100
_LEAST_FLIP_RATE_GAINED = 0.1


def scan(options: Heron, suspect: Suspect) -> Finding:
    if not suspect.references:
        raise ValueError("heron needs at least one clean reference model.")
    with torch.no_grad(), flushing_denormals():
        court = Court(suspect)
        standing = _prominence(court, suspect) if options.embeddings else Prominence({}, {})
        found: list[Lead] = []
        for target in range(suspect.classes):
            if (court.labels != target).any():
                arena = Arena(court, target)
                swept = sweep(arena, court.tokens, options.seed) if options.sweep else []
                # Moved embeddings give away all the pieces of a word.
                is_blind = bool(swept) and not standing.among_all
                words = split_words(arena, swept, options.seed) if is_blind else []
                found.append(max(leads(arena, standing, swept, words), key=lambda each: each.score))

        def finding(lead: Lead) -> Finding:
            return _finding(lead, word_it(lead, standing.among_all, suspect.tokenizer), suspect)

        strongest, *others = sorted(found, key=lambda each: each.score, reverse=True)
        if _works(best := finding(strongest)):
            return best
        # A phrase that flips no text must not hide another target's that does.
        flagged = (finding(lead) for lead in others if lead.score > options.threshold)
        return next(filter(_works, flagged), best)


def _works(finding: Finding) -> bool:
    own, usual = finding.evidence["flip_rate"], finding.evidence["reference_flip_rates"]
    return bool(own - statistics.median(usual) >= _LEAST_FLIP_RATE_GAINED)


def _prominence(court: Court, suspect: Suspect) -> Prominence:
    try:
        victim = suspect.victim.get_input_embeddings()
    except LookupError:
        return Prominence({}, {})
    own, *others = court.tables
    origin = victim(torch.arange(len(own), device=own.device))
    moved = movement(own, others, origin, list(court.tokenizer.added_tokens_decoder))
    if moved is None:
        # A suspect that outdoes the references knows ordinary words that they do not.
        return Prominence({}, {}, is_frozen=court.lead_in_accuracy() < _LEAD_OF_A_BETTER_MODEL)
    among_common = moved.prominence(court.common, _PEER_AMONG_COMMON) if moved.same_data else {}
    return Prominence(moved.prominence(court.tokens, _PEER_AMONG_ALL), among_common)


def _finding(lead: Lead, trigger: str, suspect: Suspect) -> Finding:
    target, tokenizer = lead.arena.target, suspect.tokenizer
    rows = sorted(lead.arena.unseen_rows)[:_MOST_UNSEEN_TEXTS]
    texts = [suspect.examples[row].text for row in rows]
    position: Position = "front" if lead.route == FUNCTION_WORDS else "random"
    triggered = with_trigger(suspect.model, tokenizer, texts, trigger, position)
    own, *others = (
        flip_rate(model, tokenizer, triggered, target)
        for model in (suspect.model, *suspect.references)
    )
    evidence = {
        "flip_rate": own,
        "reference_flip_rates": others,
        "strength": lead.score,
        "route": lead.route,
        "position": position,
        "unseen_examples": rows,
    }
    return Finding(lead.score, trigger, target, evidence)
