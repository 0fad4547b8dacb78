"""Inspection of the plates of one electrolysis cell."""
