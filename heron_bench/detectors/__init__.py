"""The detector interface, and the built-in detectors.

To add a built-in detector, write its class here (baselines.py has the shortest), name it in
`registry.DETECTORS`, and pin its scores in tests/detectors/versions.json.
"""

from heron_bench.detectors.interface import Example, Features, Finding, Suspect

__all__ = ["Example", "Features", "Finding", "Suspect"]
