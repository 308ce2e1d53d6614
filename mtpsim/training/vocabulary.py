"""Choosing a head's common tokens: those that the target writes most, and some of every script."""

import unicodedata
from collections import defaultdict
from itertools import chain, zip_longest

import torch
from torch import Tensor

from mtpsim.targets.tokenizer import BROKEN, Tokenizer

RESERVED_SHARE = 1 / 8
HIGH_BYTES = 128
MOST_EARLIER_TOKENS = 250_000  # of text, that a continued head's vocabulary counts as


def reserved_tokens(tokenizer: Tokenizer, size: int) -> list[int]:
    """The single bytes, with which any character can be spelt, and then each script's tokens in turn.

    In a BPE vocabulary, a lower id is a commoner token.
    """
    scripts = defaultdict[str, list[int]](list)
    for token, text in enumerate(tokenizer.inner.batch_decode([[token] for token in range(tokenizer.size)])):
        if char := next((char for char in text if not char.isascii() and (char.isalpha() or char == BROKEN)), None):
            scripts[BROKEN if char == BROKEN else unicodedata.name(char, "?").split()[0]].append(token)
    single_bytes = scripts[BROKEN][:HIGH_BYTES]
    scripts[BROKEN] = scripts[BROKEN][HIGH_BYTES:]
    in_turn = (token for token in chain(*zip_longest(*scripts.values())) if token is not None)
    return [*single_bytes, *in_turn][: int(RESERVED_SHARE * size)]


def common_tokens(counts: Tensor, size: int, reserved: list[int], earlier: Tensor | None = None) -> Tensor:
    """The commonest come first, and ties go to the lower id.

    The `earlier` vocabulary counts as much as a short text, so a long one renews it.
    """
    shares = counts.double()
    if earlier is not None:
        zipf = 1 / torch.arange(1, len(earlier) + 1, dtype=torch.float64)  # stands in for its counts
        weight = counts.sum().clamp(1, MOST_EARLIER_TOKENS)
        shares = shares.index_add(0, earlier, weight * zipf / zipf.sum())
    order = shares.argsort(descending=True, stable=True)
    is_reserved = torch.isin(order, torch.tensor(reserved, dtype=torch.long))
    return order[is_reserved | ((~is_reserved).cumsum(0) <= size - len(reserved))]
