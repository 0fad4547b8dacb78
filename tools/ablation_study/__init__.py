"""The ablation study: variants, their training runs, and the result tables."""
