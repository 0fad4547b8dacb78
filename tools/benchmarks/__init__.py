"""Shared code of the benchmarks, and their baselines, which are not project dependencies."""
