"""Experiments as jobs on a cluster, through the Ray Jobs API."""
