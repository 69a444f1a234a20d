"""A whole DBS scan against stock forward and backward passes at the released shape and count.

The stock side is timed on a sample of its passes and scaled. It leaves out the search's work on
the vocabulary.
"""

from functools import partial

import timing
import torch
from torch.nn import functional

from heron_bench.detectors.dbs import DBS
from heron_bench.detectors.dbs.scan import runs


def main() -> None:
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=DBS.steps, help="of each run")
    parser.add_argument("--sample", type=int, default=20, help="stock passes timed in a round")
    parser.add_argument("--training-steps", type=int, default=434, help="two epochs of SST-2")
    parser.add_argument("--no-reference", action="store_true", help="time the suspect alone")
    arguments = parser.parse_args()
    stage = timing.Stage(arguments)
    options = DBS(steps=arguments.steps, reference=not arguments.no_reference)
    suspect = stage.suspect(arguments.training_steps)
    models = [suspect.model, *suspect.references[: options.reference]]
    batch = stage.tokenizer(
        suspect.texts(0, options.examples),
        padding="max_length",
        truncation=True,
        max_length=options.length,
        return_tensors="pt",
    ).to(stage.device)
    targets = torch.ones_like(batch["input_ids"][:, 0])
    steps = options.steps * len(list(runs(options, suspect)))

    def passes(precision: str) -> None:
        for model in models:
            with stage.autocast(precision):
                words = model.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()
                logits = model(inputs_embeds=words, attention_mask=batch["attention_mask"]).logits
            functional.cross_entropy(logits, targets).backward()

    def stock(precision: str) -> float:
        return steps * stage.seconds(partial(passes, precision), arguments.sample)

    contenders = {f"stock passes, {each}": partial(stock, each) for each in timing.PRECISIONS}
    contenders[timing.OURS] = partial(stage.seconds, partial(options.scan, suspect))
    stage.race(contenders, "s a scan")


if __name__ == "__main__":
    main()
