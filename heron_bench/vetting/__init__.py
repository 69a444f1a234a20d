"""Scanning one outside model, with no zoo."""
