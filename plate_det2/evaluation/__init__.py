"""Compare detections with annotations. This package does not import torch."""
