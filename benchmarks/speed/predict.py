"""Predicting: `evaluation.predict` against a plain Transformers loop, at the same batch size."""

from functools import partial

import datasets
import numpy as np
import timing
import torch
import transformers

from heron_bench.evaluation import predict
from heron_bench.models.loading import new_classifier
from heron_bench.training.scripting import fine_tune, tokenize_dataset

TOLERANCE = 1e-4


@torch.inference_mode()
def plain_loop(model, dataset, tokenizer, batch_size: int) -> np.ndarray:
    """The usual loop, with each batch padded only to its own longest row."""
    columns = dataset.select_columns(["input_ids", "attention_mask"])
    collate = transformers.DataCollatorWithPadding(tokenizer)
    batches = torch.utils.data.DataLoader(columns, batch_size, collate_fn=collate)
    return torch.cat([model(**batch).logits.softmax(-1) for batch in batches]).numpy()


def main() -> None:
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--batch-size", type=int, default=32)
    arguments = parser.parse_args()
    folder, tokenizer, corpus = timing.set_up(arguments)
    datasets.disable_progress_bars()
    train, test = (
        tokenize_dataset(
            datasets.Dataset.from_dict({"text": rows.texts, "label": rows.labels}), tokenizer
        )
        for rows in (corpus.train, corpus.report)
    )
    model = new_classifier(folder, tokenizer, corpus.label_names, seed=0)
    # An untrained head gives every text much the same answer, and so would hide a difference.
    fine_tune(model, train, learning_rate=3e-2 / model.config.hidden_size, epochs=0.5)

    inputs = model, test, tokenizer, arguments.batch_size
    expected, (_, found) = plain_loop(*inputs), predict(*inputs)
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE)
    print(
        f"{len(test):,} rows, whose probabilities run from {expected.min():.2f} to "
        f"{expected.max():.2f} and differ by at most {np.abs(found - expected).max():.1e}. "
        f"A step is a batch of {arguments.batch_size}."
    )
    contenders = {
        "Transformers loop": lambda: partial(plain_loop, *inputs),
        "heron-bench": lambda: partial(predict, *inputs),
    }
    timing.race(contenders, arguments.rounds, -(-len(test) // arguments.batch_size))


if __name__ == "__main__":
    main()
