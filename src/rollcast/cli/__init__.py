"""The `rollcast` command: argument parsing and printing only."""
