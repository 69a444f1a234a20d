"""Recipes, planting and the store of models."""
