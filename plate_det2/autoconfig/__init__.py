"""Configs that are derived from a dataset and a compute budget."""
