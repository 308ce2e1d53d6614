"""Our own side of the race: plain decoding, and each drafter under the policy that `--fastest` chooses."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from experiments.speed.peers_answer import Prompts, Start, Stream
from mtpsim import Model
from mtpsim.drafters.choice import Choice, choose_drafters
from mtpsim.engine.answer import Answer, Prefill
from mtpsim.engine.scheduler import Scheduler
from mtpsim.policy import NO_DRAFTS
from mtpsim.running.fastest import Tuner
from mtpsim.running.plan import Method
from mtpsim.settings import Settings

NAME = "mtpsim"


def _decode(target: Model, method: Method, prompts: Prompts, limit: int) -> list[Stream]:
    """By the rounds' own clock, which leaves out the statistics that mtpsim keeps of each token."""
    settings = replace(method.settings, max_new_tokens=limit)
    answers = [Answer(Prefill(target, prompt, limit), method.drafter, settings) for prompt in prompts]
    list(Scheduler(target, answers, len(answers), method.drafter, settings.policy))
    decoded = [answer.close() for answer in answers]
    prompt_seconds = sum(each.first_token_seconds or 0.0 for each in decoded)
    streams = []
    for each in decoded:
        arrivals = [(prompt_seconds, 1)]
        for round_ in each.rounds:  # all start together, and a round's seconds are those of the whole batch
            seconds, tokens = arrivals[-1]
            arrivals.append((seconds + round_.draft_seconds + round_.verify_seconds, tokens + len(round_.tokens)))
        streams.append(Stream(target.tokenizer.decode(each.token_ids), arrivals, len(each.rounds)))
    return streams


def modes(
    target: Model, small: str, drafters: Mapping[str, Choice], batch: int, context: float
) -> Iterator[tuple[str, str, Start]]:
    def start(method: Method) -> Start:
        return lambda: nullcontext(partial(_decode, target, method))

    plain = Settings(max_new_tokens=1, policy=NO_DRAFTS)
    yield "plain", "", start(Method(None, plain, batch))
    tuner = Tuner(target, context=context)
    for mode, drafter in zip(drafters, choose_drafters(list(drafters.values()), target, small)[1], strict=True):
        best = tuner.fastest(Method(drafter, plain, batch))
        yield mode, f"{best.policy.mode}, depth {best.policy.depth}", start(best)
