"""Offline datasets: readers for each format, the cache that they fill, and writers."""
