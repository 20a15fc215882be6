"""What every algorithm's settings have in common."""

import abc
import copy
import math
import pkgutil
import secrets
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import model_validator

from rollcast.settings import sections, spellings
from rollcast.settings.compiler import missing_requirement, require_compiler
from rollcast.settings.model import FIRST_WEIGHTS

Clock = Literal["env_steps", "updates"]
KeyPaths = tuple[tuple[str, ...], ...]  # each the keys down to a setting, where "*" is any key


class Gpus(NamedTuple):
    """The share of a GPU of each learner, and of each env runner."""

    learner: float = 0.0
    runner: float = 0.0


class AlgorithmSettings(
    # pydantic lists the last base's fields first, and files follow that order.
    sections.DebuggingSettings,
    sections.CallbackSettings,
    sections.EvaluationSettings,
    sections.ResourceSettings,
    sections.LearnerSettings,
    sections.EnvironmentSettings,
):
    clock: ClassVar[Clock]
    """The unit of progress, in which schedulers and `changes` count."""
    aliases: ClassVar[spellings.Aliases] = {}
    """RLlib's other names for some settings."""
    fixed: ClassVar[dict[str, object]] = spellings.FIXED
    """RLlib's switches that can have only one value here."""
    own_sections: ClassVar[dict[str, list[str]]] = {}
    """The algorithm's keys that belong in another section than `training`, by section."""
    merged_keys: ClassVar[tuple[str, ...]] = ("env_config", "model", "evaluation_config")
    """Dicts that an `AlgorithmConfig` updates key by key, as in RLlib, and does not replace."""
    checked_on_build: ClassVar[tuple[str, ...]] = ()
    """The `training` keys that only building the model can check, so a sweep tries each value."""
    code_keys: ClassVar[KeyPaths] = (("env",), ("model", "custom_encoder"), ("callbacks",))
    """The settings that name the user's code, with one reference or a list of them."""
    policy_keys: ClassVar[KeyPaths] = ()
    """The settings that hold the path of a saved policy."""
    consent_keys: ClassVar[KeyPaths] = ()
    """The `allow_code` settings, which allow those policies' code to be imported."""
    start_keys: ClassVar[KeyPaths] = (
        ("normalizer_warmup_steps",),
        ("initial_alpha",),
        *(("model", name) for name in FIRST_WEIGHTS),
    )
    """The settings that only act when a run starts, which a resume cannot change."""
    rllib_config_builder: ClassVar[str]
    """The function behind `rllib_config`, as "module:name"."""
    _auto_gpus: Gpus = Gpus()  # no setting, so that a saved run asks for no GPU that is gone

    @classmethod
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        return spellings.resolve_aliases(values, cls.aliases, cls.fixed)

    @classmethod
    def own_spelling(cls, key: str) -> str:
        """Return Rollcast's name for a key that may be one of RLlib's aliases."""
        return cls.aliases[key][0] if key in cls.aliases else key

    @property
    def rllib_values(self) -> dict[str, Any]:
        """The keys that are no fields here, and are passed on to one of RLlib's own algorithms."""
        return dict(self.model_extra or {})

    @property
    def runs_on_rllib(self) -> bool:
        """Whether RLlib's own algorithm trains, with its own env runners and learners."""
        return bool(self.rllib_values)

    @property
    def has_rllib_hooks(self) -> bool:
        """Whether the user's code gets RLlib's objects, such as the algorithm or its config."""
        return bool(self.callbacks)

    @property
    def gpus(self) -> Gpus:
        """The shares in use. `auto` is 0 until `with_gpus` says otherwise."""
        given = (self.num_gpus_per_learner, getattr(self, "num_gpus_per_env_runner", 0.0))
        pairs = zip(given, self._auto_gpus, strict=True)
        return Gpus(*(chosen if isinstance(own, str) else own for own, chosen in pairs))

    def with_gpus(self, chosen: Gpus) -> Self:
        """Return a copy in which `auto` stands for these shares."""
        settings = self.model_copy()
        settings._auto_gpus = chosen
        return settings

    def replace(self, **changes: Any) -> Self:
        return super().replace(**changes).with_gpus(self._auto_gpus)

    @property
    def needs_ray(self) -> bool:
        workers = ("num_learners", "num_env_runners", "evaluation_num_env_runners")
        return self.runs_on_rllib or any(getattr(self, name, 0) for name in workers)

    def rllib_config(self) -> Any:
        """Return RLlib's `AlgorithmConfig` for settings that run on RLlib. This imports Ray."""
        return pkgutil.resolve_name(self.rllib_config_builder)(self)

    def as_dict(self) -> dict[str, Any]:
        # pydantic would turn RLlib's dataclasses into dicts.
        own = self.model_dump(by_alias=True, serialize_as_any=True, exclude=set(self.rllib_values))
        return own | copy.deepcopy(self.rllib_values)

    @property
    @abc.abstractmethod
    def iteration_length(self) -> int:
        """How far one iteration advances the `clock`."""

    @model_validator(mode="after")
    def _evaluation_meets_every_task(self) -> Self:
        count = len(self.evaluation_config.tasks or self.tasks)
        if self.evaluation_duration < count:
            raise ValueError(
                f"`evaluation_duration` ({self.evaluation_duration}) is too short to play each of "
                f"the {count} tasks."
            )
        return self

    @property
    def evaluates(self) -> bool:
        """Whether the score of the weights comes from evaluation."""
        return self.evaluation_interval is not None

    @property
    def estimates_return(self) -> bool:
        """Whether an evaluation estimates the return from a dataset, and plays no episode."""
        return False

    @property
    def batches_per_iteration(self) -> int:
        """How often an iteration samples and then learns."""
        return 1

    @property
    def may_freeze_weights(self) -> bool:
        """Whether some of the networks' weights may only be read, and so need no optimiser."""
        return bool(getattr(getattr(self, "model", None), "custom_encoder", None))

    def batch_size(self) -> tuple[str, int, int]:
        """Return the key that sets it, the steps in a learner's batch, and those in one update."""
        key = "train_batch_size_per_learner"
        return key, getattr(self, key, 0), getattr(self, key, 0)

    @property
    def rows_per_update(self) -> int:
        """How many steps a learner usually passes through the network at once."""
        return self.batch_size()[2]

    def run_length(self, limits: dict[str, float]) -> int | None:
        """Return the env steps at which the `stop` limits end the run, if they say."""
        return int(limits["env_steps"]) if "env_steps" in limits else None

    @property
    def updates_to_repay_compiling(self) -> float:
        """The number of updates after which compiling has saved time on a CPU.

        It is infinite where a user's code is in the step, since that may not be traceable.
        """
        return math.inf

    def check_can_compile(self) -> None:
        if self.compile is True and not self.gpus.learner:
            require_compiler()

    def first_compiled_update(self) -> float:
        """Return how many updates take the plain step, which is infinite if none is compiled.

        The two steps round differently, so this never depends on how long the run is meant to be.
        """
        if isinstance(self.compile, bool):
            return 0 if self.compile else math.inf
        due, has_gpu = self.updates_to_repay_compiling, bool(self.gpus.learner)
        if math.isinf(due) or (not has_gpu and missing_requirement()):
            return math.inf
        if self.compile != "auto":
            return self.compile
        return 0 if has_gpu else due

    @property
    def steps_per_iteration(self) -> int:
        return self.iteration_length

    def resolved(self, run_length: int | None = None) -> Self:
        """Fill in the seed and the schedules' lengths. `run_length` is `stop.env_steps`."""
        seed = secrets.randbits(31) if self.seed is None else self.seed
        return self.model_copy(update={"seed": seed})

    @property
    def run_seed(self) -> int:
        assert self.seed is not None, "settings are resolved before they are used"
        return self.seed

    def training_env(self) -> sections.EnvironmentSettings:
        names = sections.EnvironmentSettings.names()
        return sections.EnvironmentSettings(**{name: getattr(self, name) for name in names})

    def evaluation_env(self) -> sections.EnvironmentSettings:
        return self.evaluation_config.laid_over(self.training_env())


class DatasetAlgorithmSettings(AlgorithmSettings):
    """The base for an algorithm that learns a policy from a dataset, and needs no env."""

    clock: ClassVar[Clock] = "updates"

    @model_validator(mode="after")
    def _what_needs_an_env_has_one(self) -> Self:
        names = [*sections.EnvironmentSettings.names(), *sections.EvaluationSettings.names()]
        for name in names if self.env is None else ():
            if name not in ("python_path", "evaluation_interval") and not self.is_default(name):
                raise ValueError(f"`{name}` has no effect without an `env`.")
        return self

    @property
    def evaluates(self) -> bool:
        return True

    @property
    def estimates_return(self) -> bool:
        return self.env is None
