"""The on-policy training loop, which runs any `Objective`: a built-in one or a user's."""
