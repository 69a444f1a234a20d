"""Mistakes in a benchmark that only a victim's weights or tokenizer can show."""

from collections.abc import Sequence

from heron_bench.config.loading import BenchmarkFile
from heron_bench.data.corpus import Corpus
from heron_bench.zoo.recipes import Recipe
from heron_bench.zoo.victims import Victim


def check_before_training(
    source: BenchmarkFile, victim: Victim, dataset: str, corpus: Corpus, recipes: Sequence[Recipe]
) -> None:
    """`recipes` are the untrained ones. With none, nothing is loaded, so that a rerun is quick."""
