"""Step envs of tensors with a policy. The rollout stays on their device, and has fixed shapes."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rollcast import seeding
from rollcast.collect import rewards as shaping
from rollcast.collect.rollout import ENV_REWARDS, RAW_REWARDS, UNDER_WAY, Rollout
from rollcast.collect.stats import RolloutStats
from rollcast.collect.tensor_stats import TensorStats
from rollcast.envs.info_metrics import missing_column
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.tensor.base import TensorEnvs, TensorStep, assign, fits, saved_copy, where
from rollcast.envs.tensor.pure import PureEnvs
from rollcast.errors import InputError, NonFiniteError
from rollcast.optim.accelerate import captured, fused
from rollcast.optim.nested import Nested
from rollcast.policy.actor import Actor
from rollcast.policy.tensor_actor import TensorActor, TensorActorStep
from rollcast.preprocessing.action_spaces import nest
from rollcast.preprocessing.features import MASK, RAW_VECTOR, VECTOR, Features
from rollcast.preprocessing.memory import reset_finished
from rollcast.preprocessing.spaces import Array
from rollcast.random_streams import Random, draw_key, fold_in
from rollcast.settings.sampling import SamplingSettings

Tree = dict[str, Any]  # tensors, and dicts of them
STEPS_TO_REPAY_COMPILING = 10_000  # of all envs together, on a CPU
_FAULT = "fault/"  # begins the names of the numbers that say where something went wrong


class _Kind(NamedTuple):
    """What decides the code of a rollout."""

    steps: int
    at_random: bool
    keeps_raw: bool
    is_fused: bool


class TensorCollector:
    """With a `TensorEnv`, a step is one compiled function, and on a GPU a rollout is one graph."""

    def __init__(
        self,
        envs: TensorEnvs,
        actor: Actor,
        settings: SamplingSettings,
        recipe: EnvRecipe,
        index: int,
    ) -> None:
        self.envs, self.actor, self._index = envs, TensorActor(actor), index
        self._name, self._info_columns = recipe.name, recipe.info_columns
        self._stats = TensorStats(settings, envs.info_names, recipe.name)
        self._pure = envs if isinstance(envs, PureEnvs) else None
        self.carried: Tree = {}
        """What one step passes to the next. Its tensors are only ever written in place."""
        self._so_far: Tree = {}
        self._factors = torch.zeros(2, dtype=torch.float64, device=envs.device)
        self._settings: SamplingSettings | None = None
        self._rollouts: dict[_Kind, Callable[[float], Any]] = {}
        self.settings = settings

    @property
    def settings(self) -> SamplingSettings:
        assert self._settings
        return self._settings

    @settings.setter
    def settings(self, settings: SamplingSettings) -> None:
        if self._settings and settings.reward_clipping != self._settings.reward_clipping:
            self._rollouts.clear()
        self._settings = settings
        for factor, value in zip(
            self._factors, (settings.gamma, settings.reward_scale), strict=True
        ):
            factor.fill_(value)

    def start(self, seed: int, iteration: int, level: int = 0) -> None:
        """Begin new episodes, seeded differently for each `iteration`."""
        envs, position = self.envs, (self._index, iteration)
        observations = envs.start(seeding.generator(seed, seeding.Stream.ENV, *position))
        key = draw_key(seeding.generator(seed, seeding.Stream.ACTIONS, *position))
        indices = torch.arange(envs.num_envs, device=envs.device)
        carried = {
            "observations": observations,
            "memory": self.actor.initial_state(envs.num_envs),
            "reward": torch.zeros_like(indices, dtype=torch.float32),
            "keys": fold_in(key, indices),
            "steps": torch.zeros_like(indices),
        }
        self.carried = assign(self.carried, carried)
        self._so_far = assign(self._so_far, self._stats.at_start(envs.num_envs, envs.device))
        envs.was_interrupted = False

    def collect(
        self,
        steps: int,
        at_random: bool = False,
        keeps_raw: bool = False,
        earlier_steps: int = 0,
        deadline: float = math.inf,
    ) -> tuple[Rollout, RolloutStats]:
        """Take `steps` in each env. It waits for the device at the end, and not before.

        `earlier_steps` are those of the run so far, which decide whether compiling pays.
        """
        wish, device = self.settings.compile, self.envs.device
        is_due = device.type == "cuda" or earlier_steps >= STEPS_TO_REPAY_COMPILING
        is_fused = wish if isinstance(wish, bool) else is_due and not at_random
        if (kind := _Kind(steps, at_random, keeps_raw, is_fused)) not in self._rollouts:
            self._rollouts[kind] = self._rollout_function(kind)
        self.actor.follow_statistics()
        with torch.no_grad():
            (obs, columns, tail_obs), packed = self._rollouts[kind](deadline)
        numbers = self.unpacked(packed.numpy(force=True))
        self.raise_first_fault(numbers)
        self.envs.check()
        if device.type == "cpu" or self.actor.actor.read.images:
            columns["tail"], tail_obs = _without_unused(columns["tail"], tail_obs)
        stats = self.stats_in(numbers)
        is_full = stats.env_steps == columns["valid"].numel()
        return Rollout(obs, columns, tail_obs, is_full=is_full), stats

    def _rollout_function(self, kind: _Kind) -> Callable[[float], Any]:
        device = self.envs.device
        choose: Any = functools.partial(self.choose, at_random=kind.at_random)
        summarize: Any = functools.partial(self.summarize, keeps_raw=kind.keeps_raw)
        is_replayed = kind.is_fused and device.type == "cuda"

        def fuse(function: Any) -> Any:
            name = f"`{self._name}` with the policy" if self._pure else "The policy"
            advice = "Set `compile: false`." if self.settings.compile is True else None
            return fused(function, device, name, advice)

        if is_replayed and not self._pure:  # a simulator's own step may wait, or run any Python
            choose = Nested(choose, lambda flat: captured(fuse(flat), device, "Acting"))
        step: Any = functools.partial(self.step, choose)
        if self._pure and kind.is_fused:
            step = Nested(step, fuse)
        roll_out = functools.partial(self._roll_out, kind.steps, step)
        whole: Any = functools.partial(
            roll_out, Nested(summarize, fuse) if is_replayed else summarize, math.inf
        )
        if is_replayed and self._pure:
            name = f"The rollout of `{self._name}`"
            whole = Nested(whole, lambda flat: captured(flat, device, name))
        return lambda deadline: whole() if math.isinf(deadline) else roll_out(summarize, deadline)

    def _roll_out(self, steps: int, step: Any, summarize: Any, deadline: float) -> Any:
        carried, rows = self.begin(), []
        for _ in range(steps):
            carried, row = step(carried)
            rows.append(row)
            if time.monotonic() > deadline:
                break
        return self.end(summarize, tree_map(lambda *parts: torch.stack(parts), *rows), carried)

    def _held(self) -> Tree:
        return self.carried | ({"env": self._pure.state} if self._pure else {})

    def begin(self) -> Tree:
        """Return what a rollout's first step starts from."""
        carried: Tree = tree_map(torch.clone, self._held())
        return carried

    def end(self, summarize: Any, grid: Tree, carried: Tree) -> tuple[Any, Tensor]:
        """Keep what the next rollout starts from, and return the rest of `summarize`'s results."""
        so_far, rollout, numbers = summarize(self._so_far, grid, carried)
        assign((self._held(), self._so_far), (carried, so_far))
        return rollout, numbers

    def choose(self, carried: Tree, at_random: bool) -> TensorActorStep:
        noise = self.actor.actor.head.draw(Random(carried["keys"], carried["steps"]))
        given = (carried["observations"], carried["memory"], carried["reward"])
        return self.actor.step(*given, noise, at_random)

    def step(self, choose: Callable[[Tree], TensorActorStep], carried: Tree) -> tuple[Tree, Tree]:
        """Return the next `carried`, and the step's row of the rollout."""
        actor, chosen = self.actor.actor, choose(carried)
        row = {"inputs": chosen.inputs, "actions": chosen.actions}
        row["env_actions"] = self.actor.joined(
            chosen.env_actions
        ).clone()  # the env may write to it
        actions, following = nest(actor.spec.action_space, chosen.env_actions), dict(carried)
        step: TensorStep
        if self._pure:
            following["env"], step = self._pure.transition(carried["env"], actions)
        else:
            step = self.envs.step(actions)
        rewards = step.rewards.where(step.valid, 0)
        terminated, truncated = step.terminated & step.valid, step.truncated & step.valid
        row |= {"rewards": rewards, "terminateds": terminated, "truncateds": truncated}
        row["valid"] = step.valid
        row["final"] = actor.memory.add_to_inputs(step.final, chosen.state, rewards, torch)
        if self.envs.info_names:
            row |= {"info": step.info, "has_info": step.has_info}
        if self.settings.sample_while_learning:
            row["action_logp"] = actor.head.distribution(chosen.outputs).log_prob(chosen.actions)
        following |= {
            "observations": step.observations,
            "memory": reset_finished(chosen.state, terminated | truncated | ~step.valid),
            "reward": rewards,
            "steps": carried["steps"] + 1,
        }
        return following, row

    def summarize(
        self, so_far: Tree, grid: Tree, carried: Tree, keeps_raw: bool
    ) -> tuple[Tree, tuple[Features, Tree, Features], Tensor]:
        """Return the next `so_far`, the parts of the `Rollout`, and the numbers for the host."""
        valid, ended = grid["valid"], grid["terminateds"] | grid["truncateds"]
        gamma, scale = self._factors.unbind()
        shaped = shaping.scale_and_clip(grid["rewards"], scale, self.settings.reward_clipping)
        last = self.actor.actor.memory.add_to_inputs(
            carried["observations"], carried["memory"], carried["reward"], torch
        )
        finals = {
            key: torch.cat([part[:-1], where(ended[-1], part[-1], last[key])[None]])
            for key, part in grid["final"].items()
        }
        has_tail = torch.cat([ended[:-1], torch.ones_like(ended[-1:])])
        places = torch.arange(valid.numel(), device=valid.device).view(valid.shape)
        names = ("actions", "terminateds", "truncateds", "valid", "action_logp")
        columns = {name: grid[name] for name in names if name in grid}
        columns |= {"rewards": shaped, "tail": places.where(has_tail, -1)}
        for index, name in enumerate(self._info_columns):
            columns[name] = grid["info"][..., index].where(valid, 0)
        obs, tail_obs = grid["inputs"], {key: part.flatten(0, 1) for key, part in finals.items()}
        if keeps_raw:
            columns |= {RAW_REWARDS: shaped, ENV_REWARDS: grid["rewards"]}
            columns["env_actions"] = grid["env_actions"]
            columns[UNDER_WAY] = (so_far["length"] > 0).repeat(len(valid), 1)
            obs, tail_obs = (each | {RAW_VECTOR: each[VECTOR]} for each in (obs, tail_obs))

        own = grid | {"ended": ended, "shaped": shaped}
        so_far, numbers = self._stats.summarize(so_far, own, obs[VECTOR], gamma)
        for name, is_wrong in self._faults(grid, finals, has_tail).items():
            numbers[_FAULT + name] = places.where(is_wrong, valid.numel()).amin()
        numbers["size"] = places[-1, -1] + 1
        self._shapes = {name: each.shape for name, each in numbers.items()}
        packed = torch.cat([each.double().flatten() for each in numbers.values()])
        return so_far, (self.actor.normalize(obs), columns, self.actor.normalize(tail_obs)), packed

    def _faults(self, grid: Tree, finals: Features, has_tail: Tensor) -> dict[str, Tensor]:
        read, valid = self.envs.read, grid["valid"]
        at_ends = read.faults(finals)
        faults = {
            name: is_wrong | (at_ends[name] & has_tail)
            for name, is_wrong in read.faults(grid["inputs"]).items()
        }
        faults["a NaN or infinite reward"] = ~grid["rewards"].isfinite()
        if MASK in finals:
            lacks_one = read.lacks_legal_action(grid["inputs"])
            faults["an action mask that leaves no legal action"] = lacks_one & valid
        for index, name in enumerate(self._info_columns):
            faults[f"info/{name}"] = ~grid["has_info"][..., index] & valid
            is_finite = grid["info"][..., index].isfinite() | ~grid["has_info"][..., index]
            faults[f"a NaN or infinite `info[{name!r}]`"] = ~is_finite & valid
        return faults

    def unpacked(self, packed: Array) -> dict[str, Array]:
        """Name the parts of what `summarize` returned for the host. Other axes may be in front."""
        numbers, stop = {}, 0
        for name, shape in self._shapes.items():
            part = packed[..., stop : (stop := stop + math.prod(shape))]
            numbers[name] = part.reshape((*packed.shape[:-1], *shape))
        return numbers

    def stats_in(self, numbers: dict[str, Array]) -> RolloutStats:
        return self._stats.read(numbers, self.envs.num_envs)

    def has_fault(self, numbers: dict[str, Array]) -> Array:
        places = [each for name, each in numbers.items() if name.startswith(_FAULT)]
        return np.asarray(np.min(places, 0) < numbers["size"])

    def raise_first_fault(self, numbers: dict[str, Array]) -> None:
        """A NaN spreads to all that follows it, so only the earliest fault shows the cause."""
        places = {k.removeprefix(_FAULT): v for k, v in numbers.items() if k.startswith(_FAULT)}
        fault = min(places, key=lambda name: int(places[name]))
        if not self.has_fault(numbers):
            return
        if fault.startswith("info/"):
            raise missing_column(fault.removeprefix("info/"), (), self._name)
        env = int(places[fault]) % self.envs.num_envs
        place = f"env {env}" + (f" of runner {self._index}" if self._index else "")
        error = NonFiniteError if "NaN" in fault else InputError
        raise error(f"The env `{self._name}` gave {fault} ({place}).")

    def snapshot(self) -> dict[str, Any]:
        envs = None if self.envs.was_interrupted else self.envs.snapshot()
        own = saved_copy({"carried": self.carried, "so_far": self._so_far})
        return {"kind": self.envs.kind, "envs": envs, "tensors": own}

    def restore(
        self, snapshot: dict[str, Any] | None, seed: int, iteration: int, level: int = 0
    ) -> int:
        """Go on with the saved episodes. Returns how many had to be restarted instead."""
        self.start(seed, iteration)
        if snapshot is None or snapshot["kind"] != self.envs.kind or snapshot["envs"] is None:
            return self.envs.num_envs
        saved = tree_map(torch.tensor, snapshot["tensors"])
        if not (fits(self.carried, saved["carried"]) and self.envs.restore(snapshot["envs"])):
            return self.envs.num_envs
        assign(self.carried, saved["carried"])
        for name in self._so_far.keys() & saved["so_far"].keys():  # `info_metrics` may have changed
            self._so_far[name].copy_(saved["so_far"][name])
        return 0


def _without_unused(tail: Tensor, tail_obs: Features) -> tuple[Tensor, Features]:
    """Drop the rows of `tail_obs` that no step needs, which spares the critic most of its work."""
    has_tail = tail >= 0
    used = has_tail.flatten().nonzero().squeeze(1)
    numbered = (has_tail.flatten().cumsum(0).view(tail.shape) - 1).where(has_tail, -1)
    return numbered, {key: part.index_select(0, used) for key, part in tail_obs.items()}
