"""Envs with several agents: RLlib's `MultiAgentEnv`, and PettingZoo's two APIs."""
