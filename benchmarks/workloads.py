"""The reference workloads, and each library set up to do the same work on them.

All use separate dense networks for actor and critic, or for Atari one Nature CNN, and the same
batch, minibatch and epochs. Each library's function returns a callable that runs one iteration and
returns its env steps.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Workload:
    env: str
    num_envs: int
    steps_per_env: int
    epochs: int
    minibatch: int
    hiddens: tuple[int, ...] = (64, 64)
    activation: str = "tanh"

    @property
    def batch(self):
        return self.num_envs * self.steps_per_env

    @property
    def is_atari(self):
        return self.env.startswith("ALE/")

    @property
    def minibatches(self):
        return self.batch // self.minibatch

    @property
    def settings(self):
        """Rollcast's."""
        model = {"fcnet_hiddens": list(self.hiddens), "fcnet_activation": self.activation}
        return {
            "env": self.env,
            "seed": 0,
            "num_envs_per_env_runner": self.num_envs,
            "train_batch_size_per_learner": self.batch,
            "minibatch_size": self.minibatch,
            "num_epochs": self.epochs,
            **({} if self.is_atari else {"model": model}),
        }

    def shrunk(self):
        envs = max(self.num_envs // 32, 2)
        return dataclasses.replace(self, num_envs=envs, steps_per_env=8, minibatch=2 * envs)


WORKLOADS = {
    "cartpole": Workload("CartPole-v1", 16, 128, 4, 512),
    "halfcheetah": Workload("HalfCheetah-v5", 8, 256, 10, 64),
    "pong": Workload("ALE/Pong-v5", 8, 128, 4, 256),
}
WIDE_PONG = Workload("ALE/Pong-v5", 128, 32, 4, 1024)
WIDE_CARTPOLE = Workload("CartPole-v1", 4096, 32, 4, 32_768)
ROBOT = Workload("Drift", 4096, 24, 5, 24_576, (512, 256, 128), "elu")
SEPARATE_ENVS = {"gym_env_vectorize_mode": "sync"}  # as an env of the user's own is stepped
ON_THE_CPU = {"num_gpus_per_learner": 0}


def rollcast_config(workload):
    from rollcast.algorithms import PPOConfig

    return PPOConfig().update_from_dict(workload.settings | ON_THE_CPU)


def warmed_up(config):
    """Build Rollcast's PPO, and train until `compile: auto` has turned on, if that is soon."""
    algorithm, settings = config.build_algo(), config.settings()
    algorithm.train()
    is_soon = settings.updates_to_repay_compiling < 10_000
    if is_soon and settings.is_atari:  # those updates would take minutes, so only count them
        algorithm.progress.updates = settings.updates_to_repay_compiling
    while settings.compile == "auto" and is_soon:
        is_soon = algorithm.progress.updates < settings.updates_to_repay_compiling
        algorithm.train()
    return algorithm


def iterations(config):
    algorithm = warmed_up(config) if hasattr(config, "settings") else config.build_algo()
    return lambda: algorithm.train()["env_runners"]["num_env_steps_sampled"]


def rollcast(workload, changes=()):
    return iterations(rollcast_config(workload).update_from_dict(dict(changes)))


def sb3_model(workload):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    if not workload.is_atari:
        envs = make_vec_env(workload.env, workload.num_envs, seed=0)
        return PPO("MlpPolicy", envs, **sb3_settings(workload))
    import ale_py  # noqa: F401

    envs = make_atari_env(workload.env, workload.num_envs, seed=0, env_kwargs={"frameskip": 1})
    return PPO("CnnPolicy", VecFrameStack(envs, 4), **sb3_settings(workload))


def sb3_settings(workload):
    sizes = {"n_steps": workload.steps_per_env, "batch_size": workload.minibatch}
    return {**sizes, "n_epochs": workload.epochs, "seed": 0, "device": "cpu"}


def sb3(workload):
    return sb3_iterations(sb3_model(workload), workload)


def sbx(workload):
    import flax.linen
    from sbx import PPO
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env(workload.env, workload.num_envs, seed=0)
    network = {"net_arch": [64, 64], "activation_fn": flax.linen.tanh}
    model = PPO("MlpPolicy", envs, policy_kwargs=network, **sb3_settings(workload))
    return sb3_iterations(model, workload)


def sb3_iterations(model, workload):
    def iterate():
        before = model.num_timesteps
        model.learn(workload.batch, reset_num_timesteps=False)
        return model.num_timesteps - before

    return iterate


def rllib_config(workload):
    from ray.rllib.algorithms.ppo import PPOConfig

    from rollcast.distributed.cluster import start_embedded

    start_embedded()  # RLlib would start a stock Ray, which contacts the outside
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
    config = rllib_config(workload)
    return iterations(_on_atari(config, workload) if workload.is_atari else config)


def _on_atari(config, workload):
    from ray import tune

    def make(_):
        import gymnasium as gym
        from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack

        game = gym.make(f"ale_py:{workload.env}", frameskip=1)
        return wrap_atari_for_new_api_stack(game, dim=84, framestack=4)

    tune.register_env("atari", make)
    # The last filter covers all that is left, which makes it the dense layer.
    filters = [[*layer, "valid"] for layer in ([32, 8, 4], [64, 4, 2], [64, 3, 1], [512, 7, 1])]
    model = {"conv_filters": filters, "vf_share_layers": True}
    return config.environment("atari", clip_rewards=True).rl_module(model_config=model)
