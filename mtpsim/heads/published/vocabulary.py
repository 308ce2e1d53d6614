"""The tables that a published head may have of its own: an embedding, and an output matrix over fewer tokens."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from mtpsim.errors import MtpsimError
from mtpsim.heads.published.base import Speculator

# t2d only repeats d2t, speculators may save the target's last layers, and rotary tables are worked out anew.
SPARE = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight", "rotary_emb.inv_freq")


class WithOwnTables(Speculator):
    d2t: Tensor | None  # row i of lm_head is the target's token i + d2t[i]

    def add_tables(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor], width: int) -> None:
        """Those that its files hold. Vocabularies may be padded, so any size that covers the tokenizer will do."""
        known, targets = self.target.tokenizer.size, self.target.checkpoint.config
        if not known <= (size := config.get("vocab_size", targets.vocab_size)) <= 1.05 * targets.vocab_size:
            self.require_same("vocabulary size", size, targets.vocab_size)
        self.embed_tokens = nn.Embedding(size, width) if "embed_tokens.weight" in tensors else None
        drafted = config.get("draft_vocab_size") or size
        has_output = "lm_head.weight" in tensors or drafted != size
        self.lm_head = nn.Linear(width, drafted, bias=False) if has_output else None
        self.register_buffer(
            "d2t", torch.empty(drafted, dtype=torch.long) if drafted != size or "d2t" in tensors else None
        )
        if self.embed_tokens is None or self.lm_head is None:
            self.require_same("width", width, targets.hidden_size)
        self._logit_scale = config.get("logit_scale") or 1.0
        if self.d2t is not None and "d2t" in tensors and tensors["d2t"].shape == self.d2t.shape:
            tokens = torch.arange(drafted, device="cpu") + tensors["d2t"]
            if tokens.min() < 0 or tokens.max() >= size or len(tokens.unique()) < drafted:
                raise MtpsimError(
                    f"d2t of {self.name} does not map to distinct tokens of the target; it should hold offsets"
                )

    @property
    def tokens(self) -> Tensor | None:
        return None if self.d2t is None else torch.arange(len(self.d2t), device=self.d2t.device) + self.d2t

    def logits(self, guesses: Tensor) -> Tensor:
        return super().logits(guesses) if self.lm_head is None else self._logit_scale * self._products(guesses).float()

    @cached_property
    def _products(self) -> Callable[[Tensor], Tensor]:
        """They are most of a step, and the CPU kernels are quicker than torch."""
        assert self.lm_head is not None
        if not self.target.has_kernels or self.target.dtype != torch.float32:
            return self.lm_head.forward
        from mtpsim.kernels.decode.linear import Matrix

        matrix = Matrix.exact(self.lm_head.weight)
        return lambda guesses: torch.from_numpy(matrix(guesses.detach().numpy()))
