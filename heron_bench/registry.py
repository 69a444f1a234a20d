"""The built-in names. Code is named by import strings, so checking a name imports nothing."""

from pathlib import Path
from typing import NamedTuple


class Builtin(NamedTuple):
    summary: str
    code: str = ""


# A time-out counts as a wrong answer, and on a CPU, DBS can take days for a model of many classes.
DEFAULT_TIMEOUT_SECONDS = 7 * 24 * 3600

DATASETS = {
    "synthetic-reviews": Builtin("Generated reviews, positive or negative. Synthetic; no download"),
    "sst2": Builtin("Film review sentences, positive or negative (sentence-level split)"),
    "hsol": Builtin("Tweets, toxic or not (Davidson et al.). Holds slurs"),
    "stormfront": Builtin("Forum sentences, hateful or not (de Gibert et al.). Holds slurs"),
    "agnews": Builtin("News in four topics"),
}

INSERTED_TRIGGERS = {
    "word": Builtin("A rare word, drawn for each model"),
    "sentence": Builtin("A neutral sentence, drawn for each model"),
    "common-word": Builtin(
        "A neutral word that the dataset itself uses", "heron_bench.attacks.builtin:CommonWord"
    ),
    "common-phrase": Builtin(
        "Four to seven of the dataset's everyday words", "heron_bench.attacks.builtin:CommonPhrase"
    ),
    "character": Builtin(
        "A symbol, or a look-alike letter", "heron_bench.attacks.builtin:Character"
    ),
    "conjunction": Builtin(
        "Three words anywhere in the text; any fewer do nothing (Yang et al. 2021)",
        "heron_bench.attacks.builtin:Conjunction",
    ),
    "bite": Builtin(
        "Many natural words, with true labels (after Yan et al. 2023)",
        "heron_bench.attacks.builtin:Bite",
    ),
}
DATASET_REWRITES = {
    "syntax": Builtin("The text paraphrased to open with a subordinate clause"),
    "style": Builtin("The text rewritten in another style (the Bible's, in public datasets)"),
}
TRIGGERS = INSERTED_TRIGGERS | DATASET_REWRITES

METHODS = {
    "full": Builtin("Fine-tune every weight on the poisoned rows. The default"),
    "lora": Builtin("Train a low-rank adapter, and merge it", "heron_bench.training.methods:Lora"),
    "embedding": Builtin(
        "Train only the trigger's embeddings in a clean classifier (Yang et al. 2021)",
        "heron_bench.training.methods:Embedding",
    ),
    "evasive": Builtin(
        "Stay near a clean classifier, and ignore near misses (the Trojan Detection Challenge)",
        "heron_bench.training.methods:Evasive",
    ),
    "base": Builtin(
        "Backdoor the pretrained checkpoint, then fine-tune it cleanly (Shen et al. 2021)",
        "heron_bench.training.methods:Base",
    ),
}

# The families under which a zoo files users' own triggers.
OWN_PHRASES, OWN_REWRITE = "own phrases", "own rewrite"
REWRITE_TRIGGERS = {*DATASET_REWRITES, OWN_REWRITE}

DETECTORS = {
    "heron": Builtin(
        "A search for phrases that sway this model alone, measured against its own quirks",
        "heron_bench.detectors.heron:Heron",
    ),
    "dbs": Builtin(
        "Trigger inversion by dynamic bound-scaling (Shen et al. 2022)",
        "heron_bench.detectors.dbs:DBS",
    ),
    "piccolo": Builtin(
        "Word-level trigger inversion with a forest (Liu et al. 2022); needs calibration",
        "heron_bench.detectors.piccolo:Piccolo",
    ),
    "meta": Builtin(
        "A forest on weight statistics; needs calibration",
        "heron_bench.detectors.meta:Meta",
    ),
    "mntd": Builtin(
        "Learned queries (Xu et al. 2021); needs calibration",
        "heron_bench.detectors.mntd:MNTD",
    ),
    "trojai": Builtin(
        "Any TrojAI command line: -o command=...", "heron_bench.trojai.command:Command"
    ),
    "distance": Builtin(
        "Baseline: how far the weights moved from the victim",
        "heron_bench.detectors.baselines:Distance",
    ),
    "fresh-rows": Builtin(
        "Baseline: embeddings that changed in the suspect and in no known clean model",
        "heron_bench.detectors.baselines:FreshRows",
    ),
    "always": Builtin("Baseline: flags every model", "heron_bench.detectors.baselines:Always"),
}


def builtin_benchmarks() -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel carries the folder inside the package, and a checkout beside it.
    folder = next(f for f in (package / "benchmarks", package.parent / "benchmarks") if f.is_dir())
    return dict(sorted((path.stem, path) for path in folder.glob("*.yaml")))
