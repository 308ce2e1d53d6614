"""What a projection's time is made of: by the part of a round, and by the kind of attention."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mtpsim.projection.answer import AttentionCost, BestDepth, RoundTime
from mtpsim.projection.architecture import Architecture, Attention, Indexer
from mtpsim.projection.results import Projection

CONTEXTS = [2**power for power in range(10, 18)]


def round_times(projection: Projection, best_depths: Sequence[BestDepth]) -> Iterator[RoundTime]:
    """At the first context and each batch size: a plain step, and a round at the best depth."""
    server = projection.server
    context = projection.contexts[0]
    for best in best_depths:
        if best.context == context:
            depth = best.depth or projection.depths[0]
            drafting = server.round_seconds(best.batch, context, depth, projection.lengths[depth], projection.tree)
            yield RoundTime(best.batch, 0, server.round_seconds(best.batch, context, 0, 1.0))
            yield RoundTime(best.batch, depth, drafting)


def attention_costs(projection: Projection) -> Iterator[AttentionCost]:
    """Of a plain step at the largest batch size that fits, with each kind of attention in every layer."""
    server = projection.server
    model = server.target.model
    batch = max(row.batch for row in projection.rows if row.fits)
    for name, (attention, indexer) in _kinds_of_attention(model).items():
        is_the_models = attention is model.attention and (not attention.is_latent or indexer is model.indexer)
        changed = replace(model, attention=attention, indexer=indexer, sliding_layers=0, linear=None)
        variant = replace(server, target=replace(server.target, model=changed), kind="lookup")
        for context in CONTEXTS:
            milliseconds = 1000 / variant.tokens_per_second(batch, context, 0, 1)
            fits = batch <= variant.largest_batch(context)
            yield AttentionCost(name, batch, context, milliseconds, fits, is_the_models)


def _kinds_of_attention(model: Architecture) -> dict[str, tuple[Attention, Indexer | None]]:
    """The model's own attention stands for its kind. The other kinds get GLM-5's sizes, or Llama's grouping."""
    own = model.attention
    heads = model.heads
    head_size = 128 if own.is_latent else own.cached // (2 * own.shards)
    full = Attention.grouped(heads, heads, head_size)
    grouped = Attention.grouped(heads, max(1, min(8, heads // 4)), head_size)
    latent = Attention.latent(heads, 512, 64)
    if own.is_latent:
        latent = own
    elif own.shards < heads:
        grouped = own
    else:
        full = own
    return {
        "full": (full, None),
        "grouped": (grouped, None),
        "latent": (latent, None),
        "latent and sparse": (latent, model.indexer or Indexer(model.layers, 32, 128, 2048, 0)),
    }
