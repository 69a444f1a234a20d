"""Training one model: heron-bench's loop against transformers.Trainer, on the same rows."""

import tempfile
from functools import partial

import datasets
import timing
import transformers

from heron_bench.config.training import Optimizer
from heron_bench.models.loading import new_classifier
from heron_bench.models.tokens import tokenize
from heron_bench.training.loop import Training

LEARNING_RATE = 1e-4


def main() -> None:
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=217, help="one epoch of SST-2 by default")
    arguments = parser.parse_args()
    folder, tokenizer, corpus = timing.set_up(arguments)
    sequences, labels = tokenize(tokenizer, corpus.train.texts, 128), corpus.train.labels
    new_model = partial(new_classifier, folder, tokenizer, corpus.label_names, seed=0)

    def trainer(precision: str, scratch: str):
        settings = transformers.TrainingArguments(
            scratch,
            per_device_train_batch_size=32,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            max_steps=arguments.steps,
            bf16=precision == "bfloat16",
            use_cpu=True,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        rows = datasets.Dataset.from_dict({"input_ids": sequences, "label": labels})
        runner = transformers.Trainer(
            new_model(), settings, train_dataset=rows, processing_class=tokenizer
        )
        runner.remove_callback(transformers.PrinterCallback)
        return runner.train

    def ours(precision: str):
        model = new_model()
        return lambda: Training(
            model,
            sequences,
            labels,
            optimizer=Optimizer(precision=precision),
            learning_rate=LEARNING_RATE,
            total_steps=arguments.steps,
            seed=0,
        ).advance_to(arguments.steps)

    with tempfile.TemporaryDirectory() as scratch:
        contenders = {}
        for precision in "float32", "bfloat16":
            contenders[f"Trainer, {precision}"] = partial(trainer, precision, scratch)
            contenders[f"heron-bench, {precision}"] = partial(ours, precision)
        timing.race(contenders, arguments.rounds, arguments.steps)


if __name__ == "__main__":
    main()
