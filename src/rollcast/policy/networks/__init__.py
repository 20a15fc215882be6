"""The actor-critic and its parts."""

from rollcast.policy.networks.actor_critic import ActorCritic

__all__ = ["ActorCritic"]
