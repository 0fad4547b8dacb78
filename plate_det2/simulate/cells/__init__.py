"""Simulated crops of single electrolysis cells."""
