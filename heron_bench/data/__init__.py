"""Pinned public datasets, users' tables and the generated demo corpus."""
