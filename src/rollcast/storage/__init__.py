"""What Rollcast keeps on disk: runs, checkpoints and policies, each with a format version."""
