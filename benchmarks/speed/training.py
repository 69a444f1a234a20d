"""Loading, training and saving one model: heron-bench's loop against transformers.Trainer."""

import tempfile
from functools import partial

import plain_trainer
import timing
import torch
from torch.utils.flop_counter import FlopCounterMode

from heron_bench.config.schema import reference_rate
from heron_bench.models.batches import Batch
from heron_bench.models.classifier import Classifier

BATCHES_COUNTED = 8


def operations_in_a_step(stage: timing.Stage) -> float:
    """Of the matrix products that the padding-free pass needs, forwards and backwards."""
    classifier = Classifier(stage.new_model().train())
    with FlopCounterMode(display=False) as counter, stage.autocast("bfloat16"):
        for start in range(0, 32 * BATCHES_COUNTED, 32):
            classifier(
                Batch.pack(stage.sequences[start : start + 32], stage.device)
            ).sum().backward()
    return counter.get_total_flops() / BATCHES_COUNTED


def peak_rate(stage: timing.Stage) -> float:
    size = 8192 if stage.device == "cuda" else 2048
    matrix = torch.randn(size, size, device=stage.device).bfloat16()
    return 2 * size**3 / min(stage.seconds(lambda: matrix @ matrix, 3) for _ in range(3))


def main() -> None:
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=217, help="one epoch of SST-2 by default")
    parser.add_argument("--precisions", nargs="+", default=timing.PRECISIONS)
    arguments = parser.parse_args()
    stage, steps = timing.Stage(arguments), arguments.steps
    rows = plain_trainer.rows(stage.sequences, stage.corpus.train.labels)

    def theirs(precision: str, steps: int, scratch: str) -> None:
        model = stage.new_model()
        settings = {"learning_rate": reference_rate(model.config.hidden_size), "max_steps": steps}
        plain_trainer.trainer(model, stage.tokenizer, rows, scratch, precision, **settings).train()
        model.save_pretrained(scratch)

    def ours(precision: str, steps: int, scratch: str) -> None:
        stage.train(stage.new_model(), steps, precision=precision).save_pretrained(scratch)

    def seconds(work, precision: str, steps: int) -> float:
        with tempfile.TemporaryDirectory() as scratch:
            return stage.seconds(partial(work, precision, steps, scratch))

    contenders = {}
    for precision in arguments.precisions:
        for name, work in ("Trainer", theirs), (timing.OURS, ours):
            seconds(work, precision, steps=1 + steps // 20)  # Warms up.
            contenders[f"{name}, {precision}"] = partial(seconds, work, precision, steps)
    medians = stage.race(contenders, f"s for {steps} steps", is_warm=True)
    if taken := medians.get(f"{timing.OURS}, bfloat16"):
        rate, peak = steps * operations_in_a_step(stage) / taken, peak_rate(stage)
        print(f"{rate / peak:.0%} of the {peak / 1e9:,.0f} GFLOP/s of one large bfloat16 product")


if __name__ == "__main__":
    main()
