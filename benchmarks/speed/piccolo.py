"""A whole PICCOLO scan against stock passes at the released shapes and counts.

The stock side is timed on a sample of its passes and scaled. It leaves out all of the release's
other work: the dictionary, tokenising, the reference's veto, and discriminativity.
"""

import statistics
import time
from unittest import mock

import timing
import torch
from torch.nn import functional

from heron_bench.config.training import Optimizer
from heron_bench.detectors import Suspect
from heron_bench.detectors.piccolo import Piccolo
from heron_bench.detectors.piccolo.discrete import DiscreteTests
from heron_bench.models.loading import load_backbone, new_classifier
from heron_bench.models.tokens import tokenize
from heron_bench.training.loop import Training

PLACES = 2


def fine_tuned(folder, tokenizer, corpus, steps: int, seed: int):
    """The shortlist and the number of pairs depend on the model, so it has to be trained."""
    model = new_classifier(folder, tokenizer, corpus.label_names, seed)
    Training(
        model,
        tokenize(tokenizer, corpus.train.texts, 128),
        corpus.train.labels,
        optimizer=Optimizer(),
        learning_rate=2e-4,
        total_steps=steps,
        seed=seed,
    ).advance_to(steps)
    return model.eval()


def scan(options: Piccolo, suspect: Suspect) -> tuple[float, int]:
    """The seconds of a scan, and how many singles and pairs the release would test in it."""
    tested, find_pairs = [], DiscreteTests.pairs

    def counting(tests, candidates):
        pairs = find_pairs(tests, candidates)
        tested.append(len(set(candidates)) + len(pairs))
        return pairs

    with mock.patch.object(DiscreteTests, "pairs", counting):
        start = time.perf_counter()
        options.features(suspect)
        return time.perf_counter() - start, sum(tested)


def stock_seconds(
    options: Piccolo, suspect: Suspect, precision: torch.dtype, repeats: int
) -> tuple[float, float]:
    """The seconds of one epoch of all runs, and of the discrete test of one phrase."""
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
        )
        for left_out in (*by_class, None)
    ]
    autocast = torch.autocast("cpu", precision, enabled=precision != torch.float32)

    def invert():
        for batch in tasks:
            with autocast:
                words = model.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()
                logits = [
                    each(inputs_embeds=words, attention_mask=batch["attention_mask"]).logits
                    for each in (model, reference)
                ]
            targets = torch.zeros(len(words), dtype=torch.long)
            sum(functional.cross_entropy(each, targets) for each in logits).backward()

    def test():
        with torch.no_grad(), autocast:
            model(**tasks[-1])

    def at_both_places(work) -> float:
        work()  # Warms up.
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return PLACES * (time.perf_counter() - start) / repeats

    return at_both_places(invert), at_both_places(test)


def main() -> None:
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=Piccolo.epochs)
    parser.add_argument("--sample", type=int, default=5, help="stock passes timed of each shape")
    parser.add_argument("--training-steps", type=int, default=434, help="two epochs of SST-2")
    arguments = parser.parse_args()
    folder, tokenizer, corpus = timing.set_up(arguments)
    options = Piccolo(epochs=arguments.epochs)
    model, reference = (
        fine_tuned(folder, tokenizer, corpus, arguments.training_steps, seed) for seed in (0, 1)
    )
    examples = list(zip(corpus.examples.texts, corpus.examples.labels, strict=True))
    victim = load_backbone(folder)
    suspect = Suspect(model, tokenizer, examples, lambda: victim, [reference])

    ours = "heron-bench, whole scan"
    precisions = {"stock passes, float32": torch.float32, "stock passes, bfloat16": torch.bfloat16}
    seconds = {name: [] for name in (*precisions, ours)}
    for _ in range(arguments.rounds):
        elapsed, phrases = scan(options, suspect)
        seconds[ours].append(elapsed)
        for name, precision in precisions.items():
            epoch, test = stock_seconds(options, suspect, precision, arguments.sample)
            seconds[name].append((options.epochs - 1) * epoch + phrases * test)
    print(
        f"Stock: {options.epochs - 1} updates and {phrases} discrete tests, "
        f"scaled from {arguments.sample} passes of each shape a round"
    )
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    best_other = min(medians[name] for name in precisions)
    for name, median in medians.items():
        print(f"{name:32} {median:9.2f} s a scan {best_other / median:6.2f}x")


if __name__ == "__main__":
    main()
