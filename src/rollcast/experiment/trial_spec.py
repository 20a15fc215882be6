"""One trial's settings, with defaults filled in and no search spaces, and its algorithm."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollcast import registry
from rollcast.engine.description import AlgorithmDescription
from rollcast.errors import InputError
from rollcast.experiment import changes as mid_run
from rollcast.settings import references, shipped, user_code
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.data import DataSettings
from rollcast.settings.experiment import Experiment
from rollcast.settings.study import Cell

if TYPE_CHECKING:
    from rollcast.engine.driver import Driver
    from rollcast.experiment.trial import TrialAlgorithm


@dataclasses.dataclass(frozen=True)
class TrialSpec:
    experiment: Experiment
    description: AlgorithmDescription
    phases: list[tuple[int, AlgorithmSettings]]
    """Pairs of (env step or update, settings from then on). Each of `changes` adds one."""
    cell: Cell = Cell()  # noqa: RUF009 (a tuple)
    """For the example trials of a study, the method and the env that they stand for."""

    @classmethod
    def resolve(cls, values: dict[str, Any], folders: list[Path]) -> "TrialSpec":
        """Validate the values and fill in defaults. `folders` may hold the user's code."""
        experiment = Experiment.parse(values)
        description, algorithm_path = find_algorithm(experiment, folders)
        schema = description.settings_class
        config = {**experiment.config, "env": experiment.env}
        if experiment.data is not None:
            if description.source == "env":
                raise InputError(
                    f"`data` has no effect on {experiment.run}, which learns in an env."
                )
            config["input_config"] = DataSettings.parse(experiment.data, "data")
        settings = schema.parse(config, "config")
        length = settings.run_length(experiment.stop.limits())
        settings = settings.resolved(length)
        settings = settings.replace(python_path=settings.python_path + algorithm_path)
        settings = schema.parse(user_code.storable(settings))  # an `encoder_class` by its name
        settings = user_code.anchored(settings, folders)
        settings = description.resolve(settings, experiment.stop)
        if settings.runs_on_rllib:
            description = dataclasses.replace(registry.describe_stock(), settings_class=schema)
            settings = description.resolve(settings, experiment.stop)
        phases = [(0, settings)]

        changes = []
        for index, change in enumerate(experiment.changes):
            where, before = f"changes.{index}.config", phases[-1][1]
            if change.as_dict().keys() != {schema.clock, "config"}:
                raise InputError(f"`changes.{index}` should have `{schema.clock}` and `config`.")
            after = mid_run.apply(before, change.config, where).resolved(length)
            phases.append((change.at, after))
            changes.append(change.replace(config=mid_run.as_resolved(change.config, after)))
        return cls(experiment.model_copy(update={"changes": changes}), description, phases)

    @property
    def settings(self) -> AlgorithmSettings:
        return self.phases[0][1]

    def settings_at(self, position: int) -> AlgorithmSettings:
        return next(settings for start, settings in reversed(self.phases) if start <= position)

    def build_algorithm(
        self, settings: AlgorithmSettings, in_actor: bool = False
    ) -> "TrialAlgorithm":
        """Return the engine's driver, or an RLlib `Algorithm` if the user's code needs one."""
        callbacks, settings = user_code.main_callbacks(settings), user_code.with_main_code(settings)
        if settings.runs_on_rllib:
            return registry.describe_stock().build(settings)
        if callbacks or settings.has_rllib_hooks or self.experiment.run not in registry.BUILT_IN:
            from rollcast.rllib.finding import algorithm_class

            config = settings.as_dict() | ({"callbacks": callbacks} if callbacks else {})
            own: TrialAlgorithm = algorithm_class(self.experiment.run, settings.python_path)(config)
            return own
        return self.build_driver(settings, in_actor)

    def build_driver(self, settings: AlgorithmSettings, in_actor: bool = False) -> "Driver":
        """`settings` are from `with_main_code`."""
        from rollcast.engine.driver import Driver
        from rollcast.engine.workers import Workers

        workers = Workers()
        if in_actor or settings.needs_ray:
            from rollcast.distributed.workers import RayWorkers

            workers = RayWorkers()
        driver = Driver(self.description, settings)
        driver.start(workers)
        return driver

    def users_methods(self) -> list[str]:
        """Return the methods of the user's own algorithm class, which no plain driver calls."""
        if self.experiment.run in registry.BUILT_IN:
            return []
        from rollcast.rllib.finding import algorithm_class, users_methods

        return users_methods(algorithm_class(self.experiment.run, self.settings.python_path))

    @property
    def initial_weights(self) -> str | None:
        source = self.experiment.init_from
        return shipped.local_path(source.path) if source else None

    def as_dict(self) -> dict[str, Any]:
        """Return the trial in the layout of an experiment file."""
        config = self.settings.as_dict()
        values = {**self.experiment.as_dict(), "env": config.pop("env"), "config": config}
        values["data"] = config.pop("input_config", None)
        values["changes"] = [change.as_dict() for change in self.experiment.changes]
        values = {key: value for key, value in values.items() if value not in (None, [])}
        return {**values, "stop": self.experiment.stop.limits()}


def find_algorithm(
    experiment: Experiment, folders: list[Path]
) -> tuple[AlgorithmDescription, list[str]]:
    """Return the algorithm's description, and those of `folders` that its module needs."""
    if experiment.run in registry.BUILT_IN:  # this spares the import of RLlib
        return registry.describe(experiment.run), []
    from rollcast.rllib.finding import algorithm_class

    given = experiment.config.get("python_path")
    given = [str(folder) for folder in given] if isinstance(given, list) else []
    found = references.import_folders([experiment.run], folders)
    algorithm = algorithm_class(experiment.run, given + found)
    if not hasattr(algorithm, "description"):
        return registry.describe_stock().of(algorithm), found
    if algorithm.get_default_config().rllib_defaults():
        raise InputError(
            f"The config of `{experiment.run}` has its own default module or learner. In an "
            "experiment, name them as `config.rl_module_spec` and `config.learner_class`."
        )
    return algorithm.description, found
