"""Settings for tasks, which are variants of one env, and for their mix and curriculum."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rollcast.settings.base import Items, Number, Positive, PositiveInt, Settings

# Names appear in the keys of metrics, where "/" is the separator.
Name = Annotated[str, Field(pattern=r"^[\w.\-]+$")]


class Task(Settings):
    name: Name | None = None
    """The task's name in metrics. By default, its index in the list."""
    env_config: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the env in this task. They override the same keys of the main `env_config`."""
    max_episode_steps: PositiveInt | None = None
    """The time limit in this task. It overrides the main `max_episode_steps`."""


def names_of(tasks: list[Task]) -> list[str]:
    return [task.name or str(index) for index, task in enumerate(tasks)]


def _distinct(tasks: list[Task]) -> list[Task]:
    names = names_of(tasks)
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two tasks are called `{name}`.")
    return tasks


Tasks = Annotated[Items[Task], AfterValidator(_distinct)]


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


class Curriculum(Settings):
    threshold: Annotated[Items[Number], BeforeValidator(_as_list)]
    """The mean return on the newest task that unlocks the next. A list gives one per unlock."""

    def threshold_at(self, level: int) -> float:
        return self.threshold[level if len(self.threshold) > 1 else 0]


class TaskMixSettings(Settings):
    task_weights: Items[Positive] | None = None
    """How often each of `tasks` starts an episode, relative to the others. By default, equally."""
    curriculum: Curriculum | None = None
    """Train on the first of `tasks` only, and add the next whenever a `threshold` is reached."""

    @model_validator(mode="after")
    def _mix_fits_the_tasks(self) -> Self:
        count = self._task_count
        if self.task_weights is not None and (not count or len(self.task_weights) != count):
            raise ValueError(
                f"`task_weights` has {len(self.task_weights)} weights, but there are {count} "
                "`tasks`."
            )
        if self.curriculum and count < 2:
            raise ValueError(f"`curriculum` needs at least two `tasks`, and there are {count}.")
        if self.curriculum and len(self.curriculum.threshold) not in (1, count - 1):
            raise ValueError(
                f"`curriculum.threshold` has {len(self.curriculum.threshold)} values, but "
                f"{count} `tasks` need one, or {count - 1}."
            )
        return self

    @property
    def _task_count(self) -> int:
        return len(dict(self)["tasks"])

    def task_probabilities(self, level: int) -> list[float]:
        """Return each task's probability. `level` is the index of the newest unlocked task."""
        weights = self.task_weights or [1.0] * self._task_count
        if self.curriculum:
            weights = [weight if index <= level else 0.0 for index, weight in enumerate(weights)]
        return [weight / sum(weights) for weight in weights]
