"""Setting up a process that Ray has started."""

import logging
import os
import sys
from functools import cache

import ray

from heron_bench.errors import InputError
from heron_bench.logs import log_to, quieten_libraries
from heron_bench.zoo.store import Zoo


@cache
def prepare_worker(zoo: Zoo, cpus: float) -> str:
    """Send all output to the zoo's log, and return the device that Ray allotted."""
    if not zoo.manifest_path.is_file():
        raise InputError(
            f"A Ray worker cannot see {zoo.root}. Every node must mount the zoo at that path."
        )
    with zoo.log_path.open("ab") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    logging.getLogger().handlers.clear()
    log_to(zoo.log_path)
    quieten_libraries()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", str(cpus > 1).lower())

    import torch

    from heron_bench.models.numerics import best_device, keep_freed_memory

    torch.set_num_threads(max(int(cpus), 1))
    keep_freed_memory()
    return best_device() if ray.get_gpu_ids() else "cpu"
