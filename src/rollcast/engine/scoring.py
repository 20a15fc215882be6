"""Decide which of a trial's scores compare: those of the same task, measured in the same way."""

import ast
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from rollcast.engine.state import Progress
from rollcast.envs.recipe import EnvRecipe
from rollcast.settings import redaction, references, source_files, user_code
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.sections import EnvironmentSettings
from rollcast.storage import migrations, trees
from rollcast.storage.checkpoints import Checkpoint

_ENV = [name for name in EnvironmentSettings.names() if name not in ("python_path", "info_metrics")]
_PLAYERS = ["policies", "policy_mapping", "policy_mapping_fn", "policies_to_train"]
_TRAINING_EPISODES = ["task_weights", "curriculum", "metrics_num_episodes_for_smoothing"]
_EVALUATION = ["evaluation_config", "evaluation_duration", "evaluation_duration_unit"]


class ScoreBasis:
    """Gives a checkpoint its `scored_on`, which is equal for checkpoints whose scores compare."""

    def __init__(self, settings: AlgorithmSettings, recipe_of: Callable[[Any], EnvRecipe]) -> None:
        stored = user_code.storable(settings)
        self._recipe = recipe_of(settings) if settings.env else None
        task = _task(stored, None)
        self.env = {
            "registration": self._recipe.registration() if self._recipe else None,
            "code": _hash_of_code(task, settings.python_path),
            "evaluation_code": _hash_of_code(_measure(stored, True), settings.python_path),
        }
        """What the settings do not say of the task. A policy stores it, as `trained_with.env`."""
        self._earlier: dict[str, str] = {}
        self._latest: tuple[AlgorithmSettings | None, str] = (None, "")  # each save asks again

    def of(self, settings: AlgorithmSettings) -> str:
        known, basis = self._latest
        if settings is not known:
            basis = _basis(user_code.storable(settings), settings.evaluates, self.env)
            self._latest = settings, basis
        return self._earlier.get(basis, basis)

    def resume(self, checkpoint: Checkpoint, settings: AlgorithmSettings) -> tuple[Progress, bool]:
        """Return a checkpoint's progress without the scores that no longer hold, and whether
        training plays the same task as it did."""
        saved = settings.defaults() | checkpoint.settings
        env = checkpoint.policy["trained_with"].get("env", self.env)  # version 2 does not store it
        if self._recipe and env["registration"] and saved["env"] == settings.env:
            self._recipe.compare_registration(env["registration"], "The checkpoint")
        evaluates = settings.model_copy(update=checkpoint.settings).evaluates
        # An earlier release hashed the same settings in another way. Its scores still compare,
        # unless they are of other episodes: were those easier, the old best would stay for ever.
        self._earlier = {_basis(saved, evaluates, env): checkpoint.progress["scored_on"]}
        if evaluates and migrations.evaluated_in_one_stream(checkpoint.policy):
            self._earlier = {}
        before, now = _task(saved, env), _task(user_code.storable(settings), self.env)
        progress, is_same_task = Progress(**checkpoint.progress), _hash(before) == _hash(now)
        if self.of(settings) != progress.scored_on:
            progress.episode_return = progress.score = None
        if not is_same_task:
            progress.training_return = None
        return progress, is_same_task


def _basis(stored: dict[str, Any], evaluates: bool, env: dict[str, Any]) -> str:
    code = env["evaluation_code"] if evaluates else None
    return _hash([_task(stored, env), _measure(stored, evaluates), code])


def _task(stored: dict[str, Any], env: dict[str, Any] | None) -> dict[str, Any]:
    """Return what decides the episodes of training, apart from the policy that learns."""
    task = {key: stored.get(key) for key in (*_ENV, *_PLAYERS)}
    task["teams"] = (stored.get("self_play") or {}).get("teams", "no self-play")
    if env:
        task |= {"registration": env["registration"], "code": env["code"]}
        if not stored["frame_skip"]:  # restating the env's own limit changes nothing
            own_limit = (env["registration"] or {}).get("max_episode_steps")
            task["max_episode_steps"] = stored["max_episode_steps"] or own_limit
    return task


def _measure(stored: dict[str, Any], evaluates: bool) -> dict[str, Any]:
    measure = {key: stored.get(key) for key in (_EVALUATION if evaluates else _TRAINING_EPISODES)}
    if evaluates:
        target = stored.get("target_return")
        measure["target_return"] = target[0] if isinstance(target, list) else target
        measure["opponent"] = (stored.get("self_play") or {}).get("evaluation_opponent")
    return measure


def _hash_of_code(values: Any, python_path: Sequence[str]) -> str:
    """Hash the syntax, so that a comment or a move to another folder changes nothing."""
    files = references.files_behind(values, python_path)
    return _hash([ast.unparse(source_files.syntax_of(file)) for file in files])


def _hash(values: Any) -> str:
    tree, arrays = trees.split(redaction.redacted(values))
    return _digest(json.dumps([tree, [each.tolist() for each in arrays.values()]], sort_keys=True))


def hash_of_env_settings(settings: AlgorithmSettings) -> str:
    """Hash the training env's settings. Checkpoints store this, so its form is fixed."""
    stored = user_code.storable(settings)
    return _digest(json.dumps(trees.split([False, *(stored[key] for key in _ENV), [], {}])[0]))


def _digest(text: str) -> str:
    text = re.sub(r'"/[^"]*/([^"/]*\.py:)', r'"\1', text)  # code is the same in another folder
    return hashlib.sha256(text.encode()).hexdigest()[:12]
