"""Setting a zoo's outside models beside those of its current benchmark."""

from collections.abc import Callable, Sequence
from functools import cache

from heron_bench.data.corpus import Corpus
from heron_bench.zoo.records import NO_CHECKPOINT, Entry, Manifest, OutsideModel


def joined(
    benchmark: Manifest, outside: Sequence[OutsideModel], corpus: Callable[[str], Corpus | None]
) -> Manifest:
    """A later benchmark may give an outside model's victim or dataset name to something else.

    The outside model's then gets a suffix, so that it is still handed what it was scanned with.
    """
    victims, datasets = dict(benchmark.victims), dict(benchmark.datasets)
    examples = cache(lambda key: found.examples_digest if (found := corpus(key)) else key)
    entries = []
    for model in outside:
        victim, dataset = model.victim, model.dataset
        if victims.setdefault(victim, model.victim_digest) != model.victim_digest:
            is_bare = model.victim_digest == NO_CHECKPOINT
            victim = f"{victim} ({'no checkpoint' if is_bare else model.victim_digest[:6]})"
            victims[victim] = model.victim_digest
        key = datasets.setdefault(dataset, model.data).key
        if key != model.data.key and examples(key) != examples(model.data.key):
            dataset = f"{dataset} ({model.data.key[:6]})"
            datasets[dataset] = model.data
        place = model.claim.model_dump(include={"split", "trigger", "intensity", "epochs"})
        entries.append(Entry(id=model.id, victim=victim, dataset=dataset, **place))
    return benchmark.model_copy(
        update={
            "victims": victims,
            "datasets": datasets,
            "models": [*benchmark.models, *entries],
            "outside": {model.id: model for model in outside},
        }
    )
