"""Text to tokens and back, the way the model was trained to see it."""

import json
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.targets.checkpoint import Checkpoint, blaming

BROKEN = "\ufffd"  # what part of a character decodes to


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoTokenizer

        self._name = checkpoint.name
        with blaming(checkpoint.name, "tokenizer"):
            self._inner: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
            generation = checkpoint.folder / "generation_config.json"
            generation_ends = json.loads(generation.read_bytes()).get("eos_token_id") if generation.is_file() else None
        self.pieces: dict[int, str] = {token: piece for piece, token in self._inner.get_vocab().items()}
        if len(self.pieces) <= len(self._inner.all_special_ids):  # transformers makes this up when files are missing
            raise MtpsimError(f"{checkpoint.name} has no tokenizer files; put them beside its weights")
        # An embedding matrix may have more rows than this. They are padding, never drafted or emitted.
        self.size: int = min(max(self.pieces) + 1, checkpoint.config.vocab_size)
        self._added_by = lru_cache(2**16)(self._decode_inside)
        self.has_chat_template = bool(self._inner.chat_template)
        named = generation_ends, getattr(checkpoint.config, "eos_token_id", None), self._inner.eos_token_id
        self.end_tokens = frozenset(
            token for ends in named for token in (ends if isinstance(ends, list) else [ends]) if token is not None
        )

    def render(self, *turns: str, system: str | None = None) -> str:
        """Turns of the user and the model, the user's first and last, up to where the next answer starts."""
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
        messages[:0] = [{"role": "system", "content": system}] if system else []
        with blaming(self._name, "chat template"):
            return str(self._inner.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def encode(self, text: str, start_token: bool = False) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=start_token, verbose=False))

    def encode_prompt(
        self, prompt: str, raw: bool = False, system: str | None = None, history: Sequence[str] = ()
    ) -> list[int]:
        if raw or not self.has_chat_template:
            return self.encode("\n\n".join([*([system] if system else []), *history, prompt]), start_token=True)
        return self.encode(self.render(*history, prompt, system=system))  # a template writes its own start token

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def spell(self, tokens: Sequence[int]) -> list[str]:
        """The text of each token, special ones too. A character that spans several tokens goes to its last."""
        texts: list[str] = []
        for broken, group in groupby(tokens, lambda token: BROKEN in self._added_by((token,))):
            run, shown = tuple(group), 0
            if not broken:
                texts += [self._added_by((token,)) for token in run]
                continue
            for end in range(1, len(run) + 1):
                whole = self._added_by(run[:end]).rstrip(BROKEN if end < len(run) else "")
                texts.append(whole[shown:])
                shown = max(shown, len(whole))
        return texts

    def label(self, token: int) -> str:
        """A token's text, or its number if it is only part of a character."""
        text = self._added_by((token,))
        return f"<token {token}>" if BROKEN in text else text

    def _decode_inside(self, tokens: tuple[int, ...]) -> str:
        """Some tokenizers drop a text's first space, so another token goes in front."""
        front = self.encode("a")
        alone, joined = (
            self._inner.decode(ids, clean_up_tokenization_spaces=False) for ids in (front, [*front, *tokens])
        )
        return str(joined[len(alone) :])

    def require_same(self, draft: "Tokenizer") -> None:
        for token in range(max(self.size, draft.size)):
            ours, theirs = self.pieces.get(token), draft.pieces.get(token)
            if ours != theirs:
                raise MtpsimError(
                    f"draft model {draft._name} has another tokenizer than {self._name}: token {token} is "
                    f"{theirs!r} there and {ours!r} here; give a --draft-model from the target's family"
                )
