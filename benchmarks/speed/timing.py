"""What the speed benchmarks share: their arguments, their data and their report."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from heron_bench.config.datasets import DatasetSpec
from heron_bench.data.corpus import Corpus
from heron_bench.data.loading import load_corpus
from heron_bench.models.loading import load_tokenizer
from heron_bench.models.numerics import keep_freed_memory
from heron_bench.zoo.victims import CHECKPOINT_FILES


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--victim", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--dataset", default="sst2")
    parser.add_argument("--data-dir", type=Path, default=os.environ.get("HERON_DATA_DIR"))
    parser.add_argument("--threads", type=int, default=1, help="a trial or scan has one by default")
    parser.add_argument("--rounds", type=int, default=5)
    return parser


def set_up(
    arguments: argparse.Namespace,
) -> tuple[Path, transformers.PreTrainedTokenizerBase, Corpus]:
    torch.set_num_threads(arguments.threads)
    keep_freed_memory()  # As a worker does. The baselines gain from it too.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = Path(snapshot_download(arguments.victim, allow_patterns=CHECKPOINT_FILES))
    corpus = load_corpus(DatasetSpec(name=arguments.dataset), arguments.data_dir)
    print(
        f"{arguments.victim} on {arguments.dataset}, {arguments.threads} thread(s), "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
    return folder, load_tokenizer(folder), corpus


def race(
    contenders: dict[str, Callable[[], Callable[[], object]]], rounds: int, steps: int
) -> None:
    """Time the contenders in turn, so that a busy moment hits them alike.

    Each prepares itself untimed and returns the work. Those named "heron-bench" are ours.
    """
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, prepare in contenders.items():
            work = prepare()
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    # The first round warms up.
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    best_other = min(median for name, median in medians.items() if "heron-bench" not in name)
    for name, median in medians.items():
        print(f"{name:32} {1000 * median / steps:9.2f} ms a step {best_other / median:6.2f}x")
