"""Evaluate a pack's members together, with the results that each would get alone."""

from collections.abc import Mapping

from rollcast.engine.driver import Driver, Metrics
from rollcast.engine.evaluation import Evaluation
from rollcast.engine.state import DriverState
from rollcast.evaluation import in_arrays
from rollcast.evaluation.evaluator import episode_seeds
from rollcast.preprocessing.spec import DEFAULT_POLICY


def evaluate_together(drivers: Mapping[int, Driver]) -> dict[int, Metrics]:
    """Do what `evaluate` does for up-to-date members, by slot. Any left out must call it."""
    groups: list[tuple[object, dict[int, Evaluation]]] = []
    for slot, driver in drivers.items():
        state, evaluation = driver.state, driver.state.evaluation
        if type(evaluation) is Evaluation and type(state).evaluate is DriverState.evaluate:
            task = (evaluation.recipe.settings, evaluation.settings.evaluation_duration)
            if (group := next((own for other, own in groups if other == task), None)) is None:
                groups.append((task, group := {}))
            group[slot] = evaluation

    results = {}
    for _, group in groups:
        first = next(iter(group.values()))
        samplings = [drivers[slot].state.sampling for slot in group]
        actors = [sampling.actors[DEFAULT_POLICY] for sampling in samplings if sampling]
        episodes = first.settings.evaluation_duration
        seeds = [episode_seeds(drivers[slot].evaluation_seed(), episodes) for slot in group]
        played = in_arrays.play(first.recipe, actors, seeds, seeds[0][0])
        for (slot, evaluation), own in zip(group.items(), played, strict=True):
            if own:
                results[slot] = drivers[slot].scored(evaluation.metrics(own))
    return results
