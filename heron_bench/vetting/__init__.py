"""Outside models: scanning one, and taking them into a zoo."""
