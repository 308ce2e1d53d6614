"""A model as the cost model sees it: counts of weights, and what attention caches and computes."""

from dataclasses import dataclass

# These are counted from the steps of each kind of layer, and are not fitted.
LAYER_KERNELS = 10  # two norms, four products, rotation, attention in two parts, and the activation
LATENT_KERNELS = 5  # two more norms and three more products
ROUTING_KERNELS = 4  # scoring, choosing, scattering and gathering
SHARED_EXPERT_KERNELS = 3  # one more FFN
INDEXER_KERNELS = 8  # three products, a norm, rotation, rounding, scoring and choosing


@dataclass(frozen=True)
class Attention:
    cached: int  # values for each position in each layer
    shards: int  # the ways in which the cache can be split. Past that, GPUs hold copies.
    operations: int  # for one query against one position, over all heads
    is_latent: bool = False

    @classmethod
    def grouped(cls, heads: int, kv_heads: int, head_size: int, value_size: int | None = None) -> "Attention":
        both = head_size + (value_size or head_size)
        return cls(kv_heads * both, kv_heads, 2 * heads * both)

    @classmethod
    def latent(cls, heads: int, rank: int, rotary: int) -> "Attention":
        """Every head reads the one compressed vector, as in decoding kernels."""
        return cls(rank + rotary, 1, 2 * heads * (2 * rank + rotary), is_latent=True)


@dataclass(frozen=True)
class Indexer:
    """It scores every position, so that attention can read the best `top_k` alone."""

    layers: int  # that run it. The others reuse the last indices.
    heads: int
    head_size: int  # its one key for each position, cached in 8 bits
    top_k: int
    weights: int  # in each layer that runs it


@dataclass(frozen=True)
class LinearAttention:
    """Layers that keep a state of fixed size in place of a cache."""

    layers: int
    state_bytes: int  # of one sequence in each layer
    shards: int
    operations: int  # for one row in each layer


@dataclass(frozen=True)
class Experts:
    layers: int
    count: int
    active: int  # for each token
    weights: int  # of each
    shared_weights: int  # in each layer: experts that every token uses

    def touched(self, rows: float) -> float:
        """The distinct experts of a layer that this many independently routed rows use."""
        return float(self.count * (1 - (1 - self.active / self.count) ** rows))


NO_EXPERTS = Experts(0, 1, 1, 0, 0)


@dataclass(frozen=True)
class Architecture:
    """Norms and biases are left out. They are under a thousandth of a large model."""

    name: str
    layers: int
    width: int
    heads: int
    vocabulary: int
    attention: Attention
    attention_weights: int  # in each layer
    ffn_weights: int  # in each layer without experts
    embedding_weights: int  # 0 if the output matrix serves for them
    experts: Experts = NO_EXPERTS
    indexer: Indexer | None = None
    sliding_layers: int = 0
    window: int = 0
    own_drafter: str = "eagle"  # the kind that such a model is usually served with
    sliding_attention: Attention | None = None  # if those layers have other heads
    linear: LinearAttention | None = None
    other_weights: int = 0  # what all sliding and linear layers have more than `attention_weights`

    @property
    def mixing_weights(self) -> int:
        """Attention's, the indexer's and the routers'."""
        indexer = self.indexer.layers * self.indexer.weights if self.indexer else 0
        return (
            self.layers * self.attention_weights
            + self.other_weights
            + indexer
            + self.experts.layers * self.experts.count * self.width
        )

    @property
    def dense_weights(self) -> int:
        """The feed-forward weights that every token uses."""
        experts = self.experts
        return (self.layers - experts.layers) * self.ffn_weights + experts.layers * experts.shared_weights

    @property
    def output_weights(self) -> int:
        return self.vocabulary * self.width

    @property
    def routed_weights(self) -> int:
        return self.experts.layers * self.experts.count * self.experts.weights

    @property
    def parameters(self) -> int:
        tables = self.embedding_weights + self.output_weights
        return self.mixing_weights + self.dense_weights + self.routed_weights + tables

    @property
    def active_parameters(self) -> int:
        """Those that one token is multiplied by. An embedding is only looked up."""
        routed = self.routed_weights * self.experts.active // self.experts.count
        return self.mixing_weights + self.dense_weights + routed + self.output_weights

    @property
    def kernels(self) -> int:
        """About how many run one after another in a pass. At a small batch, each costs time whatever its size."""
        experts = self.experts
        indexer = self.indexer
        per_layer = LAYER_KERNELS + LATENT_KERNELS * self.attention.is_latent
        per_expert_layer = ROUTING_KERNELS + SHARED_EXPERT_KERNELS * bool(experts.shared_weights)
        return (
            self.layers * per_layer
            + experts.layers * per_expert_layer
            + (INDEXER_KERNELS * indexer.layers if indexer else 0)
        )

    def positions_held(self, context: float) -> list[tuple[Attention, float]]:
        """For each kind of layer with a cache, summed over those layers."""
        full = self.layers - self.sliding_layers - (self.linear.layers if self.linear else 0)
        sliding = self.sliding_attention or self.attention, self.sliding_layers * min(context, self.window)
        return [(self.attention, full * context), sliding]
