"""Record the target once, and replay every method against the record."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

import msgspec

from mtpsim.drafters.suffix import SuffixDrafter
from mtpsim.errors import notice
from mtpsim.files import read_versioned, write_json
from mtpsim.policy import DraftPolicy
from mtpsim.progress import progress_bar
from mtpsim.replay.batches import replay_together, with_batch_work
from mtpsim.replay.stepwise import replay_rounds
from mtpsim.replay.store import TraceStore
from mtpsim.replay.trace import Trace
from mtpsim.replay.walk import walk
from mtpsim.results.records import Combination, Decoded, Output, Round
from mtpsim.results.run import FORMAT, damaged
from mtpsim.running.plan import Method, Plan
from mtpsim.timing.cost_timer import CostTimer
from mtpsim.timing.costs import Timing

COSTS = "costs.json"

Rounds = dict[Combination, list[Round]]  # of one prompt


def replay_prompts(plan: Plan, indices: Sequence[int], folder: Path, progress: bool) -> Iterator[list[Output]]:
    """Laps of timing are spread between the prompts. The rounds get their seconds later, from `saved_timings`."""
    store = TraceStore(plan.target, [drafter.needs for drafter in plan.drafters])
    plan.record_histories(progress)
    requests = [plan.plain_requests(index) for index in indices]
    done = 0
    timers: list[CostTimer] = []
    # Half of a prompt's share of the bar is for its record, and half for its replay.
    with progress_bar(
        "Recording and replaying", 2 * len(plan.prompts), "steps", progress, 2 * (len(plan.prompts) - len(indices))
    ) as bar:
        for chunk in store.chunks(requests, bar.update):
            timers = timers or _timers(plan, [trace for traces in chunk for trace in traces])
            for answers in replay_chunk(plan, chunk, indices[done : done + len(chunk)]):
                outputs = plan.outputs(indices[done], answers)
                done += 1
                for timer in timers:
                    timer.time_up_to(done / len(indices))
                if done == len(indices):  # before the last prompt is saved, or a kill could leave a run without costs
                    save_timings(folder / COSTS, [timer.finish() for timer in timers])
                yield outputs
                bar.update()
    if progress and not store.generated and not plan.histories:
        notice("The target's answers were already on record, so nothing was generated.")


def save_timings(path: Path, timings: list[Timing]) -> None:
    first, *others = msgspec.to_builtins(timings)
    write_json(path, {"format": FORMAT, **first, **({"other_batches": others} if others else {})})


def saved_timings(path: Path) -> list[Timing]:
    """One for each batch size."""
    record = read_versioned(path, FORMAT)
    try:
        return [msgspec.convert(record, Timing), *msgspec.convert(record.get("other_batches", []), list[Timing])]
    except msgspec.ValidationError as error:
        raise damaged(path.parent, ValueError(f"{path.name}: {error}")) from error


def priced(timings: Sequence[Timing], output: Output) -> Output:
    return next(timing for timing in timings if timing.costs.batch == output.batch).priced(output)


def replay_chunk(plan: Plan, chunk: list[list[Trace]], indices: Sequence[int]) -> Iterator[list[Decoded]]:
    """For each prompt, every method's answer in the plan's order. The prompts of a chunk share their batches."""
    alone: Iterable[Rounds] = map(partial(_replay_alone, plan), chunk, indices)
    if batched := [method for method in plan.methods if method.batch > 1]:
        alone = list(alone)
        for method in batched:
            traces = [_at_temperature_of(method, traces) for traces in chunk]
            if method.drafter and _depends_on_batch(method):
                drafters = [plan.placed(method.drafter, method, index) for index in indices]
                together = replay_together(drafters, traces, method.policy, method.batch)
            else:
                together = with_batch_work(traces, [rounds[_at_batch_1(method)] for rounds in alone], method.batch)
            for rounds, own in zip(alone, together, strict=True):
                rounds[method.combination] = own
    for traces, rounds in zip(chunk, alone, strict=True):
        answers = [(_at_temperature_of(method, traces), rounds[method.combination]) for method in plan.methods]
        yield [Decoded(trace.tokens, trace.confidence, own, trace.stop, None) for trace, own in answers]


def _depends_on_batch(method: Method) -> bool:
    """An adaptive policy shares a budget, and a memory lacks the answers that are still under way."""
    return method.batch > 1 and (method.policy.adaptive or isinstance(method.drafter, SuffixDrafter))


def _replay_alone(plan: Plan, traces: list[Trace], index: int) -> Rounds:
    """One prompt at batch 1, by every method whose rounds at its own batch size are the same."""
    methods = [method for method in plan.methods if not _depends_on_batch(method)]
    rounds: Rounds = {}
    for trace, drafter in product(traces, [None, *plan.drafters]):
        own = [
            method
            for method in methods
            if method.drafter is drafter and method.settings.temperature == trace.settings.temperature
        ]
        asked = list(dict.fromkeys(map(_at_batch_1, own)))
        if drafter is None:
            rounds[asked[0]] = walk(trace, 0, None)
        elif asked:
            replayed = replay_rounds(plan.placed(drafter, own[0], index), trace, [method.policy for method in asked])
            rounds.update(zip(asked, replayed, strict=True))
    return rounds


def _at_batch_1(method: Method) -> Combination:
    return method.combination._replace(batch=1)


def _at_temperature_of(method: Method, traces: list[Trace]) -> Trace:
    return next(trace for trace in traces if trace.settings.temperature == method.settings.temperature)


def _timers(plan: Plan, traces: list[Trace]) -> list[CostTimer]:
    """At the context of the run's mean token.

    Answers that are not yet on record are taken to be like those that are.
    """
    usual = fmean(len(trace.tokens) for trace in traces)
    known = {tuple(trace.prompt): len(trace.tokens) for trace in traces}
    lengths = [known.get(tuple(prompt), usual) for prompt in plan.tokens]
    context = fmean([len(prompt) + length / 2 for prompt, length in zip(plan.tokens, lengths, strict=True)], lengths)
    text = [token for trace in traces for token in trace.text]
    return cost_timers(plan, text, context, list(map(len, plan.tokens)))


def cost_timers(plan: Plan, text: list[int], context: float, prompt_lengths: list[int]) -> list[CostTimer]:
    """One for each batch size."""
    policies = [method.policy for method in plan.methods]
    widest = DraftPolicy(max(policy.depth for policy in policies), max(policy.tree for policy in policies))
    settings = [method.settings for method in plan.methods if method.drafter is None]
    drafters = plan.drafters
    if history := next(iter(plan.histories.values()), None):  # a larger memory takes longer to search
        halfway = history.recall(len(history.stretches) // 2)
        drafters = [each.recalling(halfway) if isinstance(each, SuffixDrafter) else each for each in drafters]
    return [
        CostTimer(plan.target, drafters, settings, text, round(context), widest, prompt_lengths, batch)
        for batch in sorted({method.batch for method in plan.methods})
    ]
