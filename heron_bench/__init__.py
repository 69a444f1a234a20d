"""A benchmark harness for backdoor detectors on text classifiers."""

__version__ = "0.1.0"
