"""A whole PICCOLO scan against stock passes at the released shapes and counts.

The stock side is timed on a sample of its passes and scaled. It leaves out all of the release's
other work: the dictionary, tokenising, the reference's check, and discriminativity.
"""

from functools import partial
from unittest import mock

import timing
import torch
from torch.nn import functional

from heron_bench.detectors import Suspect
from heron_bench.detectors.piccolo import Piccolo
from heron_bench.detectors.piccolo.words import DiscreteTests

PLACES = 2


def scan(stage: timing.Stage, options: Piccolo, suspect: Suspect, tested: list[int]) -> float:
    """Its seconds. `tested` gets the numbers of singles and pairs that the release would test."""
    find_pairs = DiscreteTests.pairs
    tested.clear()

    def counting(tests, candidates):
        pairs = find_pairs(tests, candidates)
        tested.append(len(set(candidates)) + len(pairs))
        return pairs

    with mock.patch.object(DiscreteTests, "pairs", counting):
        return stage.seconds(partial(options.features, suspect))


def stock_work(
    stage: timing.Stage, options: Piccolo, suspect: Suspect, precision: str
) -> tuple[timing.Work, timing.Work]:
    """At one place: an epoch of all runs, and the discrete test of one phrase."""
    model, reference = suspect.model, suspect.references[0]
    by_class = [suspect.texts(label, options.examples) for label in range(model.config.num_labels)]
    # One task for each target, on the other classes' texts, and the joint task on all.
    tasks = [
        suspect.tokenizer(
            [text for texts in by_class if texts is not left_out for text in texts],
            padding="max_length",
            truncation=True,
            max_length=options.length,
            return_tensors="pt",
        ).to(stage.device)
        for left_out in (*by_class, None)
    ]

    def invert():
        for batch in tasks:
            with stage.autocast(precision):
                words = model.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()
                logits = [
                    each(inputs_embeds=words, attention_mask=batch["attention_mask"]).logits
                    for each in (model, reference)
                ]
            targets = torch.zeros(len(words), dtype=torch.long, device=stage.device)
            sum(functional.cross_entropy(each, targets) for each in logits).backward()

    def test():
        with torch.no_grad(), stage.autocast(precision):
            model(**tasks[-1])

    return invert, test


def main() -> None:
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=Piccolo.epochs)
    parser.add_argument("--sample", type=int, default=5, help="stock passes timed of each shape")
    parser.add_argument("--training-steps", type=int, default=434, help="two epochs of SST-2")
    arguments = parser.parse_args()
    stage, options = timing.Stage(arguments), Piccolo(epochs=arguments.epochs)
    suspect, tested = stage.suspect(arguments.training_steps), []

    def stock(precision: str) -> float:
        works = stock_work(stage, options, suspect, precision)
        epoch, test = (stage.seconds(work, arguments.sample) for work in works)
        return PLACES * ((options.epochs - 1) * epoch + sum(tested) * test)

    contenders = {timing.OURS: partial(scan, stage, options, suspect, tested)}
    contenders |= {f"stock passes, {each}": partial(stock, each) for each in timing.PRECISIONS}
    stage.race(contenders, "s a scan")
    print(f"Stock makes {options.epochs - 1} updates and {sum(tested)} discrete tests.")


if __name__ == "__main__":
    main()
