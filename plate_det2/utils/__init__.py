"""File, parsing, concurrency and logging utilities with no domain knowledge."""
