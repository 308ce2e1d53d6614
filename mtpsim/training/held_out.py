"""What heads are judged by while they train: a replayed sweep on prompts that they do not train on."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from mtpsim.engine.answer import Request
from mtpsim.heads.base import Head
from mtpsim.heads.store import as_stored
from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.replay.head_chains import chains_along
from mtpsim.replay.store import TraceStore
from mtpsim.replay.walk import walk
from mtpsim.results.records import ratio
from mtpsim.settings import Settings
from mtpsim.targets.model import Model
from mtpsim.training.conversation import Text

NEW_TOKENS = 128


class Score(msgspec.Struct, frozen=True):
    """A point of a head's curve."""

    tokens: int  # trained by then
    acceptance_length: float | None
    by_kind: dict[str, float]


def held_out_scores(heads: Sequence[Head], target: Model, prompts: Sequence[Text], trained: int = 0) -> list[Score]:
    """The greedy acceptance length at the default depth that decoding would give, with each head rounded as stored."""
    prompts = [prompt for prompt in prompts if len(prompt.tokens) < target.checkpoint.window]
    requests = [Request(prompt.tokens, 0, Settings(max_new_tokens=NEW_TOKENS)) for prompt in prompts]
    rounded = [as_stored(head, target) for head in heads]
    store = TraceStore(target, [head.needs for head in rounded])
    tokens = Counter[str]()
    rounds = [Counter[str]() for _ in heads]
    for prompt, trace in zip(prompts, store.traces(requests), strict=True):
        tokens[prompt.kind] += len(trace.tokens) - 1
        for counts, head in zip(rounds, rounded, strict=True):
            counts[prompt.kind] += len(walk(trace, DEFAULT_DEPTH, chains_along(trace, head, DEFAULT_DEPTH)))
    return [
        Score(
            trained,
            ratio(tokens.total(), counts.total()),
            {kind: tokens[kind] / counts[kind] for kind in sorted(counts) if counts[kind]},
        )
        for counts in rounds
    ]
