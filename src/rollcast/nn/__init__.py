"""Network building blocks: layers, encoders, action heads, distributions and the actor-critic."""
