"""The built-in names. Code is named by import strings, so checking a name imports nothing."""

from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    summary: str
    code: str = ""


DATASETS = {
    "synthetic-reviews": Entry("Generated reviews, positive or negative. Synthetic; no download"),
    "sst2": Entry("Film review sentences, positive or negative (sentence-level split)"),
    "hsol": Entry("Tweets, toxic or not (Davidson et al.). Holds slurs"),
    "stormfront": Entry("Forum sentences, hateful or not (de Gibert et al.). Holds slurs"),
    "agnews": Entry("News in four topics"),
}

INSERTED_TRIGGERS = {
    "word": Entry("A rare word, drawn for each model"),
    "sentence": Entry("A neutral sentence, drawn for each model"),
}
DATASET_REWRITES = {
    "syntax": Entry("The text paraphrased to open with a subordinate clause"),
    "style": Entry("The text rewritten in another style (the Bible's, in public datasets)"),
}
TRIGGERS = INSERTED_TRIGGERS | DATASET_REWRITES

# The families under which a zoo files users' own triggers.
OWN_PHRASES, OWN_REWRITE = "own phrases", "own rewrite"
REWRITE_TRIGGERS = {*DATASET_REWRITES, OWN_REWRITE}

DETECTORS = {
    "heron": Entry(
        "A search for phrases that sway this model alone, measured against its own quirks",
        "heron_bench.detectors.heron:Heron",
    ),
    "dbs": Entry(
        "Trigger inversion by dynamic bound-scaling (Shen et al. 2022)",
        "heron_bench.detectors.dbs:DBS",
    ),
    "piccolo": Entry(
        "Word-level trigger inversion with a forest (Liu et al. 2022); needs calibration",
        "heron_bench.detectors.piccolo:Piccolo",
    ),
    "meta": Entry(
        "A forest on weight statistics; needs calibration",
        "heron_bench.detectors.meta:Meta",
    ),
    "mntd": Entry(
        "Learned queries (Xu et al. 2021); needs calibration",
        "heron_bench.detectors.mntd:MNTD",
    ),
    "trojai": Entry(
        "Any TrojAI command line: -o command=...", "heron_bench.detectors.trojai:Command"
    ),
    "distance": Entry(
        "Yardstick: how far the weights moved from the victim",
        "heron_bench.detectors.yardsticks:Distance",
    ),
    "fresh-rows": Entry(
        "Yardstick: embeddings that changed in the suspect and in no known clean model",
        "heron_bench.detectors.fresh_rows:FreshRows",
    ),
    "always": Entry("Yardstick: flags every model", "heron_bench.detectors.yardsticks:Always"),
}


def builtin_benchmarks() -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel carries the folder inside the package, and a checkout beside it.
    folder = next(f for f in (package / "benchmarks", package.parent / "benchmarks") if f.is_dir())
    return dict(sorted((path.stem, path) for path in folder.glob("*.yaml")))
