"""The loop that PPO shares with algorithms of your own: runners, learners and the driver."""
