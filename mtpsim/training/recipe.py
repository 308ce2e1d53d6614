"""The choices that training makes, the same for every kind of head, and the head that it starts from."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from mtpsim.errors import MtpsimError
from mtpsim.heads.module import Design, Head
from mtpsim.heads.store import StoredHead
from mtpsim.targets.model import Model
from mtpsim.targets.rotary import cached_frequencies
from mtpsim.training.scripts import GIVEN
from mtpsim.training.writer import Conversation


@dataclass(frozen=True)
class Recipe:
    learning_rate: float = 0.002
    weight_decay: float = 0.1
    batch_tokens: int = 2048
    warm_up: float = 0.02  # shares of the whole training
    decay_from: float = 0.4
    unroll_from: float = 0.6
    unrolled_steps: int = 3
    state_weight: float = 2.0
    token_weight: float = 0.3
    teacher_temperature: float = 0.7
    scored_vocabulary: int = 4096  # the loss scores this many common tokens, and the batch's own
    draft_vocabulary: int = 8192

    def for_continuing(self) -> "Recipe":
        """A trained head is past the stage of single steps, and the full rate would undo much of what it knows."""
        return replace(self, learning_rate=self.learning_rate / 4, warm_up=0.1, unroll_from=0.0)

    def rate(self, done: float) -> float:
        return self.learning_rate * min(0.05 + done / self.warm_up, 1, (1 - done) / (1 - self.decay_from))


def design_for(kind: str, model: Model, sample: Conversation, layers: Sequence[int], recipe: Recipe) -> Design:
    """An mtp block has a full set of queries for each layer that it reads. An eagle block's FFN makes up for that."""
    config, width, (_, kv_heads, head_size) = model.checkpoint.config, sample.states.shape[1], sample.keys.shape
    ffn_size = getattr(config, "intermediate_size", None) or 8 * width // 3
    layer_kv_heads = kv_heads // len(layers)
    group = config.num_attention_heads // layer_kv_heads
    vocabulary = min(recipe.draft_vocabulary, model.tokenizer.size)
    if kind == "mtp":
        return Design(kind, width, ffn_size, head_size, kv_heads, group, tuple(layers), vocabulary)
    spare_columns = 2 * head_size * (kv_heads * group - layer_kv_heads * (group + 1))
    return Design(
        kind, width, ffn_size + round(spare_columns / 96) * 32, head_size, layer_kv_heads, group, (), vocabulary
    )


@torch.no_grad()
def new_head(design: Design, model: Model, conversations: Sequence[Conversation], seed: int) -> Head:
    head, generator = Head(design), torch.Generator().manual_seed(seed)
    for layer in (head.merge, head.attention_in, head.ffn_in):
        nn.init.normal_(layer.weight, std=0.5 * layer.in_features**-0.5, generator=generator)
    for layer in (head.attention_out, head.ffn_out):
        nn.init.zeros_(layer.weight)
    # A state's coordinates differ widely in size. The two norms at the ends even that out for the block.
    sizes = torch.cat([talk.states for talk in conversations[:64]]).float().square().mean(0).sqrt().clamp(min=1e-3)
    head.state_norm.weight.copy_(sizes.square().mean().sqrt() / sizes)
    head.final_norm.weight.copy_(sizes)

    frequencies = cached_frequencies(model.checkpoint.config, design.head_size)
    if frequencies is not None:
        head.frequencies.copy_(frequencies)
    elif design.own_cache:
        head.frequencies.copy_(10_000 ** -(torch.arange(0, design.head_size, 2) / design.head_size))

    head.vocabulary.copy_(_commonest(_token_counts(model, conversations), design))
    return head


@torch.no_grad()
def continued_head(parent: StoredHead, model: Model, conversations: Sequence[Conversation], layers: list[int]) -> Head:
    """The parent's weights. Its vocabulary takes in the new text's common tokens, in place of its own rarest."""
    if not parent.design.own_cache and list(parent.design.layers) != layers:
        raise MtpsimError(f"the head in {parent.folder} reads other layers than the corpus holds; train without --from")
    head, counts = copy.deepcopy(parent.module()).requires_grad_(True), _token_counts(model, conversations).double()
    zipf = 1 / torch.arange(1, len(head.vocabulary) + 1, dtype=torch.float64)  # stands in for the old counts
    shares = (counts / counts.sum()).index_add(0, head.vocabulary, zipf / zipf.sum())
    head.vocabulary.copy_(_commonest(shares, head.design))
    return head


def _token_counts(model: Model, conversations: Sequence[Conversation]) -> torch.Tensor:
    written = torch.cat([talk.tokens[talk.roles != GIVEN] for talk in conversations])
    return torch.bincount(written, minlength=model.tokenizer.size)


def _commonest(counts: torch.Tensor, design: Design) -> torch.Tensor:
    """Ties go to the lower id, which in a BPE vocabulary is the commoner token."""
    return counts.argsort(descending=True, stable=True)[: design.vocabulary_size]
