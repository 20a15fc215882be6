"""The resources that a trial reserves, and whether given nodes can provide them. No Ray."""

import dataclasses
from collections.abc import Sequence

import torch

from rollcast.errors import InputError
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.limits import available_cpus
from rollcast.settings.sampling import SamplingSettings
from rollcast.settings.sections import RunnerSettings

Resources = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Placement:
    main: Resources
    runners: list[Resources]
    learners: list[Resources]
    acts_on_gpu: bool = False
    evaluation_runners: list[Resources] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, settings: AlgorithmSettings) -> "Placement":
        if settings.runs_on_rllib:
            config = settings.rllib_config()
            request = config.algo_class.default_resource_request(config)
            bundles = [{"CPU": 0, "GPU": 0, **each} for each in request.bundles]
            if request.head_bundle_is_empty:
                bundles.insert(0, {"CPU": 0, "GPU": 0})
            first_learner = len(bundles) - settings.num_learners
            return cls(bundles[0], bundles[1:first_learner], bundles[first_learner:])
        acting = settings if isinstance(settings, RunnerSettings) else RunnerSettings()
        runner = {"CPU": acting.num_cpus_per_env_runner, "GPU": settings.gpus.runner}
        learner = {"CPU": settings.num_cpus_per_learner, "GPU": settings.gpus.learner}
        runners, learners = [runner] * acting.num_env_runners, [learner] * settings.num_learners

        # Where sampling and learning take turns, whichever of them runs in the trial's own process
        # can use the CPUs of the remote workers that are waiting for it.
        cpus = settings.num_cpus_for_main_process
        if cpus is None:
            idle = 0 if _overlaps(settings) else sum(worker["CPU"] for worker in runners)
            cpus = 0.0 if learners else max(learner["CPU"] - idle, 0.0)
        own = (0 if runners else runner["GPU"], 0 if learners else learner["GPU"])
        is_shared = "auto" in (acting.num_gpus_per_env_runner, settings.num_gpus_per_learner)
        main = {"CPU": cpus, "GPU": max(own) if is_shared else min(sum(own), 1.0)}
        if not (runners or learners or any(main.values())):
            raise InputError("`num_cpus_for_main_process` cannot be 0 with no remote workers.")
        count = settings.evaluation_num_env_runners if isinstance(settings, SamplingSettings) else 0
        return cls(main, runners, learners, bool(runner["GPU"]), [runner | {"GPU": 0}] * count)

    @property
    def bundles(self) -> list[Resources]:
        return [self.main, *self.evaluation_runners, *self.runners, *self.learners]

    def check_fits(
        self, nodes: Sequence[Resources], with_main: bool = True, cpu_advice: str = ""
    ) -> None:
        """Raise if the bundles can never be placed on these nodes, as Ray would wait for ever."""
        bundles = self.bundles if with_main else self.bundles[1:]
        for resource, advice in (("GPU", ""), ("CPU", cpu_advice)):
            need = sum(bundle[resource] for bundle in bundles)
            supply = sum(node.get(resource, 0) for node in nodes)
            if need > supply + 1e-9:
                raise InputError(
                    f"The trial needs {need:g} {resource}s ({self._needs(resource, with_main)}), "
                    f"but the cluster has {supply:g}. Lower {self._settings_for(resource)}{advice}."
                )
        for resource in ("GPU", "CPU"):
            if not _can_pack([bundle[resource] for bundle in bundles], _bins(nodes, resource)):
                sizes = ", ".join(f"{node.get(resource, 0):g}" for node in nodes)
                unit = "GPU" if resource == "GPU" else "node"
                raise InputError(
                    f"The trial's {resource}s ({self._needs(resource, with_main)}) do not fit on "
                    f"nodes with {sizes}: a process cannot span more than one {unit}. Lower "
                    f"{self._settings_for(resource)}."
                )

    def fits_gpus(self, nodes: Sequence[Resources]) -> bool:
        """Whether the nodes that have GPUs can hold the processes that need one."""
        on_gpus = [bundle for bundle in self.bundles if bundle["GPU"]]
        nodes = [node for node in nodes if node.get("GPU")]
        return all(
            _can_pack([bundle[resource] for bundle in on_gpus], _bins(nodes, resource))
            for resource in ("GPU", "CPU")
        )

    def _needs(self, resource: str, with_main: bool) -> str:
        groups = {"env runner": self.runners, "learner": self.learners}
        groups["evaluation runner"] = self.evaluation_runners
        parts = [
            f"{len(group)} × {group[0][resource]:g} for {name}s"
            for name, group in groups.items()
            if group and group[0][resource]
        ]
        if with_main and self.main[resource]:
            parts.append(f"{self.main[resource]:g} for its own process")
        return ", ".join(parts)

    def _settings_for(self, resource: str) -> str:
        each = f"num_{resource.lower()}s_per"
        names = ["num_env_runners", f"{each}_env_runner"] if self.runners else []
        if resource == "GPU" and self.acts_on_gpu and not self.runners:
            names.append(f"{each}_env_runner")
        if resource == "CPU" and self.evaluation_runners:
            names.append("evaluation_num_env_runners")
        if self.learners:
            names.append("num_learners")
        names.append(f"{each}_learner")
        if resource == "CPU" and self.main["CPU"]:
            names.append("num_cpus_for_main_process")
        return " or ".join(f"`{name}`" for name in names)


def _overlaps(settings: AlgorithmSettings) -> bool:
    return isinstance(settings, SamplingSettings) and settings.sample_while_learning


def local_resources(cpus: int | None = None) -> Resources:
    """Return the CPUs and GPUs of this machine, which an embedded Ray would have."""
    return {"CPU": cpus or available_cpus(), "GPU": torch.cuda.device_count()}


def _bins(nodes: Sequence[Resources], resource: str) -> list[float]:
    if resource == "GPU":
        return [1.0] * int(sum(node.get("GPU", 0) for node in nodes))
    return [node.get(resource, 0) for node in nodes]


def _can_pack(sizes: list[float], bins: list[float]) -> bool:
    """Return whether the sizes fit in the bins, by best-fit decreasing."""
    for size in sorted(filter(None, sizes), reverse=True):
        large_enough = [index for index, free in enumerate(bins) if free + 1e-9 >= size]
        if not large_enough:
            return False
        bins[min(large_enough, key=bins.__getitem__)] -= size
    return True
