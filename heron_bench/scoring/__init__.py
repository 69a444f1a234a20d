"""Handing models to detectors, and keeping what they say."""
