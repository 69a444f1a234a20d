"""Following backdoors, and their detection, through fine-tuning on clean data."""
