"""The commands of `plate-det2`: one module per command."""
