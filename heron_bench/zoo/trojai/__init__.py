"""The round 9 layout of NIST's TrojAI competition."""
