"""Training a Decision Transformer: its buffer, what feeds that, its losses and its updates."""
