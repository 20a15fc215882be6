"""Deep Q-networks (Mnih et al. 2015), with double Q-learning, dueling and priorities."""

from rollcast import lazy

__getattr__ = lazy.exports(__name__, dict.fromkeys(["DQN", "DQNConfig"], f"{__name__}.algorithm"))
