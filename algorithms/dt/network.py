"""The Decision Transformer's network: a GPT over (return-to-go, observation, action) tokens."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollcast.algorithms.dt.settings import DTSettings, TransformerSettings
from rollcast.errors import InputError
from rollcast.nn.precision import in_bf16
from rollcast.nn.runtime import reproducible
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.observations import flattener
from rollcast.preprocessing.spaces import Space
from rollcast.preprocessing.spec import NetworkSpec
from rollcast.settings.sections import MaskSource

KIND = "transformer"
# Which of a step's three tokens each head reads. It predicts the token that comes next.
HEAD_TOKENS = {"obs": 0, "actions": 1, "returns_to_go": 2}


@dataclasses.dataclass(frozen=True)
class DTSpec(NetworkSpec):
    normalize_actions: bool
    max_seq_len: int
    horizon: int
    embed_dim: int
    num_layers: int
    num_heads: int
    return_conditioning: bool
    target_return: float | None  # used when the caller names none
    action_mask_source: MaskSource = "none"

    @classmethod
    def of(
        cls,
        settings: DTSettings,
        policy_id: str,
        observations: Space,
        actions: Space,
        mask_source: MaskSource = "none",
    ) -> "DTSpec":
        assert settings.horizon, "settings are resolved before they are used"
        names = [name for name in TransformerSettings.names() if name != "model"]
        return cls(
            observations,
            actions,
            max_seq_len=settings.model.max_seq_len,
            target_return=next(iter(settings.targets_of(policy_id)), None),
            action_mask_source=mask_source,
            **{name: getattr(settings, name) for name in names},
        )


def specs_in(document: dict[str, Any]) -> dict[str, DTSpec]:
    """Return the specs of a saved policy, by policy id."""
    if document["spec"].get("kind") != KIND:
        algorithm = document["trained_with"]["algorithm"]
        raise InputError(f"The saved weights do not fit: they are of {algorithm}, not of DT.")
    return {name: DTSpec.from_dict(s) for name, s in document["spec"]["policies"].items()}


class DropoutRates(NamedTuple):
    embedding: float = 0.0
    residual: float = 0.0
    attention: float = 0.0


class Dropout(nn.Module):
    """Dropout with masks from NumPy, since torch's are slower on a CPU than the layers before."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Apply dropout to `x`, and add `residual` if there is one."""
        if not (self.training and self.rate) or x.device.type != "cpu":
            x = functional.dropout(x, self.rate, self.training)
            return x if residual is None else residual + x
        # Seeded from torch's stream, so that this one stream decides a run.
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 4 + 1)
        threshold = min(round(self.rate * 2**16), 2**16 - 1)
        is_kept = bits.view(np.uint16)[: x.numel()] >= threshold
        mask = torch.from_numpy(is_kept.view(np.uint8)).view(x.shape).float()
        mask *= 1 / (1 - threshold / 2**16)
        return x * mask if residual is None else torch.addcmul(residual, x, mask)


class Projections(NamedTuple):
    """Attention's weight matrices. Where `key` and `value` are None, the tokens serve as both."""

    query: Tensor
    query_bias: Tensor
    key: Tensor | None
    value: Tensor | None
    out: Tensor


class Block(nn.Module):
    """A transformer block: pre-norm attention, then a pre-norm MLP, each with a residual."""

    def __init__(self, width: int, heads: int, rates: DropoutRates) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.attention_out = nn.Linear(width, width), nn.Linear(width, width)
        # Softmax would cancel a key's bias, and a value's would repeat that of the output.
        self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.drop_attention, self.drop_residual = Dropout(rates.attention), Dropout(rates.residual)

    def projections(self) -> Projections:
        """Return attention's matrices. With one head they are merged, which halves the work.

        That uses (x Q)(x K)' = x (Q K') x' and (P x V) O = (P x)(V O).
        """
        scale = (self.query.in_features // self.heads) ** -0.5
        query, bias = self.query.weight * scale, self.query.bias * scale
        key, value, out = self.key.weight, self.value.weight, self.attention_out.weight
        if self.heads > 1:
            return Projections(query, bias, key, value, out)
        return Projections(key.T @ query, bias @ key, None, None, out @ value)

    def forward(self, x: Tensor, bias: Tensor, read: slice) -> Tensor:
        """Compute only the tokens in `read`. `bias` is the additive attention mask."""
        normed, proj = self.attention_norm(x), self.projections()
        queries = self._by_head(normed[:, read], proj.query, proj.query_bias)
        scores = queries @ self._by_head(normed, proj.key).mT + bias[:, None, read]
        attended = self.drop_attention(scores.softmax(-1)) @ self._by_head(normed, proj.value)
        merged = attended.transpose(1, 2).flatten(2)
        added = functional.linear(merged, proj.out, self.attention_out.bias)
        x = self.drop_residual(added, x[:, read])
        hidden = self.mlp_in(self.mlp_norm(x).flatten(0, 1)).relu_()
        return cast(Tensor, self.drop_residual(self.mlp_out(hidden).view(x.shape), x))

    def _by_head(self, x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
        x = x if weight is None else functional.linear(x, weight, bias)
        return x.view(*x.shape[:2], self.heads, -1).transpose(1, 2)


class DecisionTransformer(nn.Module):
    """Takes flattened observations and returns-to-go, and normalises them itself."""

    observation_mean: Tensor
    observation_deviation: Tensor
    return_scale: Tensor
    squashed: Tensor
    owners: Tensor
    indices: Tensor

    def __init__(self, spec: DTSpec, seed: int = 0, rates: DropoutRates | None = None):
        super().__init__()
        self.spec, self.coding = spec, ActionCoding(spec.action_space, spec.normalize_actions)
        features, width = flattener(spec.observation_space).size, spec.embed_dim
        rates = rates or DropoutRates()
        self.register_buffer("observation_mean", torch.zeros(features))
        self.register_buffer("observation_deviation", torch.ones(features))
        self.register_buffer("return_scale", torch.ones(()))
        for name in ("squashed", "owners", "indices"):
            self.register_buffer(name, torch.tensor(getattr(self.coding, name)), persistent=False)
        with reproducible(seed):
            self.embed_time = nn.Embedding(spec.horizon, width)
            self.embed_return, self.embed_obs = nn.Linear(1, width), nn.Linear(features, width)
            action_layer = nn.Embedding if self.coding.is_discrete else nn.Linear
            self.embed_action = action_layer(self.coding.size, width)
            self.embed_norm, self.drop_embedding = nn.LayerNorm(width), Dropout(rates.embedding)
            blocks = (Block(width, spec.num_heads, rates) for _ in range(spec.num_layers))
            self.blocks, self.final_norm = nn.ModuleList(blocks), nn.LayerNorm(width)
            sizes = {"obs": features, "actions": self.coding.size, "returns_to_go": 1}
            self.heads = nn.ModuleDict({name: nn.Linear(width, n) for name, n in sizes.items()})
            self._initialise()

    def _initialise(self) -> None:
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                is_residual = name.endswith("_out")  # GPT-2 scales these down with the depth
                depth = 2 * self.spec.num_layers if is_residual else 1
                nn.init.normal_(layer.weight, std=0.02 / math.sqrt(depth))
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)
        # A timestep that no training episode reached then adds zero, not noise.
        nn.init.zeros_(self.embed_time.weight)
        # With a zero bias, the layer norm would keep only the sign of a scalar input.
        for layer in (self.embed_return, self.embed_obs, self.embed_action):
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.bias, std=0.02)

    def linear_weights(self) -> list[Tensor]:
        return [layer.weight for layer in self.modules() if isinstance(layer, nn.Linear)]

    def standardize(self, obs: Tensor) -> Tensor:
        return (obs - self.observation_mean) / self.observation_deviation

    def forward(
        self, batch: dict[str, Tensor], heads: Collection[str] = ("actions",)
    ) -> dict[str, Tensor]:
        """Return each head's prediction at each step of a batch from `SegmentationBuffer`.

        The action head gives logits for the discrete entries of an action, and the others as
        `ActionCoding` encodes them.
        """
        actions = batch["actions"]
        if self.coding.choices and not self.coding.is_discrete:  # as `ActionCoding.one_hot`
            values = actions.index_select(-1, self.owners)
            actions = torch.where(self.indices < 0, values, (values == self.indices).float())
        is_real = batch["attention_masks"] > 0
        returns = batch["returns_to_go"][:, : is_real.shape[1]] / self.return_scale
        tokens = [
            self.embed_return(returns if self.spec.return_conditioning else returns * 0),
            self.embed_obs(self.standardize(batch["obs"])),
            self.embed_action(actions),
        ]
        time = self.embed_time(batch["t"].clamp(0, self.spec.horizon - 1))
        x = self.embed_norm((torch.stack(tokens, 2) + time[:, :, None]).flatten(1, 2))
        used = slice(None if "returns_to_go" in heads else -1)  # only it reads the last action
        x = self.drop_embedding(x[:, used])
        bias = attention_bias(is_real.repeat_interleave(3, 1)[:, used])

        *early, last = self.blocks
        # With one prediction head, the last block need only compute a third of the tokens.
        places = {name: slice(HEAD_TOKENS[name], None, 3) for name in heads}
        read = next(iter(places.values())) if len(places) == 1 else slice(None)
        with in_bf16(x):
            for block in early:
                x = block(x, bias, slice(None))
            x = last(x, bias, read)
        x = self.final_norm(x)
        outputs = {
            name: self.heads[name](x if len(places) == 1 else x[:, place])
            for name, place in places.items()
        }
        if "actions" in outputs and self.coding.squashed.any():
            actions = outputs["actions"]
            outputs["actions"] = torch.where(self.squashed, actions.tanh(), actions)
        return outputs


def attention_bias(is_real: Tensor) -> Tensor:
    """Return the causal mask. Even padding attends to itself, which keeps its softmax finite."""
    order = torch.arange(is_real.shape[1], device=is_real.device)
    sees = (is_real[:, None] & (order[:, None] > order)) | (order[:, None] == order)
    return torch.where(sees, 0.0, -math.inf)
