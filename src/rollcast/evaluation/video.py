"""Record one greedy episode."""

import contextlib
import importlib.util
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.envs.recipe import Env, EnvRecipe
from rollcast.envs.wrappers import render_frame
from rollcast.errors import InputError, missing_extra
from rollcast.evaluation.episodes import EnvEpisode, check_fits, own_generators
from rollcast.policy.policy import Episode, Policy
from rollcast.storage import atomic
from rollcast.storage.locations import is_url

_FORMATS = (".mp4", ".gif")
_MIN_SIDE = 256  # video players blur a smaller picture


def check(recipe: EnvRecipe) -> None:
    """Check that the env can be recorded, so that training does not fail on it later."""
    _require_extra()
    with contextlib.closing(recipe.make(render_mode="rgb_array")) as env:
        env.reset(seed=0)
        render_frame(env, recipe.name)


def record(policy: Policy, recipe: EnvRecipe, seed: int, file: Path, target: Any = None) -> None:
    if file.suffix.lower() not in _FORMATS or is_url(file):
        raise InputError(f"A video is a local {' or '.join(_FORMATS)} file, and {file} is not.")
    if file.exists():
        raise InputError(f"{file} exists already. Choose another name for the video.")
    _require_extra()
    import imageio.v2 as imageio

    with (
        own_generators(seed),
        contextlib.closing(recipe.make(render_mode="rgb_array")) as env,
        tempfile.TemporaryDirectory() as scratch,  # imageio needs the file's real suffix
    ):
        check_fits(policy, env)
        rate = env.metadata.get("render_fps") or 30
        rate /= 1 if recipe.settings.is_atari else recipe.settings.frame_skip or 1
        options: dict[str, Any] = {"duration": 1000 / rate, "loop": 0}
        if file.suffix.lower() == ".mp4":
            options = {"fps": rate, "macro_block_size": 1}
        env_episode = EnvEpisode(env, recipe, seed, policy.actor.reader_spec)
        written = Path(scratch, file.name)
        with imageio.get_writer(written, **options) as writer:
            for frame in _frames(env_episode, policy.start_episode(target), env):
                writer.append_data(frame)
        try:
            with atomic.new_file(file) as draft:
                shutil.copyfile(written, draft)
        except OSError as error:
            raise InputError(f"Cannot write {file}: {error.strerror}.") from None


def _require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise missing_extra("A video", "video")


def _frames(env_episode: EnvEpisode, episode: Episode, env: Env) -> Iterator[Any]:
    while True:
        frame = render_frame(env, env_episode.name)
        zoom = max(_MIN_SIDE // max(frame.shape[:2]), 1)
        frame = frame.repeat(zoom, 0).repeat(zoom, 1)
        yield np.pad(frame, [(0, side % 2) for side in (*frame.shape[:2], 0)], "edge")  # for H.264
        if env_episode.is_over:
            return
        env_episode.step(env_episode.action_from(episode))
