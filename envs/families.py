"""Registers the `ALE/` and `dm_control/` env ids on demand, by importing their packages."""

import ctypes.util
import functools
import importlib
import importlib.util
import os
import sys

from rollcast.errors import missing_extra

_PACKAGES = {
    "ALE": (["ale_py"], "atari"),
    "dm_control": (["dm_control", "shimmy"], "dmc"),
}


def is_known(env_id: str) -> bool:
    family, slash, _ = env_id.partition("/")
    return bool(slash) and family in _PACKAGES and ":" not in env_id


def register(env_id: str) -> None:
    packages, extra = _PACKAGES[env_id.partition("/")[0]]
    if extra == "dmc":
        choose_renderer()
    for package in packages:
        if not importlib.util.find_spec(package):
            raise missing_extra(f"`{env_id}`", extra)
        importlib.import_module(package)


@functools.cache
def choose_renderer() -> None:
    """With no screen, have MuJoCo draw with OSMesa. It decides once, when it is imported."""
    has_screen = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    if not has_screen and "MUJOCO_GL" not in os.environ and ctypes.util.find_library("OSMesa"):
        os.environ["MUJOCO_GL"] = "osmesa"
    # With a thread of its own, dm_control prints a traceback at exit.
    os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")
