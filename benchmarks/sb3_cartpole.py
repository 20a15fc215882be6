"""The work of `rollcast train cartpole`, as a user of Stable-Baselines3 would write it."""

import sys

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

if __name__ == "__main__":
    folder, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 16),
        n_steps=32,
        batch_size=256,
        n_epochs=10,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        device="cpu",
    )
    evaluation = EvalCallback(
        make_vec_env("CartPole-v1", 10),
        n_eval_episodes=10,
        eval_freq=40 * 32,
        best_model_save_path=folder,
        verbose=0,
    )
    model.learn(100_000, evaluation)
    model.save(f"{folder}/last")
