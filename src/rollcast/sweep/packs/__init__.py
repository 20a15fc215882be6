"""Decides which of a sweep's trials train together in one learner."""
