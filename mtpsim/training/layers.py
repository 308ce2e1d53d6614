"""Which parts of the target a head should read, by measurement."""

from typing import Any

import torch

from mtpsim.cache import recall, remember
from mtpsim.engine.drafter import Needs
from mtpsim.targets.base import KVHead
from mtpsim.targets.blame import blaming
from mtpsim.targets.hf.modules import load_module
from mtpsim.targets.hf.runner import TransformersRunner
from mtpsim.targets.model import Model


def copying_heads(model: Model) -> list[KVHead]:
    """The KV heads whose queries best find, in a repeated random sequence, the token that came next last time.

    Copying from the context is what a head cannot do from the final state alone. The best come first, and there are
    as many as two layers have.
    """
    entry = model.checkpoint.cache_folder / "digests" / f"copying-{model.identity['digest']}"
    if not (heads := recall(entry)):
        heads = _measure(model)
        remember(entry, heads)
    return [(layer, head) for layer, head in heads]


@torch.no_grad()
def _measure(model: Model) -> list[KVHead]:
    period = min(48, model.checkpoint.window // 2)
    size = model.tokenizer.size
    shapes = model.checkpoint.kv_shapes
    tokens = torch.randint(size // 50, size // 2, (4, period), generator=torch.Generator().manual_seed(0)).repeat(1, 2)
    with blaming(model.name, "weights"):
        attentions = _attentions(model, tokens.to(model.device))
    queries = torch.arange(period + 1, 2 * period)
    scores = dict[KVHead, float]()
    attending = [(layer, kv_heads) for layer, (kv_heads, _) in enumerate(shapes) if kv_heads]
    attentions = [weights for weights in attentions if weights is not None]
    for weights, (layer, kv_heads) in zip(attentions, attending, strict=False):
        by_query_head = weights[:, :, queries, queries - period + 1].float().mean((0, 2))
        for head, group in enumerate(by_query_head.view(kv_heads, -1)):
            scores[layer, head] = float(group.square().sum())
    return sorted(scores, key=lambda head: -scores[head])[: model.checkpoint.kv_shape[0] * min(2, len(attending))]


def _attentions(model: Model, tokens: torch.Tensor) -> Any:
    """Each layer's, as [batch, head, query, key]. A model that fills its device has no room for a second copy."""
    runner = None if model.is_tuned else model.runner
    module = runner.module if isinstance(runner, TransformersRunner) else load_module(model.checkpoint)
    usual = module.config._attn_implementation
    module.set_attn_implementation("eager")
    try:
        return module(tokens, output_attentions=True, logits_to_keep=1).attentions
    finally:
        module.set_attn_implementation(usual)


def usual_needs(model: Model) -> Needs:
    """The KV heads that copy best, and the first and last layer of the best four.

    Their keys and values are made from the hidden states that enter those layers.
    """
    heads = copying_heads(model)
    layers = [layer for layer, _ in heads[:4]]
    return Needs(sorted({min(layers), max(layers)}), heads)
