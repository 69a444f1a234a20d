"""A DBS step against stock forward and backward passes at the released shape, 20 x 100 tokens."""

import itertools
from functools import partial

import timing
import torch
from torch.nn import functional

from heron_bench.detectors import Suspect
from heron_bench.detectors.dbs import DBS
from heron_bench.detectors.dbs.scanning import searches
from heron_bench.detectors.dbs.search import Judge
from heron_bench.models.classifier import Classifier
from heron_bench.models.loading import new_classifier
from heron_bench.models.numerics import flushing_denormals

RUNS = 4


def main() -> None:
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=50, help="of each of four runs")
    parser.add_argument("--no-reference", action="store_true", help="time the suspect alone")
    arguments = parser.parse_args()
    folder, tokenizer, corpus = timing.set_up(arguments)
    options = DBS()
    examples = list(zip(corpus.examples.texts, corpus.examples.labels, strict=True))

    def new_models():
        seeds = range(1 if arguments.no_reference else 2)
        return [new_classifier(folder, tokenizer, corpus.label_names, seed) for seed in seeds]

    def stock(precision: torch.dtype):
        """The passes alone, with none of the search's work on the vocabulary."""
        models = new_models()
        texts = Suspect(models[0], tokenizer, examples).texts(0, options.examples)
        batch = tokenizer(
            texts, padding="max_length", truncation=True, max_length=100, return_tensors="pt"
        )
        targets = torch.ones(len(texts), dtype=torch.long)

        def work():
            for _, model in itertools.product(range(RUNS * arguments.steps), models):
                with torch.autocast("cpu", precision, enabled=precision != torch.float32):
                    words = model.get_input_embeddings()(batch["input_ids"])
                    output = model(inputs_embeds=words, attention_mask=batch["attention_mask"])
                functional.cross_entropy(output.logits, targets).backward()

        return work

    def ours():
        models = [model.requires_grad_(False) for model in new_models()]
        suspect = Suspect(models[0], tokenizer, examples)

        def work():
            judge, reference, *_ = [Judge.of(Classifier(model)) for model in models] + [None]
            with flushing_denormals():
                for search in itertools.islice(searches(options, suspect, judge, reference), RUNS):
                    for _ in range(arguments.steps):
                        search.step()

        return work

    contenders = {
        "stock passes, float32": partial(stock, torch.float32),
        "stock passes, bfloat16": partial(stock, torch.bfloat16),
        "heron-bench, whole step": ours,
    }
    timing.race(contenders, arguments.rounds, RUNS * arguments.steps)


if __name__ == "__main__":
    main()
