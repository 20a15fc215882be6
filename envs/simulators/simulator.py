"""One open simulator, with the same few methods whichever library it is from."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rollcast.envs import signatures
from rollcast.envs.simulators import conventions, state
from rollcast.envs.simulators.conventions import attribute
from rollcast.envs.simulators.steps import FINAL_KEYS, Stepped, as_tensors
from rollcast.envs.watchdog import watched
from rollcast.errors import InputError
from rollcast.preprocessing.action_spaces import action_parts, nest
from rollcast.preprocessing.masks import MASK_KEY, MASK_METHOD
from rollcast.preprocessing.observations import leaves, part_at


class Simulator:
    """Its `observations` and `info` are the latest, and may be the env's own buffers."""

    observations: Any
    info: Mapping[Any, Any]

    def __init__(self, env: Any, name: str, generators: state.Generators, seed: int) -> None:
        self.env, self.name, self._generators = env, name, generators
        if not isinstance(count := attribute(env, "num_envs"), int | np.integer) or count < 1:
            raise InputError(f"`{name}` should have the number of its envs as `num_envs`.")
        self.num_envs, self._is_rsl_rl = int(count), conventions.is_rsl_rl(env)
        self.resets_in_next_step = conventions.resets_in_next_step(env, name)
        self.is_functional = conventions.has_base(type(self._inner), "FunctionalJaxVectorEnv")
        self.has_reset, self.has_stepped = hasattr(env, "reset"), False
        self._generators.seed(seed)
        self._reset(seed)
        # Without a `reset`, only these show the first episodes after the state was put back.
        self._first = None if self.has_reset else tree_map(torch.clone, self.observations)
        first = tree_leaves(self.observations)
        if not first or any(part.shape[:1] != (count,) for part in first):
            shapes = tree_map(lambda part: list(part.shape), self.observations)
            raise InputError(
                f"`{name}` has {count} envs, so its observations should have a row for each, "
                f"and their shape is {shapes}."
            )
        self.device: torch.device = first[0].device
        self.observation_space, self.action_space = conventions.single_spaces(
            env, self.num_envs, self.observations, name
        )
        self.can_save = state.can_save(env)

    @property
    def _inner(self) -> Any:
        return conventions.layers(self.env)[-1]

    @watched
    def reset(self, seed: int) -> None:
        """Begin an episode in every env."""
        self._generators.seed(seed)
        if self.has_reset:
            self._reset(seed)
        elif self.has_stepped:
            self._time_out(seed)
        else:
            self.observations = self._first

    def _reset(self, seed: int) -> None:
        with self._generators.active():
            raw, self.info = self._reset_env(seed)
        self.observations = as_tensors(raw, f"The observations of `{self.name}`")
        while isinstance(raw, Mapping | tuple) and len(raw):
            raw = next(iter(raw.values() if isinstance(raw, Mapping) else raw))
        # It gets its actions as the kind of arrays that it gives.
        self._library = torch if isinstance(raw, Tensor) else np
        if hasattr(raw, "__array_namespace__"):
            self._library = raw.__array_namespace__()
        if self.is_functional:  # its `reset` forgets this, and would reset those envs again
            self._inner.prev_done &= False

    def _reset_env(self, seed: int) -> tuple[Any, Any]:
        env = self.env
        takes_seed = self.has_reset and signatures.takes(env.reset, "seed")
        if not takes_seed:
            self._call_seed(seed)
        result = (env.reset(seed=seed) if takes_seed else env.reset()) if self.has_reset else None
        if self._is_rsl_rl and result is None:
            result = env.get_observations()
        if isinstance(result, tuple) and len(result) == 2:
            return result[0], result[1] if isinstance(result[1], Mapping) else {}
        if not self._is_rsl_rl:
            raise InputError(f"`reset` of `{self.name}` should return (observations, info).")
        return result, {}

    def _call_seed(self, seed: int) -> None:
        if callable(method := getattr(self.env, "seed", None)):
            method(seed)

    def _time_out(self, seed: int) -> None:
        """rsl_rl's envs need have no `reset`, but they let their episodes' ages be written."""
        with self._generators.active():
            self._call_seed(seed)
        limit = int(torch.as_tensor(getattr(self.env, "max_episode_length", 0)).max())
        for attempt in range(limit + 2):
            if (ages := getattr(self.env, "episode_length_buf", None)) is not None:
                ages[:] = limit - 1 + attempt % 2  # some time out at the limit, some past it
            if self.step(self.idle_actions()).ended.all():
                return
        raise InputError(
            f"`{self.name}` cannot begin new episodes. Give it a `reset()`, or have it end those "
            "whose `episode_length_buf` has reached `max_episode_length`."
        )

    @watched
    def step(self, actions: Any) -> Stepped:
        """`actions` are tensors on any device, in the space's dicts and tuples."""
        space = self.action_space
        parts = [self._own(part_at(actions, place), leaf) for place, leaf in leaves(space).items()]
        with self._generators.active():
            result = self.env.step(nest(space, parts))
        step = Stepped.of(result, self.num_envs, self._is_rsl_rl, self.name)
        self.observations, self.info, self.has_stepped = step.observations, step.info, True
        if self.resets_in_next_step and (
            key := next(filter(step.info.keys().__contains__, FINAL_KEYS), None)
        ):
            raise InputError(
                f"`{self.name}` gives `info[{key!r}]`, so it resets in the step that ends an "
                'episode. Set its `metadata["autoreset_mode"]` to `AutoresetMode.SAME_STEP`.'
            )
        return step

    def _own(self, actions: Tensor, space: Any) -> Any:
        """Return a copy, since the env may write to it or keep it."""
        if self._library is np:
            return actions.numpy(force=True).astype(space.dtype)
        own = actions.to(self.device, copy=True, memory_format=torch.contiguous_format)
        return own if self._library is torch else self._library.from_dlpack(own)

    def mask(self, source: str) -> Any:
        """Return the present masks from `info` or from the env's method, or None if it has none."""
        mask = self.info.get(MASK_KEY) if source == "info" else None
        if source == "method" and (method := attribute(self.env, MASK_METHOD)):
            with self._generators.active():
                mask = method()
        return None if mask is None else as_tensors(mask, f"The action masks of `{self.name}`")

    def idle_actions(self) -> Any:
        """Return, on the host, actions for envs that nobody plays: zeros, or the first legal."""
        parts, count = action_parts(self.action_space), self.num_envs
        is_dict, shape = (
            isinstance(self.observations, dict),
            (count, sum(sum(p.sizes) for p in parts)),
        )
        masks = [self.observations.get(MASK_KEY) if is_dict else None]
        masks += map(self.mask, ("info", "method")) if shape[1] else ()
        fitting = (each.cpu() for each in masks if isinstance(each, Tensor) and each.shape == shape)
        legal: Any = next(fitting, None)
        values, stop = [], 0
        for part in parts:
            own = np.tile(part.starts, (count, 1))
            if part.is_continuous:
                own = own.clip(part.space.low.ravel(), part.space.high.ravel())
            for column, size in enumerate(part.sizes if legal is not None else ()):
                own[:, column] += legal[:, stop : (stop := stop + size)].numpy().argmax(1)
            kind = torch.float32 if part.is_continuous else torch.int64
            values.append(torch.tensor(own, dtype=kind).reshape(count, *part.space.shape))
        return nest(self.action_space, values)

    def render(self) -> Any:
        """Return the first env's picture."""
        with self._generators.active():
            frame = self.env.render() if hasattr(self.env, "render") else None
        frame = frame[0] if isinstance(frame, tuple | list) else frame
        if frame is None:
            return None
        frame = as_tensors(frame, f"The pictures of `{self.name}`")
        return (frame[0] if frame.ndim == 4 else frame).numpy(force=True).copy()

    def state(self) -> dict[str, Any]:
        """Return all that its later steps depend on. Call it only if it `can_save`."""
        with self._generators.active():
            env = state.state_of(self.env, self.name)
        own = {"device": self.device.type, "has_stepped": self.has_stepped}
        return {"env": env, "generators": self._generators.state(), **own}

    def restore(self, saved: dict[str, Any]) -> None:
        with self._generators.active():
            state.load_state(self.env, saved["env"], self.device)
        self._generators.restore(saved["generators"])
        self.has_stepped = saved["has_stepped"]

    def close(self) -> None:
        if callable(close := getattr(self.env, "close", None)):
            close()
