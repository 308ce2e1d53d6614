"""Which layers of the target's cache a head should read."""

import torch

from mtpsim.targets.checkpoint import blaming
from mtpsim.targets.model import Model
from mtpsim.targets.reference import load_module

LAYERS_READ = 3


@torch.no_grad()
def copying_layers(model: Model) -> list[int]:
    """The layers whose heads best find, in a repeated random sequence, the token that came next last time.

    Copying from the context is what a head cannot do from the final state alone.
    """
    period, size = min(48, model.checkpoint.window // 2), model.tokenizer.size
    tokens = torch.randint(size // 50, size // 2, (4, period), generator=torch.Generator().manual_seed(0)).repeat(1, 2)
    with blaming(model.name, "weights"):
        module = load_module(model.checkpoint, attn_implementation="eager")
        attentions = module(tokens, output_attentions=True, logits_to_keep=1).attentions  # [batch, head, query, key]
    queries = torch.arange(period + 1, 2 * period)
    by_head = torch.stack([layer[:, :, queries, queries - period + 1].mean((0, 2)) for layer in attentions])
    return sorted(by_head.square().sum(1).topk(min(LAYERS_READ, len(by_head))).indices.tolist())
