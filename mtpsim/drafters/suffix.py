"""`suffix`: draft from this request's text, and from a memory of the answers to earlier requests."""

from collections import deque
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import numpy as np

from mtpsim.drafters.memory import Memory, PastAnswer, Recollection, joined
from mtpsim.drafters.suffix_rule import Continuation, Occurrences, SuffixRule, best_continuation
from mtpsim.engine.drafter import BaseDrafter, Chain, Context, DraftRequest, Setup
from mtpsim.engine.sampling import Draft
from mtpsim.errors import MtpsimError
from mtpsim.files import digest
from mtpsim.policy import DraftBudget

LOG_OPTION = "log"


class SuffixOptions(SuffixRule, frozen=True, kw_only=True):
    memory_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**30)] = 2**20  # as in vLLM. The oldest answers go first.
    repeats: bool = False  # whether a request sees earlier answers to its own prompt


class _State(NamedTuple):
    prompt_length: int
    recollection: Recollection


class SuffixDrafter(BaseDrafter):
    """By itself it remembers its log alone. running/history.py gives each request of a run what came before it."""

    name = "suffix"
    options = (LOG_OPTION, *SuffixOptions.__struct_fields__)

    def __init__(self, settings: SuffixOptions, log_source: Any = None) -> None:
        self.settings = settings
        self.log_source = log_source  # as `score` takes answers
        self.start_from([], None)

    @classmethod
    def build(cls, setup: Setup) -> Self:
        try:
            settings = msgspec.convert(dict(setup.options), SuffixOptions)
        except msgspec.ValidationError as error:
            wanted, _, key = str(error).replace("`", "").partition(" - at $.")
            raise MtpsimError(f"--drafter-option {key} is {setup.options[key]!r}; {wanted.lower()}") from error
        return cls(settings, setup.options.get(LOG_OPTION))

    def start_from(self, log: Iterable[PastAnswer], name: str | None) -> None:
        """It keeps as many of the latest answers as its memory holds."""
        kept = deque[PastAnswer]()
        tokens = 0
        for answer in log:
            kept.append(answer)
            tokens += len(answer.tokens)
            while tokens > self.settings.memory_tokens:
                tokens -= len(kept.popleft().tokens)
        self.log = list(kept)
        self._recollection = Memory(self.log).recall(len(kept), tokens)
        checksum = digest([[answer.prompt_keys, answer.tokens.tolist()] for answer in kept])
        self._log_record = {"source": name, "answers": len(kept), "tokens": tokens, "digest": checksum}

    @property
    def identity(self) -> dict[str, Any]:
        log = self._log_record if self.log else None
        return {"name": self.name, "memory": {**msgspec.structs.asdict(self.settings), "log": log}}

    def recalling(self, recollection: Recollection) -> Self:
        """Itself, for a request that has seen those answers."""
        drafter = copy(self)
        drafter._recollection = recollection
        return drafter

    def new_state(self, context: Context) -> _State:
        return _State(len(context.tokens) - 1, self._recollection)

    def chains(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> list[Chain]:
        """One search gives a whole chain, so it counts as one step."""
        found = {
            index: self._continuation(requests[index]) for index in budget.worth_a_step(list(range(len(requests))))
        }
        drafts: list[list[Draft]] = [[] for _ in requests]
        drafting = list(found)
        for step in range(max(request.depth for request in requests)):
            going_on = [index for index in drafting if step < len(found[index].tokens)]
            drafting = budget.worth_a_row({index: found[index].confidences[step] for index in going_on})
            for index in drafting:
                drafts[index].append(Draft(found[index].tokens[step]))
        return [Chain(own, int(index in found)) for index, own in enumerate(drafts)]

    def _continuation(self, request: DraftRequest) -> Continuation:
        """From this request's prompt and answer, or from all answers so far if that is surer."""
        prompt_length, recollection = request.state
        context = np.array(request.context.tokens, np.int32)
        last = int(context[-1])

        def within(tokens: np.ndarray) -> Occurrences:
            text = joined([tokens])
            return Occurrences(text, np.flatnonzero(text == last))

        earlier = Occurrences(recollection.memory.text, recollection.positions_of(last))
        own = best_continuation(context, [within(context)], request.depth, self.settings)
        shared = best_continuation(context, [earlier, within(context[prompt_length:])], request.depth, self.settings)
        return own if own.score >= shared.score else shared


def remembering(drafters: Iterable[BaseDrafter | None]) -> SuffixDrafter | None:
    """The one that remembers earlier requests, if there is one."""
    return next((drafter for drafter in drafters if isinstance(drafter, SuffixDrafter)), None)
