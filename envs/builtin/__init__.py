"""Small envs that need memory, masks, pixels or graphs."""

import gymnasium as gym

_ENVS = {
    "CartPoleNoVelocity": ("hidden_velocities:CartPoleNoVelocity", 500),
    "PendulumNoVelocity": ("hidden_velocities:PendulumNoVelocity", 200),
    "CueRecall": ("cue_recall:CueRecall", None),
    "Catch": ("catch:Catch", None),
    "ExpressionEditing": ("editing:ExpressionEditing", 30),
}

for _name, (_entry_point, _limit) in _ENVS.items():
    gym.register(f"rollcast/{_name}-v0", f"{__name__}.{_entry_point}", max_episode_steps=_limit)
