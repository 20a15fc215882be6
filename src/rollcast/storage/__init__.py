"""Runs, checkpoints and policies, and the stores that hold them: local folders, S3 and GCS."""
