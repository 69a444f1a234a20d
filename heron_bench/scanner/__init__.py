"""Vetting one downloaded model."""
