"""Record the target once, and replay every method against the record."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import msgspec

from mtpsim.errors import notice
from mtpsim.files import read_versioned, write_json
from mtpsim.policy import DraftPolicy
from mtpsim.progress import progress_bar
from mtpsim.replay.stepwise import replay_rounds
from mtpsim.replay.store import TraceStore
from mtpsim.replay.trace import Request, Trace
from mtpsim.replay.walk import walk
from mtpsim.results.records import Decoded, Output
from mtpsim.results.run import FORMAT, damaged
from mtpsim.running.plan import Plan
from mtpsim.timing.cost_timer import CostTimer
from mtpsim.timing.costs import Timing

COSTS = "costs.json"


def replay_prompts(plan: Plan, indices: Sequence[int], folder: Path, progress: bool) -> Iterator[list[Output]]:
    """Laps of timing are spread between the prompts. The rounds get their seconds later, from `saved_timing`."""
    store = TraceStore(plan.target, [drafter.needs for drafter in plan.drafters])
    plain = [method.settings for method in plan.methods if method.drafter is None]
    requests = [
        [Request(plan.tokens[index], plan.repeats[index], settings, plan.prompts[index].stop) for settings in plain]
        for index in indices
    ]
    done, timer = 0, None
    # Half of a prompt's share of the bar is for its record, and half for its replay.
    with progress_bar(
        "Recording and replaying", 2 * len(plan.prompts), "steps", progress, 2 * (len(plan.prompts) - len(indices))
    ) as bar:
        for chunk in store.chunks(requests, bar.update):
            timer = timer or _timer(plan, [trace for traces in chunk for trace in traces])
            for traces in chunk:
                outputs = plan.outputs(indices[done], [answer for trace in traces for answer in _replay(plan, trace)])
                done += 1
                timer.time_up_to(done / len(indices))
                if done == len(indices):  # before the last prompt is saved, or a kill could leave a run without costs
                    write_json(folder / COSTS, {"format": FORMAT, **msgspec.to_builtins(timer.finish())})
                yield outputs
                bar.update()
    if progress and not store.generated:
        notice("The target's answers were already on record, so nothing was generated.")


def saved_timing(path: Path) -> Timing:
    try:
        return msgspec.convert(read_versioned(path, FORMAT), Timing)
    except msgspec.ValidationError as error:
        raise damaged(path.parent, ValueError(f"{path.name}: {error}")) from error


def _replay(plan: Plan, trace: Trace) -> Iterator[Decoded]:
    """Every method at the answer's temperature, in the plan's order."""
    methods = [method for method in plan.methods if method.settings.temperature == trace.settings.temperature]
    rounds = [walk(trace, 0, None)]
    for drafter in plan.drafters:
        if policies := [method.policy for method in methods if method.drafter is drafter]:
            rounds += replay_rounds(drafter, trace, policies)
    return (Decoded(trace.tokens, trace.confidence, replayed, trace.stop, None) for replayed in rounds)


def _timer(plan: Plan, traces: list[Trace]) -> CostTimer:
    """At the context of the run's mean token.

    Answers that are not yet on record are taken to be like those that are.
    """
    usual = fmean(len(trace.tokens) for trace in traces)
    known = {tuple(trace.prompt): len(trace.tokens) for trace in traces}
    lengths = [known.get(tuple(prompt), usual) for prompt in plan.tokens]
    context = fmean([len(prompt) + length / 2 for prompt, length in zip(plan.tokens, lengths, strict=True)], lengths)
    text, policies = [token for trace in traces for token in trace.text], [method.policy for method in plan.methods]
    widest = DraftPolicy(max(policy.depth for policy in policies), max(policy.tree for policy in policies))
    settings = [method.settings for method in plan.methods if method.drafter is None]
    return CostTimer(plan.target, plan.drafters, settings, text, round(context), widest, list(map(len, plan.tokens)))
