"""Recorded episodes: a reader for each format, a cache of columns, and the writers."""
