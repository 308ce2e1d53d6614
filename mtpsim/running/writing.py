"""From a plan to its run folder."""

import json
import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mtpsim.engine.answer import Listener
from mtpsim.errors import MtpsimError, notice
from mtpsim.files import owning
from mtpsim.machine import describe_machine
from mtpsim.report.words import describe_depths, describe_temperatures, policy_words
from mtpsim.results.folder import RunFolder, earlier_request, folder_for
from mtpsim.results.metrics import summarise
from mtpsim.results.records import Combination
from mtpsim.results.run import Run, load_run
from mtpsim.running.live import decode_prompts
from mtpsim.running.plan import Plan
from mtpsim.running.replayed import COSTS, priced, replay_prompts, saved_timings

Folder = str | os.PathLike[str]
MOST_NAMED = 8  # missing rows, in one message


def write_run(
    plan: Plan,
    asked: dict[str, Any],
    source: str | None,
    out: Folder | None,
    *,
    replayed: bool = False,
    progress: bool = False,
    listener: Listener | None = None,
) -> Run:
    """`asked` is what run.json records beside the plan. Prompts that the folder already holds are not run again."""
    path = folder_for(out)
    folder = RunFolder(path)
    request = {"mode": "replay" if replayed else "live", **asked, **plan.request()}
    with owning(path):
        if folder.finished and earlier_request(path) == json.loads(json.dumps(request)):
            _require_every_method(load_run(path), plan)
        folder.claim(request, describe_machine(plan.target.device), source)
        if folder.finished:
            return load_run(path)
        if longer := sum(bool(prompt.later) for prompt in plan.prompts):
            notice(
                f"Only first turns are run. --turns all also runs the later ones, which {longer:,} of the prompts have."
            )
        answer_prompts(plan, range(len(plan.prompts)), folder, path, replayed, progress, listener)
        from mtpsim.report.quick import draw_quick_charts

        timings = saved_timings(path / COSTS) if replayed else []
        indices = range(len(plan.prompts))
        every = folder.gather(indices, partial(priced, timings)) if timings else folder.gather(indices)
        run = folder.with_summary(summarise(every, plan.settings, timings))
        draw_quick_charts(run)
        folder.finish(run)
    return run


def _require_every_method(run: Run, plan: Plan) -> None:
    """An extended run records each of its drafters, depths and trees, but may lack some of their combinations."""
    held = {row.combination for row in run.rows}
    if missing := [in_words(method.combination) for method in plan.methods if method.combination not in held]:
        named = ", ".join(missing[:MOST_NAMED]) + (" and more" if len(missing) > MOST_NAMED else "")
        raise MtpsimError(f"{run.folder} lacks {len(missing)} of these rows: {named}; add them with --extend")


def in_words(method: Combination) -> str:
    policy = policy_words(method.policy, with_depth=True) if method.policy.depth else describe_depths([0])
    batch = f", batch {method.batch}" if method.batch > 1 else ""
    rule = f", lossy {method.lossy_rule}" if method.lossy_rule else ""
    return f"{method.drafter} ({policy}, {describe_temperatures([method.temperature])}{batch}{rule})"


def answer_prompts(
    plan: Plan,
    indices: Iterable[int],
    folder: RunFolder,
    out: Path,
    replayed: bool,
    progress: bool,
    listener: Listener | None = None,
) -> None:
    """Those that the folder does not hold yet."""
    if not (left := [index for index in indices if not folder.has_prompt(index)]):
        return
    folder.path.mkdir(parents=True, exist_ok=True)
    with saving_on_interrupt(out):
        for outputs in (
            replay_prompts(plan, left, folder.path, progress)
            if replayed
            else decode_prompts(plan, left, progress, listener)
        ):
            folder.save_prompt(outputs)


@contextmanager
def saving_on_interrupt(out: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        notice(f"Finished prompts are saved. To go on, run the same command with --out {shlex.quote(str(out))}")
        raise
