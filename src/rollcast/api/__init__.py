"""What each `rollcast` command does. The command line only parses arguments and prints results.

What the command line calls imports what it needs when it runs, so that `--help` waits for neither
torch nor Ray.
"""
