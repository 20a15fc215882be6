"""Experiments: from a file to trials under Tune, and reading the results back."""
