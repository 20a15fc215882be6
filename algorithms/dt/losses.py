"""The Decision Transformer's losses. Each is a mean over the real steps of a batch."""

from collections.abc import Collection

from torch import Tensor
from torch.nn import functional

from rollcast.algorithms.dt.network import DecisionTransformer
from rollcast.training.losses import masked_mean


def squared_error(predicted: Tensor, actual: Tensor, mask: Tensor) -> Tensor:
    return masked_mean((predicted - actual).square().mean(-1), mask)


def cross_entropy(logits: Tensor, actual: Tensor, mask: Tensor) -> Tensor:
    errors = functional.cross_entropy(logits.flatten(0, 1), actual.flatten(), reduction="none")
    return masked_mean(errors.view_as(mask), mask)


def losses(
    network: DecisionTransformer, batch: dict[str, Tensor], heads: Collection[str]
) -> dict[str, Tensor]:
    """One for each of `heads`."""
    predicted, mask = network(batch, heads), batch["attention_masks"]
    terms = {}
    if "actions" in heads:
        error = cross_entropy if network.coding.is_discrete else squared_error
        terms["actions"] = error(predicted["actions"], batch["actions"], mask)
    if "obs" in heads:
        terms["obs"] = squared_error(predicted["obs"], network.standardize(batch["obs"]), mask)
    if "returns_to_go" in heads:
        following = batch["returns_to_go"][:, 1:] / network.return_scale
        terms["returns_to_go"] = squared_error(predicted["returns_to_go"], following, mask)
    return terms
