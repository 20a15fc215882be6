"""What each `rollcast` command does. The command line only parses arguments and prints results.

Each function imports what it needs when it runs, so that `--help` waits for neither torch nor Ray.
"""
