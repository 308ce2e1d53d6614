"""A server under measurement: short probes that find out what it is, and requests that are held to that."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mtpsim.errors import MtpsimError
from mtpsim.prompts.prompt import Prompt
from mtpsim.servers.client import PassingError, RefusedError
from mtpsim.servers.counters import Counters, gained
from mtpsim.servers.engines import Engine
from mtpsim.servers.identity import Identity, require_unchanged
from mtpsim.servers.stream import Answer, Counts
from mtpsim.settings import Settings

WARM_UP = Prompt("Repeat this list, and then go on with it: " + "one, two, three, four, five, six, " * 4)
WARM_UP_TOKENS = 32
MEMORY_PROBES = 2
MEMORY_GAIN = 1.2  # a drafter without memory makes the same rounds for the same prompt again
MOST_PLAIN_TOKENS = 1.2  # to a streamed chunk, on average, without a drafter
TRADES = ("baker", "pilot", "judge", "miner", "nurse", "tailor", "farmer", "singer", "sailor", "chemist", "spy", "monk")
THINGS = ("goat", "clock", "bridge", "violin", "kite", "ladder", "map", "piano", "tractor", "parrot", "tent", "canoe")
# Many words could follow each of these, so two models seldom choose the same one.
OPENINGS = (
    "I once knew a baker whose name was",
    "The bridge was designed by Professor",
    "Ingredients: flour, walnuts, pickled",
    "She was born in the village of",
    "Today's lecture is on the history of",
    "In her spare time the judge enjoys fencing,",
    "The zoo has otters, parrots,",
    "The monk collected antique",
    "Our ship called at Lisbon, Oslo,",
    "The violin smelled faintly of tar and",
    "List of tools: ladder, chisel,",
    "The spy was fluent in Finnish, Tamil and",
)
CONFIRMING_TOKENS = WARM_UP_TOKENS + len(OPENINGS)


@dataclass
class Exchange:
    """A request, through all of its attempts."""

    first_sent: float
    last_sent: float = 0.0
    faults: list[str] = field(default_factory=list)
    answer: Answer = field(default_factory=Answer)


class Server:
    def __init__(self, engine: Engine, settings: Settings, should_draft: bool, depth: int | None = None) -> None:
        """It is warmed up, and refused if it is not what it should be."""
        self.engine = engine
        self.address = engine.client.address
        self.settings = settings
        self.should_draft = should_draft
        self.can_forget = False
        self.may_pad = False
        self._had_served = engine.has_served() if should_draft else None
        self.uses_counters = False

        sample = self._probe(WARM_UP, WARM_UP_TOKENS)
        self.identity = engine.identity(sample)
        self._stated_depth = depth
        if should_draft:
            self._require_counts(sample)
        else:
            self._require_plain(sample)
        self.identity.next_tokens = self._next_tokens()

    @property
    def depth(self) -> int | None:
        return (self.identity.depth or self._stated_depth) if self.should_draft else 0

    @property
    def may_resend(self) -> bool:
        """Whether a set of prompts can be measured on it more than once."""
        return not self.identity.remembers or self.can_forget

    def study_drafter(self) -> None:
        """Find out whether it remembers, and if so, make sure that it has seen none of our prompts."""
        pairs = [self._twice(_story(random.Random())) for _ in range(MEMORY_PROBES)]
        has_gained = any(_has_gained(*pair) for pair in pairs)
        self.identity.remembers = has_gained or self.engine.says_it_remembers(self.identity)
        self.may_pad = self.engine.may_pad(self.identity, [first for first, _ in pairs])
        self.can_forget = self.identity.remembers and self.engine.forget()
        if self.may_resend:
            return
        had_served = self._had_served
        if had_served is None and has_gained:  # every run leaves this one story behind
            had_served = not _has_gained(*self._twice(_story(random.Random(0))))
        if had_served:
            raise MtpsimError(
                f"the drafter of {self.address} remembers earlier requests, and it has served some, "
                f"so it may know these answers; {self.engine.how_to_forget}"
            )

    def confirm(self) -> None:
        """That it is still the server that it was."""
        sample = self._probe(WARM_UP, WARM_UP_TOKENS)
        now = self.engine.identity(sample)
        now.next_tokens = self._next_tokens()
        require_unchanged(self.identity, now, self.address)
        self.identity.depth = self.identity.depth or now.depth  # llama.cpp tells it only after its first draft
        self._require_stated_depth()

    def ask(self, prompt: Prompt, seed: int, is_alone: bool) -> Exchange:
        """If no other request of ours is under way, counters can stand in for the request's own counts."""
        exchange = Exchange(time.perf_counter())
        settings = replace(self.settings, seed=seed)

        def attempt() -> Answer:
            before = self._counters() if self.uses_counters and is_alone else None
            exchange.last_sent = time.perf_counter()
            try:
                answer = self.engine.complete(prompt, settings)
                if before is not None:
                    answer.counts = self._own_counts(before, answer.tokens)
            except PassingError as fault:
                if self.identity.remembers and fault.was_begun:
                    raise MtpsimError(
                        f"{self.address} failed ({fault}), and its drafter would remember the prompt if it were "
                        "sent again; restart it"
                    ) from fault
                exchange.faults.append(str(fault))
                raise
            return answer

        try:
            with self.engine.client.retrying() as retry:
                exchange.answer = retry(attempt)
            self._require_fit(exchange.answer)
        except MtpsimError as error:
            raise MtpsimError(f"at {prompt.origin}: {error}") from error
        return exchange

    def _probe(self, prompt: Prompt, tokens: int) -> Answer:
        (answer,), counts = self._probe_all([prompt], replace(self.settings, max_new_tokens=tokens, temperature=0.0))
        if self.uses_counters:
            answer.counts = counts
        return answer

    def _probe_all(self, prompts: Sequence[Prompt], settings: Settings) -> tuple[list[Answer], Counts | None]:
        """It waits until the counters have their tokens, which would otherwise pass for another client's later."""
        before = self.engine.counters()
        answers = []
        for prompt in prompts:
            with self.engine.client.retrying() as retry:
                answers.append(retry(self.engine.complete, prompt, settings))
        gain = gained(self.engine.counters, before, sum(answer.tokens for answer in answers)) if before else None
        return answers, gain[0] if gain and not gain[1] else None

    def _next_tokens(self) -> list[str] | None:
        """Without the chat template, whose answers often open alike. None if it serves only chats."""
        settings = Settings(max_new_tokens=1, temperature=0.0, raw=True)
        try:
            answers, _ = self._probe_all([Prompt(opening) for opening in OPENINGS], settings)
        except RefusedError:
            return None
        return [answer.text for answer in answers]

    def _twice(self, prompt: Prompt) -> tuple[Answer, Answer]:
        tokens = self.engine.memory_probe_tokens
        return self._probe(prompt, tokens), self._probe(prompt, tokens)

    def _counters(self) -> Counters:
        counters = self.engine.counters()
        if counters is None or "drafts" not in counters:
            raise self._counts_stopped()
        return counters

    def _own_counts(self, before: Counters, tokens: int) -> Counts:
        if not (gain := gained(self._counters, before, tokens)):
            raise PassingError("its counters have stopped, or started anew")
        counts, others = gain
        if others:
            raise PassingError("other requests keep reaching it, and its counters mix them with ours")
        return counts

    def _counts_stopped(self) -> MtpsimError:
        return MtpsimError(f"{self.address} has stopped giving counts of its drafts; start it as it was")

    def _require_plain(self, sample: Answer) -> None:
        if self.identity.drafting:
            raise MtpsimError(f"{self.address} is drafting, so it is no baseline; give a server without a drafter")
        if self.identity.drafting is None and sample.tokens > MOST_PLAIN_TOKENS * _steps(sample):
            raise MtpsimError(
                f"{self.address} streams several tokens at once, as if it were drafting, and "
                f"{self.engine.counters_fault}; give a server without a drafter, and with its statistics on"
            )
        self.identity.drafting = False

    def _require_counts(self, sample: Answer) -> None:
        engine = self.engine
        if self.identity.drafting is False:
            raise MtpsimError(f"{self.address} is not drafting; {engine.how_to_draft}")
        if sample.counts is None and engine.counts_every_reply:
            if "drafts" not in (engine.counters() or ()):
                fault = f", and {engine.counters_fault}" if engine.counters_fault else ""
                raise MtpsimError(f"{self.address} gives no counts of drafts in a reply{fault}; {engine.how_to_draft}")
            self.uses_counters = True
        self._require_stated_depth()
        self._require_fit(sample)

    def _require_stated_depth(self) -> None:
        if self._stated_depth and self.identity.depth not in (None, self._stated_depth):
            raise MtpsimError(f"{self.address} drafts to depth {self.identity.depth}; correct --depth, or leave it out")

    def _require_fit(self, answer: Answer) -> None:
        """An answer's own counts must agree with what the server is taken to be."""
        counts = answer.counts
        now = Identity(engine=self.identity.engine, model=self.identity.model, drafting=True if counts else None)
        now.fingerprint = answer.fingerprint
        if counts and counts.histogram and self.engine.histogram_tells_depth:
            now.depth = len(counts.histogram) - 1
        require_unchanged(self.identity, now, self.address)
        if counts is None:
            if self.should_draft and self.engine.counts_every_reply and not self.uses_counters and answer.tokens > 2:
                raise self._counts_stopped()
            return
        if self.depth and (least := _least_depth(answer, counts, bool(self.identity.tree))) > self.depth:
            remedy = "start it as it was" if self.identity.depth else "correct --depth, or leave it out"
            raise MtpsimError(f"{self.address} has drafted to depth {least} or more, and not {self.depth}; {remedy}")


def _least_depth(answer: Answer, counts: Counts, is_tree: bool) -> int:
    rounds = counts.rounds(answer.tokens - 1)
    if rounds < 1:
        return 0
    signs = [-(-(answer.tokens - 1) // rounds) - 1]
    signs += [accepted for accepted, steps in enumerate(counts.histogram or ()) if steps]
    if answer.shows(rounds):
        signs += [step.drafts or 0 for step in answer.steps]
    if counts.proposed and not is_tree:
        signs.append(counts.proposed // max(rounds, counts.steps or 0))
    return max(signs)


def _story(chance: random.Random) -> Prompt:
    """A prompt whose answer no server has written before, unless `chance` is seeded."""
    name = "".join(chance.choice("bdfgklmnprstvz") + chance.choice("aeiou") for _ in range(3)).title()
    lost, found = chance.sample(THINGS, 2)
    return Prompt(f"Tell the story of {name}, a {chance.choice(TRADES)} who lost a {lost} and found a {found}.")


def _steps(answer: Answer) -> int:
    """Passes of the target, by its counts or else by its stream."""
    return 1 + answer.counts.rounds(answer.tokens - 1) if answer.counts else max(len(answer.steps), answer.pieces)


def _has_gained(first: Answer, second: Answer) -> bool:
    return second.tokens * _steps(first) >= MEMORY_GAIN * first.tokens * _steps(second) > 0
