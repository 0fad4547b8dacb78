"""Boxes, masks, detections and resize transforms, in NumPy."""
