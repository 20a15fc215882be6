"""The settings of the actor-critic network."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rollcast.settings.base import Items, Number, PositiveInt, Settings

Activation = Literal["tanh", "relu", "elu", "silu", "swish", "linear"]
Filters = Items[Annotated[Items[PositiveInt], Field(min_length=3, max_length=3)]]
NATURE_FILTERS = [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
FOR_MEMORY = ("lstm_cell_size", "max_seq_len", "lstm_use_prev_action", "lstm_use_prev_reward")


class ModelSettings(Settings):
    fcnet_hiddens: Items[PositiveInt] = Field(default_factory=lambda: [64, 64])
    """The widths of the layers that read what is no image or graph."""
    fcnet_activation: Activation = "tanh"
    """The activation after each of them. `swish` is another name for `silu`."""
    vf_share_layers: bool | None = None
    """One trunk for the actor and the critic, not one each. By default, with images or graphs."""
    head_fcnet_hiddens: Items[PositiveInt] = Field(default_factory=list)
    """The widths of layers after the trunk, of which the actor and the critic have their own."""
    head_fcnet_activation: Activation = "relu"
    """The activation after each of them."""
    squash_actions: bool = False
    """Box actions: squash the Gaussian into the bounds with tanh, in place of clipping."""
    free_log_std: bool = True
    """Box actions: the scale is a parameter of its own. With `false` it depends on the state."""
    log_std_init: Number = 0.0
    """Box actions: the logarithm of the scale at the start."""

    conv_filters: Filters = Field(default_factory=lambda: [list(layer) for layer in NATURE_FILTERS])
    """Images: `[channels, kernel, stride]` of each unpadded convolution."""
    conv_activation: Activation = "relu"
    """Images: the activation after each convolution, and after the dense layer."""
    conv_features: PositiveInt = 512
    """Images: the width of the dense layer after the convolutions."""

    custom_encoder: Any = None
    """Your torch module, as `my_encoder.py:MyEncoder`, in place of the layers and convolutions."""
    custom_encoder_config: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments."""

    use_lstm: bool = False
    """End the trunk with an LSTM."""
    use_gru: bool = False
    """End it with a GRU. The `lstm_` settings hold for both."""
    lstm_cell_size: PositiveInt = 256
    """Memory: its width."""
    max_seq_len: PositiveInt = 20
    """Memory: the most steps that a gradient goes back. The state itself lasts the episode."""
    lstm_use_prev_action: bool = False
    """Memory: also feed it the previous action."""
    lstm_use_prev_reward: bool = False
    """Memory: also feed it the previous reward, as the env gave it."""

    graph_layers: PositiveInt = 3
    """Graphs: residual GATv2 layers, which is how many edges away a node can see."""
    graph_features: PositiveInt = 64
    """Graphs: the width of a node."""
    graph_heads: PositiveInt = 4
    """Graphs: attention heads in each layer."""
    graph_reverse_edges: bool = True
    """Graphs: also pass messages against each edge's direction."""
    graph_readout: Literal["auto", "cursor", "mean", "sum", "max"] = "auto"
    """Graphs: read the node that `cursor` names, or pool all. `auto`: `cursor`, else `mean`."""

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.use_lstm and self.use_gru:
            raise ValueError("`use_lstm` and `use_gru` exclude each other.")
        for name in () if self.is_recurrent else FOR_MEMORY:
            if not self.is_default(name):
                raise ValueError(f"`{name}` has no effect without `use_lstm` or `use_gru`.")
        if not self.head_fcnet_hiddens and not self.is_default("head_fcnet_activation"):
            raise ValueError("`head_fcnet_activation` has no effect without `head_fcnet_hiddens`.")
        if not (self.custom_encoder is None or isinstance(self.custom_encoder, str | type)):
            raise ValueError("`custom_encoder` should be a class or `my_encoder.py:MyEncoder`.")
        for name, _ in self if self.custom_encoder else ():
            if name.startswith(("fcnet_", "conv_")) and not self.is_default(name):
                raise ValueError(f"`{name}` has no effect beside `custom_encoder`.")
        if self.custom_encoder_config and not self.custom_encoder:
            raise ValueError("`custom_encoder_config` has no effect without `custom_encoder`.")
        if self.graph_features % self.graph_heads:
            raise ValueError(
                f"`graph_heads` ({self.graph_heads}) does not divide `graph_features` "
                f"({self.graph_features})."
            )
        return self

    @property
    def is_recurrent(self) -> bool:
        return self.use_lstm or self.use_gru
