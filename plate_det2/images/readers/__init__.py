"""Image file readers and their registry."""
