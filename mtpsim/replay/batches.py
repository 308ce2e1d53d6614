"""Replay at a batch size: recorded answers take their rounds side by side, as the scheduler would run them.

When no answer is left to wait, earlier ones run again unrecorded, so that every step has a full batch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle

from mtpsim.engine.drafter import BaseDrafter
from mtpsim.policy import DraftPolicy
from mtpsim.replay.stepwise import Follower, replay_rounds
from mtpsim.replay.trace import Trace
from mtpsim.replay.walk import Walk
from mtpsim.results.records import Round, Work


def replay_at_batch(
    drafter: BaseDrafter, traces: Sequence[Trace], policies: Sequence[DraftPolicy], batch: int
) -> list[list[list[Round]]]:
    """For each policy, the rounds of each answer."""
    separate = [policy for policy in policies if batch == 1 or not policy.adaptive]
    by_answer = [replay_rounds(drafter, trace, separate) for trace in traces]
    alone = {policy: [rounds[index] for rounds in by_answer] for index, policy in enumerate(separate)}
    if batch == 1:
        return [alone[policy] for policy in policies]
    return [
        replay_together([drafter] * len(traces), traces, policy, batch)
        if policy.adaptive
        else with_batch_work(traces, alone[policy], batch)
        for policy in policies
    ]


def with_batch_work(traces: Sequence[Trace], alone: Sequence[list[Round]], batch: int) -> list[list[Round]]:
    """Under a fixed policy, an answer has the rounds that it has `alone`. Only the work of their steps is new."""
    known: dict[Walk, Iterator[Round]] = {}

    def start(index: int) -> Walk:
        walk = Walk(traces[index])
        known[walk] = iter(alone[index])
        return walk

    def step(walks: list[Walk]) -> None:
        for walk in walks:
            walk.rounds.append(next(known[walk]))
            walk.length += len(walk.rounds[-1].tokens)

    return _side_by_side(traces, batch, start, step)


def replay_together(
    drafters: Sequence[BaseDrafter], traces: Sequence[Trace], policy: DraftPolicy, batch: int
) -> list[list[Round]]:
    """Under an adaptive policy the answers share a budget, so the drafter is asked about the whole batch.

    `drafters` has it for each answer, as it stands when that answer starts.
    """
    followers: dict[Walk, Follower] = {}

    def start(index: int) -> Walk:
        walk = Walk(traces[index])
        followers[walk] = Follower(drafters[index], traces[index])
        return walk

    def step(walks: list[Walk]) -> None:
        requests = [followers[walk].request(walk.length, walk.room(policy.depth)) for walk in walks]
        for walk, made in zip(walks, drafters[0].propose(requests, policy), strict=True):
            walk.verify(followers[walk].proposed(made))
            if walk.is_finished:
                del followers[walk]

    return _side_by_side(traces, batch, start, step)


def _side_by_side(
    traces: Sequence[Trace], batch: int, start: Callable[[int], Walk], step: Callable[[list[Walk]], None]
) -> list[list[Round]]:
    with_rounds = [index for index, trace in enumerate(traces) if len(trace.tokens) > 1]
    waiting = cycle(with_rounds)
    recorded: dict[int, Walk] = {}
    running: list[Walk] = []
    while len(recorded) < len(with_rounds) or not all(walk.is_finished for walk in recorded.values()):
        while len(running) < batch:
            index = next(waiting)
            running.append(start(index))
            recorded.setdefault(index, running[-1])
        step(running)
        shared = Work.together([walk.rounds[-1].own_work for walk in running])
        for walk in running:
            walk.rounds[-1] = replace(walk.rounds[-1], batch_work=shared)
        running = [walk for walk in running if not walk.is_finished]
    return [recorded[index].rounds if index in recorded else [] for index in range(len(traces))]
