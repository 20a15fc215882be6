"""Say in plain sentences what a reader must know before trusting a comparison."""

import collections
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping

from rollcast import metrics
from rollcast.formatting import number, parameter, short_name, unit
from rollcast.report.comparison.methods import BY_ENV, TASK_KEYS, Method, differing
from rollcast.report.comparison.results import Result, Seed, have_evaluation_curves

Methods = Mapping[str, Method]
_SAME_BUDGET = 1.05  # a trial ends with a whole batch, and so passes its limit a little
NOT_DONE = ("missing", "running", "unfinished")
_MOST_ALIKE = 3
_PLAYED = (*TASK_KEYS, "config.evaluation_config", "data")


def listed(names: Iterable[object]) -> str:
    *others, last = map(parameter, names)
    return f"{', '.join(others)} and {last}" if others else last


def caveats(methods: Methods, envs: list[str]) -> list[str]:
    return [
        *_of_trials(methods),
        *_by_env(methods, envs, "No episode was played", _estimates),
        *_by_env(methods, envs, "The budgets differ", _budgets),
        *_by_env(methods, envs, "The scores were taken in different ways", _measures),
        *_by_env(methods, envs, "The tasks differ", _tasks),
        *_by_env(methods, envs, "The tuning differs", _tuning),
        *_by_env(methods, envs, "The starting weights differ", _starts),
        *itertools.chain.from_iterable(itertools.starmap(_of_method, methods.items())),
        *_by_env(methods, envs, "The curves are smoothed in different ways", _smoothing),
        *_of_packs(methods),
    ]


def _of_packs(methods: Methods) -> Iterator[str]:
    trials = {
        name: [t for r in m.all_results for t in r.trials if t.id in r.contents.curves]
        for name, m in methods.items()
    }
    if packed := [name for name, own in trials.items() if any(t.pack is not None for t in own)]:
        yield f"Against time, the curves of {listed(packed)} count the seconds of a whole pack."


def _of_trials(methods: Methods) -> Iterator[str]:
    waiting = {}
    for name, method in methods.items():
        for env, seeds in method.seeds.items():
            where, counted = f"{parameter(name)} on {parameter(env)}", method.counted(env)
            left_out = collections.Counter(seed.status for seed, counts in seeds if not counts)
            share = f"{where}: {len(counted)} of {len(seeds)} seeds count"
            if any(seed.is_provisional for seed in counted):
                share = (
                    f"{where}: no seed has finished, so the scores so far of {len(counted)} count"
                )
                yield f"{share} ({_causes(left_out)})." if left_out else f"{share}."
            elif left_out and left_out.keys() <= set(NOT_DONE):
                waiting[share] = left_out
            elif left_out:
                is_biased = counted and "failed" in left_out
                bias = " Leaving out failures may flatter it." if is_biased else ""
                yield f"{share} ({_causes(left_out)}).{bias}"
            for why in [why for s, _ in seeds if (why := s.estimate.get("why_no_estimate"))][:1]:
                yield f"{where}: a seed has no sound estimate of its return. {why}"
            if any(seed.is_stale and not seed.is_provisional for seed in counted):
                yield f"{where}: training went on after the last evaluation, which gives the score."
            for result in method.results[env]:
                if failed := sum(trial.status == "ERROR" for trial in result.tuning):
                    yield f"{where}: {failed} of the search's {len(result.tuning)} trials failed."
    if len(waiting) > _MOST_ALIKE:
        causes = _causes(sum(waiting.values(), collections.Counter[str]()))
        yield f"Many seeds do not count yet ({causes}). The table has their numbers, as (k/n)."
    else:
        yield from (f"{share} ({_causes(left_out)})." for share, left_out in waiting.items())


def _causes(statuses: collections.Counter[str]) -> str:
    return listed(f"{count} {status}" for status, count in statuses.items())


def _by_env(
    methods: Methods, envs: list[str], what: str, find: Callable[[Methods, str], str | None]
) -> Iterator[str]:
    """One sentence stands for all envs that have the same finding."""
    found = collections.defaultdict(list)
    for env in envs:
        if finding := find({name: m for name, m in methods.items() if m.counted(env)}, env):
            found[finding].append(env)
    return (f"{what} on {listed(own)}: {finding}." for finding, own in found.items())


def _contrast(described: Iterable[tuple[str, str]]) -> str | None:
    """Given methods' names with a description each, say which has which, unless all are equal."""
    names = collections.defaultdict(list)
    for name, description in dict.fromkeys(described):
        names[description].append(name)
    parts = [f"{description} for {listed(own)}" for description, own in names.items()]
    return "; ".join(parts) if len(parts) > 1 else None


def _results(methods: Methods, env: str) -> list[tuple[str, Result]]:
    return [(name, result) for name, method in methods.items() for result in method.results[env]]


def _estimates(methods: Methods, env: str) -> str | None:
    seeds = (seed for method in methods.values() for seed in method.counted(env) if seed.estimate)
    ends = [[seed.estimate[key] for key in metrics.ESTIMATE_ENDS] for seed in seeds]
    if not ends:
        return None
    error = number(statistics.fmean(high - low for low, high in ends) / 2)
    return (
        "the returns are estimated from the logs. Intervals and verdicts cover only the seeds, and "
        f"leave out the error that their estimates share, which is about ±{error}"
    )


def _budgets(methods: Methods, env: str) -> str | None:
    results = [result for _, result in _results(methods, env)]
    steps = {name: [seed.steps for seed in m.counted(env)] for name, m in methods.items()}
    stated = {(r.contents.spec.clock, *r.contents.spec.stop.limits().items()) for r in results}
    every = list(itertools.chain(*steps.values()))
    if not every or (len(stated) == 1 and max(every) <= _SAME_BUDGET * min(every)):
        return None
    described = []
    for name, own in steps.items():
        amount = " to ".join(f"{each:,}" for each in sorted({min(own), max(own)}))
        described.append(
            (name, f"{amount} {unit(methods[name].results[env][0].contents.spec.clock)}")
        )
    return _contrast(described) or (described[0][1] if min(every) < max(every) else None)


def measure(result: Result, seed: Seed) -> str:
    """Say what a score is."""
    config = result.values["config"]
    if seed.metric == metrics.EVALUATION_RETURN:
        count = config["evaluation_duration"]
        counted = config.get("evaluation_duration_unit", "episodes")
        counted = counted.removesuffix("s") if count == 1 else counted
        return f"the mean return of {count} evaluation {counted}"
    if seed.metric == metrics.TRAINING_RETURN and seed.is_rllibs:
        return "RLlib's mean return of recent training episodes"
    if seed.metric == metrics.TRAINING_RETURN:
        window = config["metrics_num_episodes_for_smoothing"]
        return f"the mean return of the last {window} training episodes"
    if seed.metric == metrics.ESTIMATED_RETURN:
        return "the return as estimated from the logs"
    return f"the last {seed.metric}"


def measures(methods: Methods, env: str) -> list[tuple[str, str]]:
    return [
        (name, measure(result, seed))
        for name, method in methods.items()
        for result in method.results.get(env, ())
        for seed in result.seeds
        if seed.score is not None
    ]


def _measures(methods: Methods, env: str) -> str | None:
    return _contrast(measures(methods, env))


def _smoothing(methods: Methods, env: str) -> str | None:
    seeds = [(name, seed) for name, method in methods.items() for seed in method.counted(env)]
    if have_evaluation_curves([seed for _, seed in seeds]):
        return None
    return _contrast((name, "by RLlib" if s.is_rllibs else "by Rollcast") for name, s in seeds)


def _tasks(methods: Methods, env: str) -> str | None:
    """Only the keys are named, as an env's arguments may be long or secret."""
    results, keys = _results(methods, env), {}
    for name, result in results[1:]:
        if own := [key for key in differing(results[0][1], result) if key in _PLAYED]:
            keys[name] = f"{parameter(name)} differs in {listed(map(short_name, own))}"
    return f"beside {parameter(results[0][0])}, {'; '.join(keys.values())}" if keys else None


def _tuning(methods: Methods, env: str) -> str | None:
    return _contrast(
        (name, f"the best of {result.tried} settings" if result.tried > 1 else "no search")
        for name, result in _results(methods, env)
    )


def _starts(methods: Methods, env: str) -> str | None:
    return _contrast(
        (name, "trained ones (init_from)" if result.values.get("init_from") else "random ones")
        for name, result in _results(methods, env)
    )


def _of_method(name: str, method: Method) -> Iterator[str]:
    name = parameter(name)
    if any(result.is_flattered for result in method.all_results):
        yield (
            f"{name} is a search's best setting, scored on the seeds that chose it, which flatters "
            "it. `sweep.confirm` scores it on fresh ones."
        )
    played = (result for result in method.all_results if not result.metric_without_return)
    ranked_by = {result.contents.spec.sweep.metric for result in played}
    if other := sorted(each for each in ranked_by if "return" not in each):
        yield f"{name} has the `sweep.metric` {listed(other)}, but is scored by its return."
    for env, (first, *others) in method.results.items():
        if keys := dict.fromkeys(short_name(k) for each in others for k in differing(first, each)):
            yield f"The runs of {name} on {parameter(env)} differ in {listed(keys)}."
    if len(method.runs) > 1 and not method.given_name:
        first, *others = method.all_results
        keys = {
            short_name(k): 0 for each in others for k in differing(first, each) if k not in BY_ENV
        }
        by_env = f", with its own {listed(keys)} on each env" if keys else ""
        yield (
            f"{name} is {len(method.runs)} runs, taken as one method on several envs or seeds"
            f"{by_env}. NAME=RUN groups them otherwise."
        )
