"""Sweeps: choosing, scheduling and ranking trials, and running them under Ray Tune."""
