"""Simulated camera frames of a tankhouse."""
