"""The benchmark file: its schema and its error messages."""
