"""Saved answers as tokens, each with the settings that it is said to have been written with."""

import hashlib
import json
import pickle
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import IO, Any

from mtpsim.drafters.memory import PastAnswer, PromptKeys
from mtpsim.errors import MtpsimError, notice
from mtpsim.files import digest
from mtpsim.prompts.encoding import Encoded, encode_inside, encode_prompt
from mtpsim.prompts.exchanges import Exchange, OwnSettings
from mtpsim.prompts.passed_over import PassedOver
from mtpsim.prompts.prompt import Prompt
from mtpsim.prompts.reasoning import is_left_in_reasoning
from mtpsim.prompts.replies import Reply
from mtpsim.prompts.templating import answer_in_template
from mtpsim.scoring.served import within
from mtpsim.scoring.sources import Given
from mtpsim.servers.replies import Reply as ServedReply
from mtpsim.settings import Settings
from mtpsim.targets.model import Model
from mtpsim.targets.tokenizer import BROKEN, Tokenizer

COMPARED_CHARACTERS = 32  # of an answer, to see whether its token ids are this tokenizer's


@dataclass(frozen=True)
class SavedAnswer:
    exchange: Exchange  # as the log has it
    prompt: Prompt
    encoded: Encoded
    tokens: list[int]
    has_ids: bool  # or else `tokens` are the usual ones for its text, which the model need not have chosen
    stop: str | None  # as in an Output. None if an end token may have followed, which a log leaves out.
    settings: Settings
    repeat: int  # how many answers to the same prompt, at the same temperature, come before it
    served: ServedReply | None  # in a run of `measure`: the server's own rounds on this answer

    @property
    def text(self) -> list[int]:
        return self.encoded.tokens + self.tokens

    def as_past(self, keys: PromptKeys) -> PastAnswer:
        return keys.past_answer(self.prompt, self.encoded, self.tokens)

    @property
    def key(self) -> str:
        """All that decides the target's pass over it."""
        return digest([self.encoded.tokens, self.tokens, self.has_ids, *self.possible_stops])

    @property
    def possible_stops(self) -> tuple[str, ...]:
        """The stop strings that may have cut its last token in two."""
        return () if self.has_ids or self.stop else self.prompt.stop

    @property
    def lacks_reasoning(self) -> bool:
        """Whether there are signs that the model reasoned, and that the log kept only what followed."""
        reply = self.exchange.reply
        if self.has_ids or reply.message.reasoning or self.stop == "limit":
            return False
        has_far_fewer_tokens = 1.25 * len(self.tokens) + 16 < (reply.new_tokens or 0)
        return has_far_fewer_tokens or is_left_in_reasoning(reply.message.text, self.encoded.text)


class SavedAnswers(Sequence[SavedAnswer]):
    """They wait in a temporary file, since a log may be larger than memory."""

    def __init__(self, answers: Iterable[SavedAnswer], file: IO[bytes]) -> None:
        self._file = file
        self._starts = array("q")
        self.keys: list[str] = []
        self.prompt_lengths: list[int] = []
        self.answer_lengths: list[int] = []
        self.temperatures: set[float] = set()
        checksum = hashlib.sha256()
        for answer in answers:
            settings = answer.settings
            self._starts.append(file.tell())
            pickle.dump(answer, file)
            self.keys.append(answer.key)
            self.prompt_lengths.append(len(answer.encoded.tokens))
            self.answer_lengths.append(len(answer.tokens))
            self.temperatures.add(settings.temperature)
            checksum.update(digest([self.keys[-1], answer.stop, settings.flags, answer.prompt.category]).encode())
        self.digest = checksum.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        self._file.seek(self._starts[index])
        return pickle.load(self._file)

    @property
    def text_lengths(self) -> list[int]:
        return [prompt + answer for prompt, answer in zip(self.prompt_lengths, self.answer_lengths, strict=True)]


class AnswerEncoder:
    """A row's own temperature and cuts come before the `flags`. An answer is cut after `most_tokens`."""

    def __init__(self, target: Model, flags: Settings, most_tokens: int | None) -> None:
        self._target = target
        self._flags = flags
        self._most_tokens = most_tokens or target.checkpoint.window
        self._notices: dict[str, None] = {}
        self._copies: Counter[str] = Counter()

    def encode(self, given: Iterable[Given], passed_over: PassedOver) -> Iterator[SavedAnswer]:
        """Those that the target can take."""
        target = self._target
        target.tokenizer, target.generation  # noqa: B018 - a fault of the model's is no row's
        unmodelled: Counter[str] = Counter()
        for answer in _usable(given, self._encoded, passed_over):
            unmodelled.update(answer.exchange.settings.unmodelled)
            yield answer
        for message in self._notices:
            notice(message)
        if unmodelled:
            counts = ", ".join(f"{name} ({count:,})" for name, count in unmodelled.items())
            notice(f"Answers whose requests set these are scored as if they did not: {counts}.")

    def _encoded(self, one: Given) -> SavedAnswer:
        target = self._target
        flags = self._flags
        exchange = one.exchange
        _require_unicode(exchange)
        reply = _with_usable_ids(exchange.reply, target.tokenizer)
        prompt, encoded, is_raw = _encoded_prompt(exchange, reply, one.rendered, target, flags, self._notices)
        tokens = reply.token_ids or _encoded_answer(
            prompt.under(flags.system, flags.template_kwargs), encoded, reply, target, is_raw
        )
        room = min(target.checkpoint.window - len(encoded.tokens), self._most_tokens)
        tokens, stop = _ended(tokens, room, exchange, prompt, target)
        if not tokens or max(tokens) >= target.tokenizer.size:
            raise MtpsimError(
                f"the answer in {exchange.where} has text that {target.name} has no tokens for; remove it"
            )
        settings = self._settings_of(exchange.settings)
        same = digest([encoded.tokens, settings.temperature])
        repeat = self._copies[same]
        self._copies[same] += 1
        served = one.served and within(one.served, self._most_tokens)
        return SavedAnswer(exchange, prompt, encoded, tokens, bool(reply.token_ids), stop, settings, repeat, served)

    def _settings_of(self, own: OwnSettings) -> Settings:
        flags = self._flags
        top_k = flags.top_k if own.top_k is None else own.top_k
        return replace(
            flags,
            temperature=flags.temperature if own.temperature is None else own.temperature,
            top_p=flags.top_p if own.top_p is None else own.top_p,
            top_k=top_k if top_k < self._target.tokenizer.size else 0,  # SGLang has 2**30 for no cut
            max_new_tokens=min(own.max_new_tokens or self._most_tokens, self._most_tokens),
        )


def _usable(
    items: Iterable[Given], make: Callable[[Given], SavedAnswer], passed_over: PassedOver
) -> Iterator[SavedAnswer]:
    """An item that `make` refuses is left out, and its row is counted. If most are, so is the whole log."""
    usable = 0
    unusable = 0
    failed_row = None
    for item in items:
        try:
            answer = make(item)
        except MtpsimError as error:
            if item.exchange.where != failed_row:  # a conversation's later turns fail with the first that does
                failed_row = item.exchange.where
                passed_over.add_error(failed_row, error)
                unusable += 1
        else:
            usable += 1
            yield answer
    if unusable > usable:
        raise passed_over.refusal(usable)


def _require_unicode(exchange: Exchange) -> None:
    """JSON can hold half of a surrogate pair, which no tokenizer or file takes."""
    parts = [astuple(exchange.reply.message), exchange.reply.model, exchange.reply.stop_string]
    if prompt := exchange.prompt:
        parts += [prompt.texts, prompt.category, prompt.stop]
    try:
        json.dumps(parts, ensure_ascii=False).encode()
    except UnicodeError as error:
        raise MtpsimError(f"{exchange.where} is not valid Unicode; give it as UTF-8") from error


def _with_usable_ids(reply: Reply, tokenizer: Tokenizer) -> Reply:
    """Ids that do not spell the text beside them are another tokenizer's, so the text stands in for them."""
    ids = [*(reply.prompt_ids or ()), *(reply.token_ids or ())]
    is_usable = all(0 <= token < tokenizer.size for token in ids)
    if is_usable and reply.token_ids:
        opening = reply.message.content.strip().partition(BROKEN)[0][:COMPARED_CHARACTERS]
        is_usable = opening in tokenizer.decode(reply.token_ids) or opening in "".join(tokenizer.spell(reply.token_ids))
    return reply if is_usable else replace(reply, token_ids=None, prompt_ids=None)


def _encoded_prompt(
    exchange: Exchange, reply: Reply, rendered: str | None, target: Model, flags: Settings, notices: dict[str, None]
) -> tuple[Prompt, Encoded, bool]:
    """Also whether no chat template was applied to it here."""
    tokenizer = target.tokenizer
    prompt = exchange.prompt
    if reply.is_empty or not (prompt or reply.prompt_ids):
        raise MtpsimError(f"{exchange.where} has token ids that {target.name} lacks; give the --model that wrote it")
    if reply.prompt_ids:
        if len(reply.prompt_ids) >= target.checkpoint.window:
            raise MtpsimError(f"the prompt in {exchange.where} is longer than the window of {target.name}; remove it")
        prompt = prompt or Prompt(tokenizer.decode(reply.prompt_ids), origin=f"the prompt in {exchange.where}")
        return prompt, Encoded("".join(tokenizer.spell(reply.prompt_ids)), reply.prompt_ids), flags.raw
    assert prompt
    if rendered is not None:
        return prompt, Encoded(rendered, tokenizer.encode(rendered)), True
    is_raw = flags.raw or reply.is_completion or (tokenizer.has_chat_template and tokenizer.is_templated(prompt.text))
    encoded, said = encode_prompt(prompt, target, replace(flags, raw=is_raw))
    notices |= dict.fromkeys(said)
    return prompt, encoded, is_raw


def _encoded_answer(prompt: Prompt, encoded: Encoded, reply: Reply, target: Model, is_raw: bool) -> list[int]:
    text = answer_in_template(prompt, encoded.text, reply, None if is_raw else target.tokenizer, target.name)
    text = text.rstrip(BROKEN) if reply.is_cut else text + (reply.stop_string or "")  # a server leaves that out
    if "\r" not in encoded.text and text.count("\r\n") == text.count("\n"):  # an editor's line ends
        text = text.replace("\r\n", "\n")
    if encoded.text[-1:].isspace() or text[:1].isspace():
        return encode_inside(target.tokenizer, text)
    return target.tokenizer.encode(text)  # if that puts a space in front, decoding took one away


def _ended(
    tokens: list[int], room: int, exchange: Exchange, prompt: Prompt, target: Model
) -> tuple[list[int], str | None]:
    """Up to its first end token, and how it stops."""
    generation = target.generation
    reply = exchange.reply
    length = next((at for at, token in enumerate(tokens, start=1) if token in generation.end_tokens), len(tokens))
    if length > room:
        return tokens[:room], "limit"
    tokens = tokens[:length]
    if tokens and generation.ends(tokens, (*prompt.stop, reply.stop_string or "")):
        return tokens, "end"
    is_cut = reply.is_cut or length == exchange.settings.max_new_tokens or not generation.end_tokens
    return tokens, "limit" if is_cut else None
