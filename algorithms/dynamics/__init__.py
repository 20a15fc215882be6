"""The dynamics model as an RLlib algorithm. Its network and its trainer need no Ray."""

from rollcast.algorithms.dynamics.algorithm import ForwardDynamics, ForwardDynamicsConfig

__all__ = ["ForwardDynamics", "ForwardDynamicsConfig"]
