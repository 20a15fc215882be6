"""Rollcast's batched forms of some of Gymnasium's envs, which step all their copies in one call."""
