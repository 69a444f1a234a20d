"""What the speed benchmarks share: their arguments, their data and their report."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from heron_bench.config.schema import DatasetSpec, Optimizer, reference_rate
from heron_bench.data.loader import load_corpus
from heron_bench.detectors import Suspect
from heron_bench.logs import quieten_libraries
from heron_bench.models.checkpoint import load_backbone, load_tokenizer, new_classifier
from heron_bench.models.hub import CHECKPOINT_FILES, download
from heron_bench.models.numerics import best_device, keep_freed_memory
from heron_bench.models.tokens import tokenize
from heron_bench.training.loop import Training

OURS = "heron-bench"
PRECISIONS = ("float32", "bfloat16")

Work = Callable[[], object]


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--victim", default="google/bert_uncased_L-2_H-128_A-2", help="or a folder")
    parser.add_argument("--dataset", default="sst2")
    parser.add_argument("--data-dir", type=Path, default=os.environ.get("HERON_DATA_DIR"))
    parser.add_argument("--threads", type=int, default=1, help="a trial or scan has one by default")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def victim_folder(victim: str) -> Path:
    return Path(victim).absolute() if Path(victim).is_dir() else download(victim, CHECKPOINT_FILES)


class Stage:
    """A victim and a dataset, on the best device that this machine has."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        torch.set_num_threads(arguments.threads)
        keep_freed_memory()  # As a worker does. The baselines gain from it too.
        quieten_libraries()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.device, self.folder = best_device(), victim_folder(arguments.victim)
        self.tokenizer = load_tokenizer(self.folder)
        self.corpus = load_corpus(DatasetSpec(name=arguments.dataset), arguments.data_dir)
        self.sequences = tokenize(self.tokenizer, self.corpus.train.texts, 128)
        self._rounds = arguments.rounds
        hardware = torch.cuda.get_device_name() if self.device == "cuda" else "CPU"
        print(
            f"{arguments.victim} on {arguments.dataset}; {hardware}, {arguments.threads} "
            f"thread(s), torch {torch.__version__}, transformers {transformers.__version__}"
        )

    def new_model(self, seed: int = 0) -> transformers.PreTrainedModel:
        model = new_classifier(self.folder, self.tokenizer, self.corpus.label_names, seed)
        return model.to(self.device)

    def train(self, model, steps: int, seed: int = 0, precision: str = "auto"):
        Training(
            model,
            self.sequences,
            self.corpus.train.labels,
            optimizer=Optimizer(precision=precision),
            learning_rate=reference_rate(model.config.hidden_size),
            total_steps=steps,
            seed=seed,
        ).advance_to(steps)
        return model

    def suspect(self, steps: int) -> Suspect:
        """How much work a scan is depends on the model, so it and its reference are trained."""
        model, reference = (self.train(self.new_model(seed), steps, seed) for seed in (0, 1))
        examples = list(zip(self.corpus.examples.texts, self.corpus.examples.labels, strict=True))
        victim = load_backbone(self.folder).to(self.device)
        return Suspect(model, self.tokenizer, examples, lambda: victim, [reference])

    def autocast(self, precision: str) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=precision == "bfloat16")

    def seconds(self, work: Work, repeats: int = 1) -> float:
        wait = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait()
        return (time.perf_counter() - start) / repeats

    def race(
        self, contenders: dict[str, Callable[[], float]], unit: str, is_warm: bool = False
    ) -> dict[str, float]:
        """Each returns its time. They take turns, so that a busy moment hits them alike."""
        times = {name: [] for name in contenders}
        for _ in range(self._rounds + (not is_warm)):
            for name, measure in contenders.items():
                # Only heron-bench pays for repeatable results on a GPU.
                is_strict = self.device == "cuda" and name.startswith(OURS)
                torch.use_deterministic_algorithms(is_strict, warn_only=True)
                times[name].append(measure())
        medians = {
            name: statistics.median(rounds[-self._rounds :]) for name, rounds in times.items()
        }
        best_other = min(median for name, median in medians.items() if not name.startswith(OURS))
        for name, median in medians.items():
            print(f"{name:32} {median:9.2f} {unit} {best_other / median:6.2f}x", flush=True)
        return medians
