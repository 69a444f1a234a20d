"""NIST's TrojAI competition: its round 9 datasets, and its command line for detectors."""
