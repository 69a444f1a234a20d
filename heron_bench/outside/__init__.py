"""Models that the zoo did not train: opening them safely, and taking them into a zoo."""
