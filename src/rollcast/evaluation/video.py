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
from rollcast.envs.wrappers import picture_of
from rollcast.errors import InputError, missing_extra
from rollcast.evaluation.episodes import EnvEpisode, check_fits
from rollcast.policy.policy import Episode, Policy
from rollcast.storage import atomic
from rollcast.storage.locations import is_url

_FORMATS = (".mp4", ".gif")
_LEAST_SIDE = 256  # players blur a smaller picture


def check(recipe: EnvRecipe) -> None:
    """Refuse now what would stop a recording later."""
    _require_extra()
    with contextlib.closing(recipe.make(render_mode="rgb_array")) as env:
        env.reset(seed=0)
        picture_of(env, recipe.name)


def record(policy: Policy, recipe: EnvRecipe, seed: int, file: Path, target: Any = None) -> None:
    if file.suffix.lower() not in _FORMATS or is_url(file):
        raise InputError(f"A video is a local {' or '.join(_FORMATS)} file, and {file} is not.")
    if file.exists():
        raise InputError(f"{file} exists already. Choose another name for the video.")
    _require_extra()
    import imageio.v2 as imageio

    with (
        contextlib.closing(recipe.make(render_mode="rgb_array")) as env,
        tempfile.TemporaryDirectory() as scratch,  # the writer goes by a suffix, which drafts lack
    ):
        check_fits(policy, env)
        rate = env.metadata.get("render_fps") or 30
        rate /= 1 if recipe.settings.is_atari else recipe.settings.frame_skip or 1
        options: dict[str, Any] = {"duration": 1000 / rate, "loop": 0}
        if file.suffix.lower() == ".mp4":
            options = {"fps": rate, "macro_block_size": 1}
        game, written = (
            EnvEpisode(env, recipe, seed, policy.actor.reader_spec),
            Path(scratch, file.name),
        )
        with imageio.get_writer(written, **options) as writer:
            for frame in _frames(game, policy.start_episode(target), env):
                writer.append_data(frame)
        try:
            with atomic.new_file(file) as draft:
                shutil.copyfile(written, draft)
        except OSError as error:
            raise InputError(f"Cannot write {file}: {error.strerror}.") from None


def _require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise missing_extra("A video", "video")


def _frames(game: EnvEpisode, episode: Episode, env: Env) -> Iterator[Any]:
    while True:
        frame = picture_of(env, game.name)
        zoom = max(_LEAST_SIDE // max(frame.shape[:2]), 1)
        frame = frame.repeat(zoom, 0).repeat(zoom, 1)
        yield np.pad(frame, [(0, side % 2) for side in (*frame.shape[:2], 0)], "edge")  # for H.264
        if game.is_over:
            return
        game.step(game.ask(episode))
