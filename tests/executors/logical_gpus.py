"""A worker that imports this takes its CPU for the GPU that Ray has only on paper."""

from heron_bench.executors import resources

resources.gpu_device = lambda: "cpu"
