"""The training loop, its hooks, and the commands that start it."""
