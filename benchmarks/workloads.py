"""The reference workloads, and each library set up to do the same work on them.

All use separate 64×64 tanh networks for actor and critic, and the same batch, minibatch and
epochs. Each function returns a callable that runs one iteration and returns its env steps.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Workload:
    env: str
    num_envs: int
    steps_per_env: int
    epochs: int
    minibatch: int

    @property
    def batch(self):
        return self.num_envs * self.steps_per_env


WORKLOADS = {
    "cartpole": Workload("CartPole-v1", 16, 128, 4, 512),
    "halfcheetah": Workload("HalfCheetah-v5", 8, 256, 10, 64),
}


def rollcast_config(workload):
    from rollcast.algorithms import PPOConfig

    return (
        PPOConfig()
        .environment(workload.env)
        .env_runners(num_envs_per_env_runner=workload.num_envs)
        .training(
            train_batch_size_per_learner=workload.batch,
            minibatch_size=workload.minibatch,
            num_epochs=workload.epochs,
        )
        .debugging(seed=0)
    )


def rollcast(workload, vectorize="auto"):
    config = rollcast_config(workload).env_runners(gym_env_vectorize_mode=vectorize)
    algorithm = config.build_algo()
    return lambda: algorithm.train()["env_runners"]["num_env_steps_sampled"]


def sb3_model(workload):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env(workload.env, workload.num_envs, seed=0)
    return PPO("MlpPolicy", envs, **sb3_settings(workload))


def sb3_settings(workload):
    sizes = {"n_steps": workload.steps_per_env, "batch_size": workload.minibatch}
    return {**sizes, "n_epochs": workload.epochs, "seed": 0, "device": "cpu"}


def sb3(workload):
    return sb3_iterations(sb3_model(workload), workload)


def sb3_iterations(model, workload):
    def iterate():
        before = model.num_timesteps
        model.learn(workload.batch, reset_num_timesteps=False)
        return model.num_timesteps - before

    return iterate


def rllib_config(workload):
    from ray.rllib.algorithms.ppo import PPOConfig

    model = {"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh", "vf_share_layers": False}
    return (
        PPOConfig()
        .environment(workload.env)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=workload.num_envs)
        .training(
            train_batch_size_per_learner=workload.batch,
            minibatch_size=workload.minibatch,
            num_epochs=workload.epochs,
            lr=3e-4,
            lambda_=0.95,
            clip_param=0.2,
            grad_clip=0.5,
            use_kl_loss=False,
        )
        .rl_module(model_config=model)
    )


def rllib(workload):
    from rollcast.algorithms.common.cluster import start_embedded

    start_embedded()  # RLlib would start a stock Ray, which contacts the outside
    algorithm = rllib_config(workload).build_algo()
    return lambda: algorithm.train()["env_runners"]["num_env_steps_sampled"]
