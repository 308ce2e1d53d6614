"""A target with its drafter: what a round costs, and what fits in memory."""

from dataclasses import dataclass, replace
from functools import cached_property

from mtpsim.projection.architecture import NO_EXPERTS, Architecture, Attention
from mtpsim.projection.passes import Placed, Seconds

USABLE_MEMORY = 0.9  # the rest is for activations and the engine
EAGLE_VOCABULARY = 32_000
BLOCK_KINDS = ("dflash", "dspark")
# The usual sizes in the configs of SpecForge and DeepSpec
BLOCK_LAYERS = 5
BLOCK_HEADS = 32
BLOCK_KV_HEADS = 8
BLOCK_HEAD_SIZE = 128
MARKOV_RANK = 256
MOST_GPUS = 1024


@dataclass(frozen=True)
class Server:
    target: Placed
    kind: str  # of drafter
    draft_model: Architecture | None = None
    most_rows: int = 1  # that a pass verifies for one sequence. Linear attention keeps a state for each.

    @cached_property
    def drafter(self) -> Placed | None:
        """Published 4-bit checkpoints leave their drafters in bf16."""
        if self.kind == "lookup":
            return None
        weights = "bf16" if self.target.weights in ("fp4", "int4") else self.target.weights
        return replace(self.target, model=self.draft_model or _head(self.target.model, self.kind), weights=weights)

    @property
    def draft_model_name(self) -> str | None:
        return self.draft_model.name if self.draft_model else None

    def round_seconds(self, batch: int, context: float, depth: int, length: float, rows: int | None = None) -> Seconds:
        """Depth 0 is a plain step. A tree verifies `rows` tokens where a chain verifies depth + 1."""
        rows = rows or depth + 1
        constants = self.target.constants
        parts = self.target.seconds(batch, rows, context)
        parts["overhead"] += batch * rows * self.target.model.vocabulary * constants.logit_seconds
        parts["drafting"] = 0.0
        if depth and self.drafter and self.kind in BLOCK_KINDS:
            parts["drafting"] = _block_seconds(self.drafter, self.kind, batch, context, depth)
        elif depth and self.drafter:
            # A head's own cache must first take in the last round's tokens.
            first = self.drafter.seconds(batch, length if self.kind in ("nextn", "eagle") else 1, context)
            later = self.drafter.seconds(batch, 1, context)
            steps = sum(first.values()) + (depth - 1) * sum(later.values())
            parts["drafting"] = steps + depth * constants.draft_step_seconds
        return parts

    def tokens_per_second(
        self, batch: int, context: float, depth: int, length: float, rows: int | None = None
    ) -> float:
        return batch * length / sum(self.round_seconds(batch, context, depth, length, rows).values())

    def drafter_cache_bytes(self, context: float) -> float:
        """With the copies of a recurrent state that only drafting needs."""
        copies = (self.most_rows - 1) * self.target.state_bytes()
        if self.drafter is None or self.kind == "mtp":
            return copies
        return copies + self.drafter.cache_bytes(context) + self.most_rows * self.drafter.state_bytes()

    def cache_bytes(self, context: float) -> float:
        """On each GPU, for one sequence."""
        return self.target.cache_bytes(context) + self.target.state_bytes() + self.drafter_cache_bytes(context)

    def weight_bytes(self) -> float:
        """On each GPU."""
        if self.drafter is None:
            return self.target.weight_bytes()
        draft_model = self.drafter.model
        if self.kind in ("mtp", "nextn", *BLOCK_KINDS):  # the output matrix is the target's
            draft_model = replace(draft_model, vocabulary=0)
        return self.target.weight_bytes() + replace(self.drafter, model=draft_model).weight_bytes()

    def free_bytes(self) -> float:
        """On each GPU, for caches."""
        return 1e9 * self.target.gpu.memory_gb * USABLE_MEMORY - self.weight_bytes()

    def largest_batch(self, context: float) -> int:
        return max(0, int(self.free_bytes() // self.cache_bytes(context)))

    def on(self, gpus: int) -> "Server":
        return replace(self, target=replace(self.target, gpus=gpus))

    def gpus_needed(self, batch: int, context: float) -> int | None:
        """The fewest GPUs, as a power of two, that hold this batch.

        It is None if no number does, which can happen because every GPU keeps the whole of a latent cache.
        """
        counts = (2**power for power in range(MOST_GPUS.bit_length()))
        return next((gpus for gpus in counts if self.on(gpus).largest_batch(context) >= batch), None)


def _block_seconds(drafter: Placed, kind: str, batch: int, context: float, depth: int) -> float:
    """One pass. For each draft, DSpark then reads its Markov matrix, with about the kernels of a layer."""
    constants = drafter.constants
    rows = depth if kind == "dspark" else depth + 1
    seconds = sum(drafter.seconds(batch, rows, context).values()) + constants.draft_step_seconds
    if kind == "dspark":
        matrix = replace(drafter.model, layers=0, width=MARKOV_RANK, other_weights=0)
        markov = replace(drafter, model=matrix, gpus=1)  # vLLM gives each GPU a copy
        seconds += depth * (sum(markov.seconds(batch, 1, context).values()) + constants.layer_seconds)
    return seconds


def _block_drafter(target: Architecture) -> Architecture:
    """Dense layers of the target's width, behind a projection of as many of the target's hidden states."""
    return Architecture(
        name=target.name,
        layers=BLOCK_LAYERS,
        width=target.width,
        heads=BLOCK_HEADS,
        vocabulary=target.vocabulary,
        attention=Attention.grouped(BLOCK_HEADS, BLOCK_KV_HEADS, BLOCK_HEAD_SIZE),
        attention_weights=2 * (BLOCK_HEADS + BLOCK_KV_HEADS) * BLOCK_HEAD_SIZE * target.width,
        ffn_weights=9 * target.width**2,
        embedding_weights=0,
        other_weights=BLOCK_LAYERS * target.width**2,
    )


def _head(target: Architecture, kind: str) -> Architecture:
    """One block of the target's, behind a projection of the state and the embedding."""
    if kind in BLOCK_KINDS:
        return _block_drafter(target)
    attention_weights = target.attention_weights + 2 * target.width**2
    block = replace(target, layers=1, attention_weights=attention_weights, embedding_weights=0)
    block = replace(block, sliding_layers=0, linear=None, other_weights=0)
    if kind == "eagle":
        return replace(block, experts=NO_EXPERTS, indexer=None, vocabulary=min(target.vocabulary, EAGLE_VOCABULARY))
    indexer = target.indexer and replace(target.indexer, layers=int(kind == "nextn"))  # mtp reuses the target's indices
    return replace(block, experts=replace(target.experts, layers=min(1, target.experts.layers)), indexer=indexer)
