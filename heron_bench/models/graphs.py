"""CUDA graphs: these models keep a GPU waiting for launches, so passes are replayed."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from heron_bench.models.classifier import Classifier

Pass = Callable[..., tuple[Tensor, ...]]


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


class Graphs:
    """Runs one function of tensors again and again. Off a GPU it simply calls it."""

    def __init__(self, classifier: Classifier) -> None:
        # A model's own forward pass may read tensors on the host, which cannot be recorded.
        self.enabled = classifier.device.type == "cuda" and classifier.encoder is not None
        self._recordings: dict[Hashable, _Recording] = {}
        self._is_warm = False

    def run(self, function: Pass, *inputs: Tensor, key: Hashable = None) -> tuple[Tensor, ...]:
        """What `function` launches may depend on the shapes of `inputs` and on `key` alone."""
        if not self.enabled:
            return function(*inputs)
        if not self._is_warm:
            return self._warm_up(function, inputs)
        key = key, *(tensor.shape for tensor in inputs)
        if key not in self._recordings:
            self._recordings[key] = self._record(function, inputs)
        recording = self._recordings[key]
        for kept, given in zip(recording.inputs, inputs, strict=True):
            kept.copy_(given)
        recording.graph.replay()
        return tuple(output.clone() for output in recording.outputs)

    def _warm_up(self, function: Pass, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The first call makes what must outlive a recording, such as an optimiser's state."""
        self._is_warm = True
        torch.cuda.synchronize()
        with torch.cuda.stream(_recording_stream()):
            outputs = function(*inputs)
        torch.cuda.synchronize()
        # Other processes share the GPU, and earlier recordings keep their memory until asked.
        torch.cuda.empty_cache()
        return outputs

    def _record(self, function: Pass, inputs: tuple[Tensor, ...]) -> _Recording:
        """Recording runs nothing. Recordings take turns, so they can share their memory."""
        graph, inputs = torch.cuda.CUDAGraph(), tuple(tensor.clone() for tensor in inputs)
        pool = next((earlier.graph.pool() for earlier in self._recordings.values()), None)
        # Recording writes the seed that replays read, from another stream, so none may overlap it.
        torch.cuda.synchronize()
        with torch.cuda.stream(_recording_stream()):
            graph.capture_begin(pool)
            try:
                outputs = function(*inputs)
            finally:
                graph.capture_end()
        torch.cuda.synchronize()
        return _Recording(graph, inputs, outputs)


@cache
def _recording_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
