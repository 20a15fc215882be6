"""What shared code needs to know about an algorithm. It imports neither Ray nor torch."""

import dataclasses
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from rollcast import metrics
from rollcast.errors import InputError
from rollcast.policy.kinds import POLICY_CLASSES
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.experiment import Experiment, Stop
from rollcast.settings.overrides import Overrides

if TYPE_CHECKING:
    from rollcast.engine.state import DriverState
    from rollcast.envs.recipe import EnvRecipe
    from rollcast.settings.sections import EnvironmentSettings

MakeRecipe = Callable[["EnvironmentSettings"], "EnvRecipe"]
Lines = dict[str, object]  # labels and values, for `rollcast inspect` to print


@dataclasses.dataclass(frozen=True)
class Metric:
    key: str
    label: str
    """What the progress display and the report call it."""
    needs: str = ""
    """The setting without which it is not reported, if there is one."""
    log_scale: bool = False


ESTIMATED = Metric(metrics.ESTIMATED_RETURN, "estimated return")
_HELD_OUT = Metric(metrics.HELD_OUT_LOSS, "held-out loss", "a `config.held_out_fraction` above 0")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlgorithmDescription:
    """Each algorithm's `description.py` holds one of these, as `DESCRIPTION`.

    Classes that need torch or Ray are given as "module:Class", and imported when they are used.
    The defaults suit an actor-critic that learns in an env. Subclass this to change a method.
    """

    name: str
    settings_class: type[AlgorithmSettings]
    """Its `clock` is the unit of progress, in which schedulers and `changes` count."""
    algorithm_class: str
    """The RLlib `Algorithm`."""
    state_class: str
    """The `DriverState`, which builds the networks and says how to build their trainers."""
    source: Literal["env", "dataset", "both"] = "env"
    """Where its experience comes from."""
    policy_kind: str = "actor_critic"
    """The `kind` that its saved policies record. `policy/kinds.py` says what opens each."""
    pack_class: str | None = None
    """The `Pack` in which its trials can train together, if there is one."""
    error_metrics: tuple[Metric, ...] = ()
    """Top-level metrics of its own, for which lower is better."""
    settings_from_data: tuple[str, ...] = ()
    """The settings that `resolve` fills in, and that can differ between a sweep's trials."""
    rllib_translation: str | None = None
    """The `Translation` of RLlib's experiment files for it, if RLlib has this algorithm."""

    def check_complete(self) -> None:
        """Refuse a user's subclass that leaves out a part that it must define."""

    def build_state(self, settings: Any, make_recipe: MakeRecipe) -> "DriverState":
        model: DriverState = pkgutil.resolve_name(self.state_class)(settings, make_recipe)
        return model

    @property
    def has_policy(self) -> bool:
        """Whether what it learns chooses actions."""
        return self.policy_kind in POLICY_CLASSES

    def resolve(self, settings: Any, stop: Stop) -> AlgorithmSettings:
        """Refuse an experiment that could never stop, and fill in what the settings leave open."""
        resolved: AlgorithmSettings = settings
        return resolved

    def why_no_update(self, settings: Any, env_steps: int) -> str | None:
        """Name the setting that keeps a run of this many env steps from making any update."""
        return None

    def metric_keys(self, settings: Any) -> list[str]:
        """What its trials are known to report, apart from evaluation, counters and `total_loss`."""
        return metrics.episode_keys(settings)

    def may_report(self, key: str) -> bool:
        """Whether a key that `metric_keys` lacks could still appear once a trial runs."""
        return key.startswith("learners/")

    def default_metric(self, has_env: bool) -> str | None:
        """What scores a trial that plays no episodes for a score. None if their return does."""
        return None

    def learning_curve(self, experiment: Experiment) -> Metric:
        """The metric that the report plots."""
        return Metric(metrics.TRAINING_RETURN, "training return")

    def summarize_policy(self, spec: dict[str, Any]) -> list[Lines]:
        """Describe a saved policy's network, in one block of lines or more."""
        if "policies" in spec:  # of several agents
            blocks: list[Lines] = [{}]
            for name, own in (spec["policies"] | spec["functions"]).items():
                agents = ", ".join(str(agent) for agent, its in spec["agents"] if its == name)
                lines = (
                    self.summarize_policy(own)[0] if isinstance(own, dict) else {"function": own}
                )
                blocks.append({"policy id": name, "agents": agents or "varying", **lines})
            return blocks
        model = spec["model"]
        layers = model["custom_encoder"] or f"{model['fcnet_hiddens']} {model['fcnet_activation']}"
        normalised = "yes" if spec["normalize_observations"] else "no"
        return [{"normalised": normalised, "layers": layers, **space_lines(spec)}]

    def rearranged(self, document: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
        """Return a saved policy with its categories in the order of `columns`, by policy id."""
        from rollcast.engine.reordering import actor_critics_for

        return actor_critics_for(document, columns)

    def evaluate_on_data(
        self,
        document: dict[str, Any],
        paths: list[str],
        overrides: Overrides,
        policy_id: str | None,
    ) -> dict[str, Any]:
        """Measure a saved model that is no policy on a dataset, for `rollcast evaluate --data`."""
        raise InputError(f"What {self.name} trains cannot be measured on a dataset.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ObjectiveDescription(AlgorithmDescription):
    """For an algorithm that is a loss on a shared loop. Its model also takes the loss's class."""

    objective_class: str | type | None = None

    def check_complete(self) -> None:
        if self.objective_class is None:
            raise InputError(f"{self.name} needs an `objective_class`.")

    def build_state(self, settings: Any, make_recipe: MakeRecipe) -> "DriverState":
        self.check_complete()
        objective = self.objective_class
        if isinstance(objective, str):
            objective = pkgutil.resolve_name(objective)
        model: DriverState = pkgutil.resolve_name(self.state_class)(
            settings, make_recipe, objective
        )
        return model


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetDescription(AlgorithmDescription):
    """For an algorithm that learns a policy from a dataset, and uses an env only to evaluate."""

    source: Literal["env", "dataset", "both"] = "dataset"
    error_metrics: tuple[Metric, ...] = (_HELD_OUT,)

    def resolve(self, settings: Any, stop: Stop) -> AlgorithmSettings:
        if stop.training_return is not None:
            raise InputError(
                f"`stop.training_return` would never be reached: {self.name} plays no episodes to "
                "learn."
            )
        if stop.episode_return is not None and not (settings.env and settings.evaluation_interval):
            raise InputError(
                "`stop.episode_return` needs an `env` and `config.evaluation_interval`."
            )
        return super().resolve(settings, stop)

    def metric_keys(self, settings: Any) -> list[str]:
        keys = [ESTIMATED.key] if settings.estimates_return else []
        return [*keys, _HELD_OUT.key] if settings.held_out_fraction else keys

    def default_metric(self, has_env: bool) -> str | None:
        return None if has_env else metrics.ESTIMATE

    def learning_curve(self, experiment: Experiment) -> Metric:
        if experiment.config.get("evaluation_interval"):
            played = Metric(metrics.EVALUATION_RETURN, "evaluation return")
            return ESTIMATED if self.default_metric(experiment.env is not None) else played
        if experiment.config.get("held_out_fraction"):
            return _HELD_OUT
        return Metric(f"{metrics.LEARNER}total_loss", "training loss")


def space_lines(spec: dict[str, Any]) -> Lines:
    """The stored observation and action spaces of `spec`, each as one line of text."""
    from rollcast.preprocessing import spaces

    keys = {"observations": "observation_space", "actions": "action_space"}
    return {label: " ".join(str(spaces.build(spec[key])).split()) for label, key in keys.items()}
