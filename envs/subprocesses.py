"""One subprocess for each env.

They are fresh interpreters. Forking is unsafe beside Ray's threads, and `multiprocessing`'s
other start methods run the user's main script again.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.replayable import ReplayableEnv
from rollcast.envs.vector import SeparateEnvs
from rollcast.errors import InputError
from rollcast.preprocessing.spec import PolicySpec


class SubprocessEnvs(SeparateEnvs):
    def __init__(
        self, recipe: EnvRecipe, spec: PolicySpec, num_envs: int, worker_index: int
    ) -> None:
        super().__init__(num_envs)
        self._name = recipe.name
        self._workers: list[tuple[subprocess.Popen[bytes], Connection]] = []
        try:
            for index in range(num_envs):
                ours, theirs = multiprocessing.Pipe()
                with theirs:
                    # -P: a file in the working folder must not shadow a module, as -m would let it.
                    command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
                    process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
                self._workers.append((process, ours))
                ours.send(sys.path)
                ours.send_bytes(cloudpickle.dumps((recipe, spec, worker_index, index)))
            self._answers()
        except BaseException:
            self.close()
            raise

    def _call(self, method: str, *arguments: Iterable[Any]) -> list[Any]:
        for (_, pipe), *row in zip(self._workers, *arguments, strict=True):
            with contextlib.suppress(ConnectionError):  # reported when its answer is missing
                pipe.send((method, row))
        return self._answers()

    def _answers(self) -> list[Any]:
        answers = []
        for index, (process, pipe) in enumerate(self._workers):
            try:
                failure, answer = pipe.recv()
            except (EOFError, ConnectionError):
                raise RuntimeError(
                    f"The subprocess of env {index} of `{self._name}` died with exit code "
                    f"{process.wait()}."
                ) from None
            if failure:
                raise failure(answer)
            answers.append(answer)
        return answers

    def close(self) -> None:
        for _, pipe in self._workers:
            pipe.close()
        for process, _ in self._workers:
            try:
                process.wait(timeout=2)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the owner still needs a snapshot
    sys.path[:] = pipe.recv()
    try:
        env = ReplayableEnv(*pipe.recv())
        pipe.send((None, None))
        with contextlib.closing(env):
            while (request := _next_request(pipe)) is not None:
                method, arguments = request
                pipe.send((None, getattr(env, method)(*arguments)))
    except InputError as error:
        pipe.send((InputError, str(error)))
    except Exception:
        pipe.send((RuntimeError, f"In env subprocess {os.getpid()}:\n{traceback.format_exc()}"))


def _next_request(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):  # the owner closed the pipe, or died
        return None


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        _serve(Connection(int(sys.argv[1])))
