"""A shop that orders stock. docs/inventory.md trains on it, and compares with a rule."""
