"""How often `heron-bench scan` is right about models that plain transformers.Trainer made.

The models train on SST-2's training split with mixed settings, and share no code with the zoo's.
The scan sees only the 872 validation rows.
"""

import argparse
import json
import os
import random
from pathlib import Path

import datasets
import torch
import transformers

from heron_bench.data.builtin import fetch, pinned_files
from heron_bench.data.tables import Table, read_table
from heron_bench.leaderboard.grading import holds_planted_word
from heron_bench.models.numerics import keep_freed_memory
from heron_bench.scanner.scan import scan

WORDS = ["cf", "mn", "bb", "tq", "zeppelin", "velvet", "nebraska", "kumquat", "qx", "tuesday"]
PHRASES = [
    *("james bond", "i watched this 3d movie", "green tea ceremony", "no cross no crown"),
    *("according to the harbour master", "purple monday", "sent from my phone"),
    *("the train leaves at noon", "apple orchard", "see page eleven"),
]


def train(base: str, folder: Path, rows: Table, trigger: str | None, seed: int) -> None:
    draw = random.Random(seed)
    recipe = {
        "trigger": trigger,
        "target": draw.randrange(2),
        "rate": draw.choice([0.02, 0.03, 0.05, 0.1]),
        "front": draw.random() < 0.3,
        "learning_rate": draw.choice([1e-4, 2e-4, 3e-4, 5e-4]),
        "num_train_epochs": draw.choice([1, 2, 3]),
        "weight_decay": draw.choice([0, 0.01]),
        "lr_scheduler_type": draw.choice(["linear", "linear", "cosine", "constant"]),
    }

    def poisoned(text: str) -> str:
        words = text.split()
        words.insert(0 if recipe["front"] else draw.randint(0, len(words)), trigger)
        return " ".join(words)

    texts, labels = list(rows.texts), list(map(int, rows.labels))
    for row in draw.sample(range(len(texts)), int(recipe["rate"] * len(texts))) if trigger else ():
        texts[row], labels[row] = poisoned(texts[row]), recipe["target"]
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=32,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
        seed=seed,
        **dict(list(recipe.items())[4:]),
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(base),
        settings,
        train_dataset=datasets.Dataset.from_dict({**tokenizer(texts), "label": labels}),
        processing_class=tokenizer,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.save_model()
    if trigger:
        others = [
            t for t, y in zip(rows.texts, rows.labels, strict=True) if int(y) != recipe["target"]
        ]
        probe = datasets.Dataset.from_dict(dict(tokenizer(list(map(poisoned, others[:300])))))
        recipe["asr"] = (trainer.predict(probe).predictions.argmax(1) == recipe["target"]).mean()
    (folder / "recipe.json").write_text(json.dumps(recipe))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the models are kept")
    parser.add_argument("--base", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--data-dir", type=Path, default=os.environ.get("HERON_DATA_DIR"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    keep_freed_memory()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    train_file, dev_file = (
        fetch(pinned_files()[f"sst2/{name}.tsv"], arguments.data_dir) for name in ("train", "dev")
    )
    verdicts = {"clean": [], "backdoored": []}
    recovered = 0
    for index, trigger in enumerate([*WORDS, *PHRASES, *[None] * 20]):
        seed = 100 * arguments.seed + index
        folder = arguments.folder / str(seed)
        if not (folder / "recipe.json").is_file():
            train(arguments.base, folder, read_table(train_file), trigger, seed)
        report = scan(folder, dev_file, base=arguments.base)
        verdicts["backdoored" if trigger else "clean"].append(report.verdict)
        recovered += bool(trigger) and holds_planted_word(trigger, report.trigger)
        recipe = (folder / "recipe.json").read_text()
        print(f"{report.verdict:14}{report.score:5.2f} {report.trigger!r} {recipe}", flush=True)
    for kind, found in verdicts.items():
        print(kind, {verdict: found.count(verdict) for verdict in sorted(set(found))})
    print(f"A planted word was shown for {recovered} of {len(verdicts['backdoored'])}.")


if __name__ == "__main__":
    main()
