"""The detector interface, and the built-in detectors, which use nothing more."""

from heron_bench.detectors.interface import Example, Features, Finding, Suspect

__all__ = ["Example", "Features", "Finding", "Suspect"]
