"""The checked runs. Each takes another path on a GPU, in iterations of about 8 updates."""

import dataclasses
from pathlib import Path

ENVS = Path(__file__).with_name("envs.py")


@dataclasses.dataclass(frozen=True)
class Case:
    algorithm: str
    values: dict
    needs: str | None = None  # a module
    acts_as_graph: bool = False
    is_auto: bool = False
    """Whether it has to find the GPU by itself."""
    has_bf16: bool = False
    evaluates: bool = False
    is_irregular: bool = False
    """Whether its batches differ too much for its loss to be captured."""
    buffer_on_host: bool = False
    data: str | None = None
    """The kind of actions in its dataset, if it learns from one."""
    across_devices: dict = dataclasses.field(default_factory=dict)
    """What has to be changed to compare it with a CPU."""
    neighbours: tuple[dict, ...] = ()
    """How the other members of its pack differ, if it is in one. On the CPU it goes on alone."""


def falling(start, end):
    """A schedule that is halfway down in the compared iteration, so a graph must read it anew."""
    return [[0, start], [end, start / 100]]


def ppo(env, values=(), **options):
    sizes = {"num_envs_per_env_runner": 16, "train_batch_size_per_learner": 256}
    sizes |= {"minibatch_size": 64, "num_epochs": 2, "lr": falling(3e-4, 1536)}
    return Case("PPO", {"env": env, **sizes, **dict(values)}, **options)


def replayed(algorithm, env, values=(), **options):
    sizes = {"num_envs_per_env_runner": 8, "rollout_fragment_length": 4, "n_step": 3}
    sizes |= {"min_sample_timesteps_per_iteration": 128, "updates_per_env_step": 1 / 16}
    sizes |= {"num_steps_sampled_before_learning_starts": 32, "train_batch_size_per_learner": 64}
    sizes["replay_buffer_config"] = {"type": "ReplayBuffer", "capacity": 400}  # it wraps around
    return Case(algorithm, {"env": env, **sizes, **dict(values)}, **options)


def offline(algorithm, data, **options):
    return Case(algorithm, {"dataset_num_iters_per_learner": 8}, data=data, **options)


def transformer(data, values=(), **options):
    sizes = {"model": {"max_seq_len": 20}, "horizon": 100, "target_return": 1}
    sizes |= {"train_batch_size": 320, "min_train_timesteps_per_iteration": 8 * 320}
    sizes["lr_schedule"] = falling(1e-4, 6 * 8 * 16)
    no_dropout = dict.fromkeys(("embed_pdrop", "resid_pdrop", "attn_pdrop"), 0)
    return Case("DT", sizes | dict(values), data=data, across_devices=no_dropout, **options)


ALL_TERMS = {
    **{"ewma_decay": 0.9, "dual_clip": 3, "use_kl_loss": True, "entropy_coeff": 0.1},
    **{"value_loss": "huber", "value_clip_range": 1, "weight_decay": 0.1},
    "model": {"squash_actions": True, "free_log_std": False},
}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
TENSORS = {"gym_env_vectorize_mode": "tensor"}
FRAMES = {"resize": [44, 44], "frame_stack": 4}
LSTM = {"model": {"use_lstm": True, "lstm_cell_size": 32, "max_seq_len": 8}}
LSTM["model"] |= {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}
SMALL_EPOCHS = {"max_epochs": 2, "windows_per_epoch": 256}
WIDE = {"num_envs_per_env_runner": 128, "train_batch_size_per_learner": 512, "minibatch_size": 128}
NARROW = {"num_envs_per_env_runner": 4, "train_batch_size_per_learner": 64, "minibatch_size": 16}
DELAYED = {"policy_delay": 2, "q_model_config": {"fcnet_use_layernorm": True}}
PRIORITIES = {"replay_buffer_config": {"type": "PrioritizedReplayBuffer", "capacity": 400}}
OVERLAP = {"sample_while_learning": True}
ON_DEVICE = {"acts_as_graph": True, "is_auto": True}
CATCH, DOORS, SIMULATOR = "rollcast/Catch-v0", f"{ENVS}:Doors", f"{ENVS}:Simulator"
PPO_PACK = {"neighbours": ({"lr": 1e-3, "gamma": 0.9}, {"clip_param": 0.1})}
SAC_PACK = {"neighbours": ({"tau": 0.1}, {"num_steps_sampled_before_learning_starts": 48})}

CASES = {  # the slowest to compile come first
    "dt": transformer("continuous", is_auto=True, has_bf16=True),
    "dt-discrete": transformer("discrete", {"loss_coef_obs": 1, "loss_coef_returns_to_go": 1}),
    "sac": replayed("SAC", "Pendulum-v1", DELAYED, has_bf16=True),
    "sac-discrete": replayed("SAC", "Taxi-v3"),
    "sac-simulator": replayed("SAC", SIMULATOR, NORMALIZED, **ON_DEVICE),
    "pack": ppo("CartPole-v1", TENSORS | NORMALIZED, has_bf16=True, **PPO_PACK, **ON_DEVICE),
    "pack-sac": replayed(
        "SAC", "Pendulum-v1", DELAYED | TENSORS | NORMALIZED, **SAC_PACK, **ON_DEVICE
    ),
    "pack-dqn": replayed("DQN", "CartPole-v1", PRIORITIES, neighbours=({"lr": 1e-3},)),
    "pack-iql": offline("IQL", "continuous", neighbours=({"expectile": 0.9},)),
    "pack-cpu-envs": ppo("Pendulum-v1", ALL_TERMS, **PPO_PACK),
    "cnn": ppo(CATCH, FRAMES | {"ewma_decay": 0.9}, has_bf16=True, evaluates=True, **ON_DEVICE),
    "overlap": ppo(CATCH, FRAMES | OVERLAP, **ON_DEVICE),
    "atari": ppo("ALE/Pong-v5", OVERLAP | NARROW, needs="ale_py", **ON_DEVICE),
    "tensor": ppo("CartPole-v1", WIDE | {"lr": falling(3e-4, 3072)}, evaluates=True, **ON_DEVICE),
    "tensor-env": ppo(
        DOORS,
        NORMALIZED | {"info_metrics": ["distance"]},
        has_bf16=True,
        evaluates=True,
        **ON_DEVICE,
    ),
    "tensor-lstm": ppo("Pendulum-v1", TENSORS | LSTM | {"max_episode_steps": 11}, **ON_DEVICE),
    "simulator": ppo(SIMULATOR, NORMALIZED, has_bf16=True, evaluates=True, **ON_DEVICE),
    "lstm": ppo("rollcast/CueRecall-v0", LSTM),
    "agents": ppo(f"{ENVS}:two_players", needs="pettingzoo"),
    "curiosity": ppo("CartPole-v1", {"curiosity": {"weight": 1, **SMALL_EPOCHS}}),
    "dqn-cnn": replayed("DQN", CATCH, FRAMES | PRIORITIES, has_bf16=True, **ON_DEVICE),
    "dqn-tensor": replayed("DQN", "CartPole-v1", TENSORS, **ON_DEVICE),
    "dqn": replayed("DQN", "CartPole-v1", PRIORITIES),
    "host-buffer": replayed("DQN", CATCH, FRAMES | PRIORITIES, buffer_on_host=True),
    "iql": offline("IQL", "continuous"),
    "bc": offline("BC", "discrete"),
    "padded": ppo("CartPole-v1", {"gym_env_vectorize_mode": "vector_entry_point"}),
    "target-kl": ppo("Pendulum-v1", {"target_kl": 1.0}),
    "all-terms": ppo("Pendulum-v1", ALL_TERMS),
    "graphs": ppo("rollcast/ExpressionEditing-v0", needs="torch_geometric", is_irregular=True),
    "dynamics": Case(
        "ForwardDynamics",
        {"env": "Pendulum-v1", "train_batch_size_per_learner": 256} | SMALL_EPOCHS,
    ),
    "mlp": ppo("CartPole-v1"),
}
