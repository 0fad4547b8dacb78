"""The site file, frame registration and cell rectification."""
