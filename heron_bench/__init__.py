"""A benchmark harness for backdoor detectors on text classifiers."""
