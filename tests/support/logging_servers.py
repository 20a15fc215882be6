"""A server with a log in this process, for a small policy that has not been trained."""

import contextlib

import numpy as np
import pyarrow.parquet as pq
from fastapi.testclient import TestClient

from recordings import opened
from rollcast.policy.documents import read_policy
from rollcast.serving.app import RequestLimits, build_app
from rollcast.serving.handlers import CHECKPOINT, Acting
from rollcast.serving.served_policy import ServedPolicy
from servers import wait_until


class Server:
    def __init__(self, path, folder, random_actions=0.0, token=None):
        document = read_policy(path) | {CHECKPOINT: "first"}
        self.served = ServedPolicy(document, acting=Acting.of(random_actions, str(folder)))
        app = build_app(self.served, RequestLimits.of(1, token))
        self.log, self._stack = app.state.log, contextlib.ExitStack()
        self.client = self._stack.enter_context(TestClient(app))

    def post(self, route, **body):
        answer = self.client.post(route, json=body)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def act(self, mark, episode_id="e", **fields):
        """The observation is of three numbers, which `mark` makes recognisable."""
        return self.post("/act", observation=[mark, 0, 0], episode_id=episode_id, **fields)

    def feedback(self, **fields):
        return self.post("/feedback", **fields)

    def settle(self):
        """Wait until all that was sent has been written, and the writer has noted that."""
        note = self.log._files._note
        wait_until(lambda: not self.log.waiting and not int(note.read_text().split()[0]), 10)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()


def decisions_in(folder):
    return pq.read_table(folder / "decisions").sort_by("time").to_pydict()


def steps_in(folder, **options):
    """Each episode as pairs of an observation's mark and a reward, and then how it ends."""
    episodes = opened(folder, **options).policies["default_policy"]
    summary, found = episodes.summary, []
    for index in range(len(episodes)):
        steps, ending = episodes[index], "truncated" if summary.is_ended[index] else "open"
        pairs = np.c_[steps.observations[:, 0], steps.rewards].tolist()
        found.append([*map(tuple, pairs), "terminated" if summary.terminated[index] else ending])
    return found
