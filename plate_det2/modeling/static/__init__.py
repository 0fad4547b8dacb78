"""An R-CNN on padded batches: a training forward without host reads, and batched inference.

It uses the model's own modules and weights, and replaces the per-image Python between them.
"""
