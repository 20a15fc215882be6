"""REINFORCE (Williams 1992): the smallest algorithm that has a trainer of its own."""
