"""Convert between Tune's search spaces, like `tune.uniform(0, 1)`, and `{uniform: [0, 1]}`."""

import math
from typing import Any

from ray import tune
from ray.tune.search import sample

from rollcast.errors import InputError
from rollcast.settings import search


def domain_of(space: search.Space) -> Any:
    """Each kind of space has the name and the arguments of Tune's function."""
    if space.kind in search.LISTED:
        return tune.choice(space.arguments)
    return getattr(tune, space.kind)(*space.arguments)


def written(domain: Any, name: str) -> dict[str, list[Any]]:
    """Return the space as an experiment file has it. `name` is its key, for an error."""
    if isinstance(domain, sample.Categorical):
        return {"choice": domain.categories}
    if domain.is_function():
        raise InputError(
            f"`{name}`: a run cannot store the function of `tune.sample_from`. List its values "
            "in `tune.choice`, which can also choose between whole dicts."
        )
    sampler, step = domain.get_sampler(), None
    if isinstance(sampler, sample.Quantized):
        sampler, step = sampler.get_sampler(), sampler.q
    arguments, log = [domain.lower, domain.upper], "log" * isinstance(sampler, sample.LogUniform)
    if isinstance(sampler, sample.Normal):
        kind, arguments = "randn", [sampler.mean, sampler.sd]
    elif isinstance(domain, sample.Float):
        kind = f"{log}uniform"
    elif step in (None, 1):  # with a step of 1, Tune leaves out the upper end too
        kind, step = f"{log}randint", None
    else:
        kind = f"{log}randint"
        arguments = [math.ceil(domain.lower / step) * step, domain.upper // step * step]
    return {f"q{kind}": [*arguments, step]} if step else {kind: arguments}
