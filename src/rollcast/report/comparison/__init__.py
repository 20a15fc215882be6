"""Compare methods across envs and seeds, for `rollcast compare` and the report."""
