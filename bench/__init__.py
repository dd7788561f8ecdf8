"""Benchmarks. Each figure is set against a reference measured in the same run."""
