"""Recipes, their training, and the store of models and records."""
