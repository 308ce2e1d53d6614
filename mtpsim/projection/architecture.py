"""A model as the cost model sees it: counts of weights, and what attention caches and computes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Attention:
    cached: int  # values for each position in each layer
    shards: int  # the ways in which the cache can be split. Past that, GPUs hold copies.
    operations: int  # for one query against one position, over all heads

    @classmethod
    def grouped(cls, heads: int, kv_heads: int, head_size: int) -> "Attention":
        return cls(2 * kv_heads * head_size, kv_heads, 4 * heads * head_size)

    @classmethod
    def latent(cls, heads: int, rank: int, rotary: int) -> "Attention":
        """Every head reads the one compressed vector, as in decoding kernels."""
        return cls(rank + rotary, 1, 2 * heads * (2 * rank + rotary))


@dataclass(frozen=True)
class Indexer:
    """It scores every position, so that attention can read the best `top_k` alone."""

    layers: int  # that run it. The others reuse the last indices.
    heads: int
    head_size: int  # its one key for each position, cached in 8 bits
    top_k: int
    weights: int  # in each layer that runs it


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

    @property
    def mixing_weights(self) -> int:
        """Attention's, the indexer's and the routers'."""
        indexer = self.indexer.layers * self.indexer.weights if self.indexer else 0
        return self.layers * self.attention_weights + indexer + self.experts.layers * self.experts.count * self.width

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

    def positions_held(self, context: float) -> float:
        """Summed over the layers."""
        return (self.layers - self.sliding_layers) * context + self.sliding_layers * min(context, self.window)
