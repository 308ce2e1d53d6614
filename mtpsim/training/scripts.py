"""What each conversation of the corpus is made of, as tokens in the chat template and gaps that the target fills."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mtpsim.files import digest
from mtpsim.prompts.encoding import encode_prompts
from mtpsim.prompts.prompt import ASSISTANT, USER, Message, Prompt
from mtpsim.settings import Settings
from mtpsim.targets.model import Model
from mtpsim.training.conversation import ANSWERED, GIVEN, READ
from mtpsim.training.documents import Block
from mtpsim.training.mix import OF_BLOCKS, Mix, OwnPrompt, Schedule, set_apart, weights_of
from mtpsim.training.turns import OPENERS, Gap, Passage, Turn, Turns

FORMAT = 4  # part of a corpus's name, by which an unfinished training knows its request
REVISION = 1  # of the cached text. It changes whenever the same name would give other text.
ANSWER = Gap(ANSWERED, temperature=0.6, least=1, most=176)


class Given(NamedTuple):
    role: int
    tokens: list[int]


@dataclass(frozen=True)
class Script:
    index: int
    kind: str
    parts: list[Given | Gap]


class Scripts:
    """A script depends on the seed and its index alone. Those with a negative index are held-out prompts."""

    def __init__(
        self,
        model: Model,
        seed: int = 0,
        mix: Mapping[str, int] | None = None,
        prompts: Sequence[OwnPrompt] = (),
        blocks: Sequence[Block] = (),
        settings: Settings | None = None,
    ) -> None:
        """`settings` give the system message and the template's options."""
        settings = settings or Settings(max_new_tokens=1)
        self.seed = seed
        self.mix = dict(mix or weights_of(None, bool(blocks)))
        self._tokenizer = model.tokenizer
        self._turns = Turns(model.tokenizer, model.checkpoint.window)
        given = OPENERS, [prompt.tokens for prompt in prompts], [digest(block) for block in blocks]
        template = settings.system, settings.template_kwargs
        self.name = digest([FORMAT, model.identity["digest"], seed, self.mix, *given, *template])
        self.cache_key = digest([REVISION, self.name, [prompt.category for prompt in prompts]])

        self._blocks, self._held_out_blocks = set_apart(blocks, lambda block: block.text, OF_BLOCKS)
        mixed = Mix(self.mix, prompts, seed)
        held_out_shares = mixed.shares if self._held_out_blocks else mixed.shares | {"document": 0}
        self.schedule = Schedule(mixed.shares, mixed.trained, mixed.repeats)
        self._held_out_schedule = Schedule(held_out_shares, mixed.held_out, repeats=False)
        self.prompts_to_train_on = sum(map(len, mixed.trained.values()))

        self._start = ""
        self._before_answer = "\n\n"
        self._after_answer = "\n\n"
        if model.tokenizer.has_chat_template:
            exchange = Message(USER, "Hello"), Message(ASSISTANT, "@@@")
            blanks = [Prompt("@@@", origin="the corpus", earlier=earlier) for earlier in ((), exchange)]
            first, second = encode_prompts(blanks, model, settings, quiet=True)
            self._start, self._before_answer = first.text.split("@@@")
            self._after_answer = second.text.split("@@@")[1]

    def script(self, index: int) -> Script:
        is_held_out = index < 0
        kind, prompt = self._held_out_schedule[-index - 1] if is_held_out else self.schedule[index]
        parts: list[Given | Gap]
        if prompt:
            parts = [Given(GIVEN, prompt.tokens), ANSWER]
        else:
            blocks = self._held_out_blocks if is_held_out else self._blocks
            parts = self._in_template(self._turns.of(kind, random.Random(f"{self.seed} {index}"), blocks))
        return Script(index, kind, parts[: parts.index(ANSWER)] if is_held_out else parts)

    def _in_template(self, turns: list[Turn]) -> list[Given | Gap]:
        parts = list[Given | Gap]()
        text = self._start
        for part in (part for turn in turns for part in (*turn, self._before_answer, ANSWER, self._after_answer)):
            if not isinstance(part, Gap | Passage):
                text += part
                continue
            space = " " if isinstance(part, Passage) and text.endswith(" ") else ""  # it belongs to the next token
            start_token = not parts and not self._tokenizer.has_chat_template
            tokens = self._tokenizer.encode(text.removesuffix(space), start_token) or self._tokenizer.encode("\n")
            parts += [
                Given(GIVEN, tokens),
                part if isinstance(part, Gap) else Given(READ, self._tokenizer.encode(space + part)),
            ]
            text = ""
        return parts
