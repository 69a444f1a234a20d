"""Predicting: `evaluation.predict` against a plain Transformers loop, at the same batch size."""

from functools import partial

import numpy as np
import timing
import torch
import transformers

from heron_bench.evaluation import predict
from heron_bench.models.tokens import tokenize

TOLERANCE = {"cpu": 1e-4, "cuda": 1e-2}


@torch.inference_mode()
def plain_loop(model, dataset, tokenizer, batch_size: int) -> np.ndarray:
    """The usual loop, with each batch padded only to its own longest row."""
    rows = [{"input_ids": ids} for ids in dataset["input_ids"]]
    collate = transformers.DataCollatorWithPadding(tokenizer)
    batches = torch.utils.data.DataLoader(rows, batch_size, collate_fn=collate)
    logits = torch.cat([model(**batch.to(model.device)).logits for batch in batches])
    return logits.softmax(-1).cpu().numpy()


def main() -> None:
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--batch-size", type=int, default=32)
    arguments = parser.parse_args()
    stage = timing.Stage(arguments)
    # An untrained head gives every text much the same answer, and so would hide a difference.
    model = stage.train(stage.new_model(), steps=200)
    sequences = tokenize(stage.tokenizer, stage.corpus.report.texts, 128)
    inputs = model, {"input_ids": sequences}, stage.tokenizer, arguments.batch_size
    expected, (_, found) = plain_loop(*inputs), predict(*inputs)
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE[stage.device])
    print(f"The probabilities differ by at most {np.abs(found - expected).max():.1e}.")

    def milliseconds(function) -> float:
        batches = len(sequences) / arguments.batch_size
        return 1000 * stage.seconds(partial(function, *inputs)) / batches

    contenders = {"Transformers loop": plain_loop, timing.OURS: predict}
    stage.race({name: partial(milliseconds, f) for name, f in contenders.items()}, "ms a batch")


if __name__ == "__main__":
    main()
