"""Decode every method for real. The methods take short turns, so that a change in the machine's speed falls on all."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean

import psutil

from mtpsim.engine.answer import Answer, Listener, Prefill, capacity_for
from mtpsim.engine.scheduler import Scheduler, memory_budget
from mtpsim.errors import MtpsimError, notice
from mtpsim.progress import progress_bar
from mtpsim.results.records import IMPOSSIBLE_SPEEDUP, MOST_CONTENTION, Decoded, Output, ratio
from mtpsim.running.plan import Method, Plan
from mtpsim.timing.load import LoadMeter

ATTEMPTS = 3
LEAST_SECONDS_TO_JUDGE = 0.1
CACHE_SHARE = 0.6  # of the free memory. The drafters' own caches need some too.


def decode_prompts(
    plan: Plan, indices: Sequence[int], progress: bool, listener: Listener | None = None
) -> Iterator[list[Output]]:
    plan.record_histories(progress)
    _warm_up(plan)
    _require_room_for_batches(plan)
    prefills = _Prefills(plan)
    lanes = [_Lane(method, prefills, indices, listener) for method in plan.methods]
    alone = [lane for lane in lanes if lane.method.batch == 1]
    with progress_bar("Decoding", len(plan.prompts), "prompts", progress, len(plan.prompts) - len(indices)) as bar:
        for index in indices:
            for attempt in range(1, ATTEMPTS + 1):
                _take_turns(lanes, index)
                answers = [lane.finished[index].decoded for lane in lanes]
                outputs = plan.outputs(index, answers, [lane.finished[index].contention for lane in lanes])
                if attempt == ATTEMPTS or not _was_disturbed([output for output in outputs if output.batch == 1]):
                    break
                for lane in alone:
                    lane.ask_again(index)
            for lane in lanes:
                del lane.finished[index]
            prefills.release(index)
            yield outputs
            bar.update()


def _take_turns(lanes: list["_Lane"], index: int) -> None:
    """Until all have answered that prompt. The order rotates from prompt to prompt, so that none is always first."""
    first = index % len(lanes)
    while behind := [lane for lane in lanes[first:] + lanes[:first] if index not in lane.finished]:
        for lane in behind:
            lane.take_turn(index)


class _Prefills:
    """Each prompt is read once, for all the methods."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._made: dict[int, Prefill] = {}
        widest = max(method.batch for method in plan.methods)
        # They keep a batch full once no prompt is left to wait.
        self.fillers = range(len(plan.prompts))[-widest:] if widest > 1 else range(0)

    def __getitem__(self, index: int) -> Prefill:
        plan = self.plan
        if index not in self._made:
            stop = plan.prompts[index].stop
            self._made[index] = Prefill(plan.target, plan.tokens[index], plan.settings.max_new_tokens, stop)
        return self._made[index]

    def release(self, index: int) -> None:
        if index not in self.fillers:
            del self._made[index]


@dataclass
class _Timed:
    decoded: Decoded
    contention: float


class _Lane:
    """One method with its own scheduler, whose batch is full at every step."""

    def __init__(self, method: Method, prefills: _Prefills, indices: Sequence[int], listener: Listener | None) -> None:
        self.method = method
        self.finished: dict[int, _Timed] = {}
        self._prefills = prefills
        self._listener = listener
        self._drafter = method.drafter.for_batches() if method.drafter and method.batch > 1 else method.drafter
        self._waiting = deque(indices)
        self._asked: dict[Answer, int] = {}  # the prompt of each answer under way that is no filler
        self._loads: dict[Answer, list[float]] = {}  # the contention in each of its turns
        self._scheduler = Scheduler(prefills.plan.target, self._answers(), method.batch, self._drafter, method.policy)

    def ask_again(self, index: int) -> None:
        del self.finished[index]
        self._waiting.appendleft(index)

    def take_turn(self, index: int) -> None:
        """Until that prompt is answered, or the batch has had about one answer's tokens."""
        meter = LoadMeter()
        ended: list[Answer] = []
        tokens_left = self.method.settings.max_new_tokens
        while tokens_left > 0 and index not in map(self._asked.get, ended):
            before = {answer: len(answer.tokens) for answer in self._scheduler.running}
            ended += self._scheduler.step()
            tokens_left -= sum(len(answer.tokens) - length for answer, length in before.items())
        contention = meter.contention()
        for loads in self._loads.values():
            loads.append(contention)
        for answer in ended:
            decoded = answer.close()
            if answer in self._asked:
                self.finished[self._asked.pop(answer)] = _Timed(decoded, round(fmean(self._loads.pop(answer)), 3))

    def _answers(self) -> Iterator[Answer]:
        """The prompts in order. Then the last ones run again and again, unrecorded."""
        fillers = cycle(self._prefills.fillers)
        while True:
            if self._waiting:
                index = self._waiting.popleft()
                answer = self._answer(index, self._listener)
                self._asked[answer] = index
                self._loads[answer] = []
            elif (answer := self._answer(next(fillers))).is_finished:  # its first token ended it, so it fills no place
                answer.close()
                answer = self._answer(next(index for asked, index in self._asked.items() if not asked.is_finished))
            yield answer

    def _answer(self, index: int, listener: Listener | None = None) -> Answer:
        plan = self._prefills.plan
        drafter = self._drafter and plan.placed(self._drafter, self.method, index)
        return Answer(
            self._prefills[index], drafter, self.method.settings, listener, plan.repeats[index], self.method.rule
        )


def _warm_up(plan: Plan) -> None:
    """Load weights and compile kernels before any clock runs."""
    prefill = Prefill(plan.target, plan.tokens[0][:8], max_new_tokens=min(4, plan.settings.max_new_tokens))
    for method in {(method.name, method.policy.mode, method.rule): method for method in plan.methods}.values():
        prefill.decode(method.drafter, method.settings, rule=method.rule)


def _require_room_for_batches(plan: Plan) -> None:
    target = plan.target
    batches = [method.batch for method in plan.methods if method.batch > 1]
    if not batches:
        return
    if max(batches) > len(plan.prompts):
        notice(f"With only {len(plan.prompts)} prompts, a batch of {max(batches)} holds some of them more than once.")
    positions = fmean(capacity_for(target, tokens, plan.settings.max_new_tokens) for tokens in plan.tokens)
    needed = (sum(batches) + 2 * max(batches)) * target.cache_bytes(round(positions))
    room = memory_budget(target, on_cpu=int(CACHE_SHARE * psutil.virtual_memory().available), gpu_share=CACHE_SHARE)
    if needed > room:
        raise MtpsimError(
            f"these batches need {needed / 1e9:.1f} GB of KV cache side by side, and there is room for "
            f"{room / 1e9:.1f} GB; give fewer drafters, depths or batch sizes, and add the others with --extend"
        )


def _was_disturbed(outputs: list[Output]) -> bool:
    """Whether the load changed from one method to the next, or a method was faster than it can be."""
    judged = [output for output in outputs if output.seconds > LEAST_SECONDS_TO_JUDGE]
    loads = [output.contention or 0 for output in judged]
    steps = {output.temperature: ratio(output.seconds, len(output.rounds)) for output in judged if not output.depth}
    too_fast = any(
        IMPOSSIBLE_SPEEDUP * output.seconds < len(output.rounds) * (steps.get(output.temperature) or 0)
        for output in outputs
    )
    return too_fast or (bool(loads) and max(loads) - min(loads) > 2 * MOST_CONTENTION)
