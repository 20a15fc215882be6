"""Reserve a trial's resources in Ray, and ask whether the cluster has them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import ray
import torch
from ray import tune

from rollcast.distributed import ray_private
from rollcast.distributed.gpu_shares import share_out
from rollcast.distributed.placement import Placement
from rollcast.engine.gpu_choice import GpuGain
from rollcast.errors import InputError
from rollcast.settings.algorithm import AlgorithmSettings


def for_tune(placement: Placement) -> tune.PlacementGroupFactory:
    return tune.PlacementGroupFactory([dict(bundle) for bundle in placement.bundles])


class GpuSharing:
    """Gives `auto` its shares of the GPUs that the cluster has when the first trial asks."""

    def __init__(self, gain: Callable[[], GpuGain], trials: float = 1) -> None:
        """`gain` is called only if there are GPUs. Up to `trials` trials want to run at once."""
        self._gain, self._trials = functools.cache(gain), trials

    def given_to(self, settings: AlgorithmSettings) -> AlgorithmSettings:
        shares = (settings.num_gpus_per_learner, getattr(settings, "num_gpus_per_env_runner", 0))
        if settings.runs_on_rllib or "auto" not in shares or not self._nodes:
            return settings
        return settings.with_gpus(share_out(settings, self._gain(), self._nodes, self._trials))

    def leaves_out(self, settings: AlgorithmSettings) -> bool:
        """Whether there are GPUs, and a trial that would gain from one gets none."""
        is_auto = settings.num_gpus_per_learner == "auto" and not settings.runs_on_rllib
        gains = is_auto and self._nodes and self._gain().is_worthwhile
        return bool(gains and not self.given_to(settings).gpus.learner)

    @functools.cached_property
    def _nodes(self) -> list[dict[str, Any]]:
        nodes = _nodes_with_usable_gpus()
        # A trial does not wait for a GPU in use, unless it must have one or the others are its own.
        if nodes and math.isfinite(self._gain().speedup + self._trials):
            free = int(ray.available_resources().get("GPU", 0))
            for node in nodes:
                node["GPU"] = min(node["GPU"], free)
                free -= node["GPU"]
        return nodes


def _nodes_with_usable_gpus() -> list[dict[str, Any]]:
    """Return all nodes that are up, or none if no GPU is. An autoscaler is not asked for one."""
    if not ray.cluster_resources().get("GPU"):
        return []
    here, works_here = ray.get_runtime_context().get_node_id(), torch.cuda.is_available()
    # Other nodes are taken to have this one's torch.
    works_there = works_here or torch.backends.cuda.is_built()
    nodes = []
    for node in (each for each in ray.nodes() if each["Alive"]):
        works, own = works_here if node["NodeID"] == here else works_there, node["Resources"]
        nodes.append({"CPU": own.get("CPU", 0), "GPU": own.get("GPU", 0) if works else 0})
    return nodes if any(node["GPU"] for node in nodes) else []


def check_fits_cluster(placement: Placement, with_main: bool = True) -> None:
    if not ray_private.cluster_can_grow():
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        placement.check_fits(nodes, with_main)


def awaited_resources() -> str | None:
    """Describe what a pending placement group needs, if the whole cluster has less than that."""
    supply = ray.cluster_resources()
    for group in ray.util.placement_group_table().values():
        need = {r: sum(b.get(r, 0) for b in group["bundles"].values()) for r in ("CPU", "GPU")}
        is_short = any(amount > supply.get(resource, 0) for resource, amount in need.items())
        if group["state"] in ("PENDING", "RESCHEDULING") and is_short:
            needed = " and ".join(f"{n:g} {resource}s" for resource, n in need.items() if n)
            present = " and ".join(f"{supply.get(r, 0):g} {r}s" for r, n in need.items() if n)
            return f"{needed}, and the cluster now has {present}"
    return None


def lacks_room() -> bool:
    """Whether some placement group cannot start until resources are freed or added."""
    return any(
        group["state"] == "PENDING"
        and group["stats"]["scheduling_state"] in ("NO_RESOURCES", "INFEASIBLE")
        for group in ray.util.placement_group_table().values()
    )


def check_replicas_fit(replicas: int) -> None:
    """A replica of a served policy takes one CPU."""
    supply = ray.cluster_resources().get("CPU", 0)
    if replicas > supply and not ray_private.cluster_can_grow():
        raise InputError(f"{replicas} replicas need a CPU each, but the cluster has {supply:g}.")
