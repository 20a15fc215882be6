"""Silences MuJoCo's warnings about deprecated attributes in Gymnasium's own models."""

import contextlib
from collections.abc import Iterator

from gymnasium.envs.registration import EnvSpec

from rollcast.errors import notices


@contextlib.contextmanager
def quiet_model_compiler(spec: EnvSpec) -> Iterator[None]:
    if not str(spec.entry_point).startswith("gymnasium.envs.mujoco."):
        yield
        return
    import mujoco

    def report(message: str) -> None:
        if "is deprecated" not in message:
            notices.warning("MuJoCo: %s", message)

    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(report)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)
