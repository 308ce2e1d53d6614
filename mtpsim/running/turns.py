"""Later turns of a conversation, each as a prompt of its own that follows the target's earlier answers."""

from dataclasses import replace

from mtpsim.engine.answer import Request
from mtpsim.errors import notice
from mtpsim.progress import progress_bar
from mtpsim.prompts.encoding import encode_prompts
from mtpsim.prompts.prompt import ASSISTANT, USER, Message, Prompt
from mtpsim.prompts.reasoning import without_reasoning
from mtpsim.replay.store import TraceStore
from mtpsim.running.plan import Method
from mtpsim.targets.generation import before_stop
from mtpsim.targets.model import Model


def with_turns(target: Model, prompts: list[Prompt], methods: list[Method], progress: bool) -> list[Prompt]:
    """Every method gets the same earlier answers: plain decoding's. They are kept on record, so a rerun has them."""
    store = TraceStore(target, [method.drafter.needs for method in methods if method.drafter])
    settings = methods[0].settings
    conversations = [[prompt] for prompt in prompts]
    replies = _Replies(target)
    while going_on := [turns for turns in conversations if turns[-1].later]:
        asked = [turns[-1] for turns in going_on]
        encoded = encode_prompts(asked, target, settings, quiet=True)
        requests = [
            [Request(tokens, 0, settings, stop=prompt.stop)] for prompt, (_, tokens) in zip(asked, encoded, strict=True)
        ]
        with progress_bar("Answering earlier turns", len(going_on), "prompts", progress) as bar:
            answers = [trace.tokens for chunk in store.chunks(requests, bar.update) for (trace,) in chunk]
        for turns, (rendered, _), answer in zip(going_on, encoded, answers, strict=True):
            reply = replies.content(turns[-1], rendered, answer)
            turns.append(_next_turn(turns[-1], reply, f"turn {len(turns) + 1} of {turns[0].origin}"))
    replies.give_notices()
    return [replace(prompt, later=(), answer=prompt.right_answer) for turns in conversations for prompt in turns]


def _next_turn(prompt: Prompt, reply: str, origin: str) -> Prompt:
    asked = Message(USER, prompt.text, parts=prompt.parts)
    earlier = (*prompt.earlier, asked, *prompt.steps, Message(ASSISTANT, reply))
    text, *later = prompt.later
    fresh = replace(prompt, parts=(), steps=(), prefill=None)
    return replace(fresh, text=text, earlier=earlier, later=tuple(later), origin=origin)


class _Replies:
    """Answers as a server returns them, and so as its client sends them back."""

    def __init__(self, target: Model) -> None:
        self._tokenizer = target.tokenizer
        self._end_tokens = target.generation.end_tokens
        self._all_reasoning = 0
        self._unknown_marks: set[str] = set()

    def content(self, prompt: Prompt, rendered: str, answer: list[int]) -> str:
        begun = prompt.prefill or ""
        special_texts = self._tokenizer.special_texts
        pieces = self._tokenizer.spell([token for token in answer if token not in self._end_tokens])
        marked = begun + before_stop("".join(pieces), prompt.stop)
        content = without_reasoning(marked, rendered.rstrip().removesuffix(begun.rstrip()), special_texts)
        if content == marked:
            self._unknown_marks |= special_texts.intersection(pieces)
            return begun + before_stop(self._tokenizer.decode(answer), prompt.stop)
        for text in special_texts:
            content = content.replace(text, "")
        self._all_reasoning += not content.strip()
        return content

    def give_notices(self) -> None:
        if self._all_reasoning:
            notice(
                f"Earlier answers that end inside their reasoning are empty in later turns: {self._all_reasoning:,}. "
                "A larger --max-new-tokens lets them finish."
            )
        if self._unknown_marks:
            notice(
                f"Earlier answers hold special tokens such as {min(self._unknown_marks)}, which are left out of later "
                "turns. Any reasoning that they mark stays in."
            )
