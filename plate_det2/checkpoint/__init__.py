"""Locate model files and read their metadata. This package does not import torch."""
