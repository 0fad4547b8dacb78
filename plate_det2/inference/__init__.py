"""Detectors and inference backends. Importing this package does not import torch."""
