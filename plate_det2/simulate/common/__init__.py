"""The sensor model, drawing primitives and the dataset writer."""
