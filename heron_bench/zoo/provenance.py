"""Where a record was computed."""

import torch
import transformers

from heron_bench import __version__


def provenance(device: str) -> dict[str, str]:
    """The libraries and the hardware, either of which can change the last digits of a result."""
    return {
        "heron-bench": __version__,
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "instructions": torch.backends.cpu.get_cpu_capability(),
    }
