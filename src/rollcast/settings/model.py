"""The settings of the actor-critic network."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rollcast.settings.base import Items, Number, PositiveInt, Settings

Activation = Literal["tanh", "relu", "elu", "silu", "swish", "linear"]
Filters = Items[Annotated[Items[PositiveInt], Field(min_length=3, max_length=3)]]
NATURE_FILTERS = [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
RNN_SETTINGS = ("lstm_cell_size", "max_seq_len", "lstm_use_prev_action", "lstm_use_prev_reward")


class ModelSettings(Settings):
    fcnet_hiddens: Items[PositiveInt] = Field(default_factory=lambda: [64, 64])
    """The hidden layer sizes of the MLP that encodes all observations but images and graphs."""
    fcnet_activation: Activation = "tanh"
    """The activation after each layer in `fcnet_hiddens`. `swish` is another name for `silu`."""
    vf_share_layers: bool | None = None
    """Share one encoder between actor and critic. By default, only with images or graphs."""
    head_fcnet_hiddens: Items[PositiveInt] = Field(default_factory=list)
    """The sizes of hidden layers after the encoder. The actor and the critic never share them."""
    head_fcnet_activation: Activation = "relu"
    """The activation after each layer in `head_fcnet_hiddens`."""
    squash_actions: bool = False
    """Box actions: squash the Gaussian into the bounds with tanh, in place of clipping."""
    free_log_std: bool = True
    """Box actions: learn the log std as a free parameter. With `false`, the network outputs it."""
    log_std_init: Number = 0.0
    """Box actions: the initial log standard deviation of the Gaussian."""

    conv_filters: Filters = Field(default_factory=lambda: [list(layer) for layer in NATURE_FILTERS])
    """Images: `[channels, kernel, stride]` of each unpadded convolution."""
    conv_activation: Activation = "relu"
    """Images: the activation after each convolution, and after the dense layer."""
    conv_features: PositiveInt = 512
    """Images: the width of the dense layer after the convolutions."""

    custom_encoder: Any = None
    """Your torch module, as `my_encoder.py:MyEncoder`, to replace the built-in MLP and CNN."""
    custom_encoder_config: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the constructor of `custom_encoder`."""

    use_lstm: bool = False
    """Add an LSTM after the encoder."""
    use_gru: bool = False
    """Add a GRU after the encoder. The `lstm_` settings apply to it too."""
    lstm_cell_size: PositiveInt = 256
    """The size of the LSTM's or GRU's hidden state."""
    max_seq_len: PositiveInt = 20
    """The most steps of backpropagation through time. The hidden state lasts the whole episode."""
    lstm_use_prev_action: bool = False
    """Also feed the previous action to the LSTM or GRU."""
    lstm_use_prev_reward: bool = False
    """Also feed the previous reward, before any scaling or clipping, to the LSTM or GRU."""

    graph_layers: PositiveInt = 3
    """Graphs: the number of residual GATv2 layers, which is how many edges away a node can see."""
    graph_features: PositiveInt = 64
    """Graphs: the size of each node's embedding."""
    graph_heads: PositiveInt = 4
    """Graphs: the number of attention heads in each layer."""
    graph_reverse_edges: bool = True
    """Graphs: also pass messages against each edge's direction."""
    graph_readout: Literal["auto", "cursor", "mean", "sum", "max"] = "auto"
    """Graphs: use the `cursor` node, or pool all nodes. `auto` is `cursor` if given, or `mean`."""

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.use_lstm and self.use_gru:
            raise ValueError("`use_lstm` and `use_gru` exclude each other.")
        for name in RNN_SETTINGS:
            if not self.is_recurrent and not self.is_default(name):
                raise ValueError(f"`{name}` has no effect without `use_lstm` or `use_gru`.")
        if not self.head_fcnet_hiddens and not self.is_default("head_fcnet_activation"):
            raise ValueError("`head_fcnet_activation` has no effect without `head_fcnet_hiddens`.")
        if not (self.custom_encoder is None or isinstance(self.custom_encoder, str | type)):
            raise ValueError("`custom_encoder` should be a class or `my_encoder.py:MyEncoder`.")
        for name, _ in self:
            is_replaced = self.custom_encoder and name.startswith(("fcnet_", "conv_"))
            if is_replaced and not self.is_default(name):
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
