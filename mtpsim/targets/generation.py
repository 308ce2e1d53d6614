"""What a model's generation config adds to decoding: end tokens, stop strings, penalties and bans."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from mtpsim.errors import notice
from mtpsim.targets.blame import blaming
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.logits import Logits, as_logits, on_host
from mtpsim.targets.tokenizer import Tokenizer

# Each with the value at which it does nothing. Temperature, top-k and top-p come from the flags alone.
APPLIED = {
    **{"sequence_bias": None, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "bad_words_ids": None},
    **{"min_length": 0, "min_new_tokens": 0, "suppress_tokens": None, "begin_suppress_tokens": None},
}
NOT_APPLIED = {
    **{"num_beams": 1, "guidance_scale": 1, "penalty_alpha": 0, "typical_p": 1, "min_p": 0, "epsilon_cutoff": 0},
    **{"eta_cutoff": 0, "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "dola_layers": None},
    **{"presence_penalty": 0, "frequency_penalty": 0, "exponential_decay_length_penalty": None},
    **{"forced_bos_token_id": None, "forced_eos_token_id": None, "watermarking_config": None},
}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def before_stop(text: str, stop_strings: Iterable[str]) -> str:
    """As a server returns it: without the first stop string, and whatever follows that."""
    return text[: min((text.index(stop) for stop in stop_strings if stop and stop in text), default=None)]


class Generation:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._processors = lru_cache(64)(self._make_processors)
        with blaming(checkpoint.name, "generation config"):
            stated = checkpoint.read_json("generation_config.json") or checkpoint.stated
            self._applied, left_out = (
                {name: stated[name] for name, idle in names.items() if stated.get(name) not in (None, [], idle)}
                for names in (APPLIED, NOT_APPLIED)
            )
            named = stated.get("eos_token_id"), getattr(checkpoint.config, "eos_token_id", None), tokenizer.end_token
            self.end_tokens = frozenset(token for ends in named for token in _as_list(ends))
            self._stop_strings = [str(text) for text in _as_list(stated.get("stop_strings")) if text]
            self.record = self._applied | ({"stop_strings": self._stop_strings} if self._stop_strings else {})
            self.left_out = sorted(left_out)
            self.adjusted(np.zeros((1, checkpoint.config.vocab_size), np.float32), [0], 1)  # a bad value fails now
        if left_out:
            notice(f"The generation config of {checkpoint.name} sets {', '.join(self.left_out)}, which is not applied.")

    def ends(self, answer: Sequence[int], stop_strings: Sequence[str] = ()) -> bool:
        """Whether its last token is an end token, or completes a stop string: the model's, or one of the prompt's."""
        if answer[-1] in self.end_tokens:
            return True
        if not (stops := [*self._stop_strings, *filter(None, stop_strings)]):
            return False
        longest = max(len(stop.encode(errors="replace")) for stop in stops)  # a token has at least one byte
        tail = "".join(self._tokenizer.spell(answer[-longest:]))
        return any(stop in tail for stop in stops)

    def adjusted(self, logits: Logits, text: Sequence[int], prompt_length: int) -> Logits:
        """`logits` after the penalties and bans, which are worked out on the host.

        The last row follows all of `text`, and each earlier one a token less.
        """
        if not self._applied:
            return logits
        tokens = torch.tensor([text])
        rows = []
        for length, row in enumerate(torch.tensor(on_host(logits)).split(1), start=len(text) - len(logits) + 1):
            for processor in self._processors(prompt_length):
                row = processor(tokens[:, :length], row)
            rows.append(row)
        return as_logits(torch.cat(rows).to(torch.as_tensor(logits).device))

    def _make_processors(self, prompt_length: int) -> list[Any]:
        """transformers' own, in the order in which its `generate` applies them."""
        from transformers.generation import logits_process as hf

        ends = sorted(self.end_tokens)
        makers = {
            "sequence_bias": hf.SequenceBiasLogitsProcessor,
            "repetition_penalty": lambda value: hf.RepetitionPenaltyLogitsProcessor(float(value)),
            "no_repeat_ngram_size": hf.NoRepeatNGramLogitsProcessor,
            "bad_words_ids": lambda value: hf.NoBadWordsLogitsProcessor(value, ends),
            "min_length": lambda value: hf.MinLengthLogitsProcessor(value, ends),
            "min_new_tokens": lambda value: hf.MinNewTokensLengthLogitsProcessor(prompt_length, value, ends),
            "suppress_tokens": hf.SuppressTokensLogitsProcessor,
            "begin_suppress_tokens": lambda value: hf.SuppressTokensAtBeginLogitsProcessor(value, prompt_length),
        }
        return [makers[name](value) for name, value in self._applied.items()]
