"""Inspection of power equipment: hot spots, device temperatures and their severities."""
