"""A projection in sentences and tables."""

from collections.abc import Callable, Mapping

from mtpsim.projection.answer import TIE, Answer, BestDepth, CalibrationPoint, ProjectedRow, Rollouts
from mtpsim.projection.passes import error_factors
from mtpsim.projection.results import Projection
from mtpsim.projection.schedules import schedule_files
from mtpsim.projection.server import BLOCK_KINDS, BLOCK_LAYERS, EAGLE_VOCABULARY, USABLE_MEMORY, Server
from mtpsim.report.markup import Table
from mtpsim.report.words import describe_depths, figure, one_line

CALIBRATED_GPUS = 8
CALIBRATED_ON = ("h200", "b200", "gb300")
CALIBRATED_BATCH = 32
CALIBRATED_CONTEXT = 8192
KINDS = {
    "mtp": "an MTP block that reads the target's cache",
    "nextn": "an MTP block with its own cache",
    "eagle": "an EAGLE head",
    "dflash": "a DFlash block drafter",
    "dspark": "a DSpark block drafter",
    "draft": "a separate draft model",
    "lookup": "n-gram lookup",
}

COSTS = {
    "mtp": "A draft step is costed as one of the target's blocks, with its whole vocabulary and its cache.",
    "nextn": "A draft step is costed as one of the target's blocks, with its whole vocabulary and its own cache.",
    "eagle": f"A draft step is costed as one dense block over {EAGLE_VOCABULARY:,} tokens: less than an MTP step.",
    "dflash": f"A round's drafts are costed as one pass of {BLOCK_LAYERS} dense layers, with the whole vocabulary.",
    "dspark": f"A round's drafts are costed as one pass of {BLOCK_LAYERS} dense layers, and a Markov step for each.",
    "draft": "A draft step is costed as a pass of {draft}, on the same GPUs.",
    "lookup": "Drafting is taken to be free, and every round to verify the full depth.",
}


def why_no_room(server: Server, batch: int, context: int) -> str:
    target = server.target
    needed = server.gpus_needed(batch, context)
    size = (server.weight_bytes() + batch * server.cache_bytes(context)) / 1e9
    remedy = f"{needed} GPUs would do" if needed else "no number of GPUs would do, so lower the batch or the context"
    return one_line(
        f"{target.model.name} in {target.weights} at batch {batch:,} and context {context:,} does not fit on "
        f"{target.gpus} x {target.gpu.name}: it needs {size:,.0f} GB on each, where "
        f"{USABLE_MEMORY * target.gpu.memory_gb:,.0f} GB are usable; {remedy}"
    )


def notes_on(projection: Projection) -> list[str]:
    server = projection.server
    acceptance = projection.acceptance
    target = projection.server.target
    notes = [
        ". ".join([f"Acceptance comes from {acceptance.source}", *acceptance.drafter_notes]) + ".",
        "Acceptance measured on one model and set of prompts is an assumption for another.",
    ]
    low, high = error_factors()["speedup"]
    notes += [
        _describe_cost(server.kind, server.draft_model_name),
        f"Nine in ten published speedups were {low:.2f} to {high:.2f} times what a fit without their model gives.",
    ]
    if max(projection.depths) > acceptance.most_drafts:
        notes.append(f"The drafter's deepest draft is at depth {acceptance.most_drafts}. A greater one gives no more.")
    if beyond := [depth for depth in projection.depths if acceptance.extrapolated(depth)]:
        notes.append(f"Acceptance is extrapolated (*) at {describe_depths(beyond)}.")
    full = dict.fromkeys((row.batch, row.context) for row in projection.rows if not row.fits)
    notes += [f"{why_no_room(server, batch, context)}." for batch, context in full]
    outside = {
        "this GPU": target.gpu.name not in CALIBRATED_ON,
        f"more than {CALIBRATED_GPUS} GPUs": target.gpus > CALIBRATED_GPUS,
        f"batches above {CALIBRATED_BATCH}": max(projection.batches) > CALIBRATED_BATCH,
        "long contexts": max(projection.contexts) > CALIBRATED_CONTEXT,
        "linear attention": target.model.linear is not None,
        "int4": target.weights == "int4",
        "this kind of drafter": server.kind in (*BLOCK_KINDS, "draft", "lookup"),
    }
    if unchecked := [name for name, applies in outside.items() if applies]:
        notes.append(f"The published runs behind the cost model do not cover {' or '.join(unchecked)}.")
    return [one_line(note) for note in notes]


def describe_target(answer: Answer) -> str:
    model = answer.model
    setup = answer.setup
    size = f"{model.parameters / 1e9:,.1f}B parameters, {model.active_parameters / 1e9:,.1f}B active"
    return one_line(
        f"Projected, not measured: {model.name} ({size}) on {setup.gpus} x {setup.gpu.name}, "
        f"{setup.weights} weights, {setup.kv_cache} cache"
    )


def describe_setup(answer: Answer) -> str:
    tree = f", a tree of {answer.setup.tree} tokens" if answer.setup.tree else ""
    return f"{describe_target(answer)}, drafting with {KINDS[answer.setup.drafter]}{tree}"


def conclusions(answer: Answer) -> list[str]:
    sentences = []
    for limit in answer.break_even:
        if not limit.largest_batch:
            continue
        where = f"At context {limit.context:,}"
        for row in answer.best_depths:
            if row.context == limit.context:
                edge = " A depth outside --depths does better." if row.at_edge else ""
                sentences.append(f"{where} and batch {row.batch:,}, {_describe_best(row)}.{edge}")
        if limit.batch:
            sentences.append(
                f"{where}, drafting stops paying from batch {limit.batch:,}, of {limit.largest_batch:,} that fit."
                + (" A depth outside --depths still pays there." if limit.at_edge else "")
            )
        else:
            sentences.append(f"{where}, drafting still pays at batch {limit.largest_batch:,}, the largest that fits.")
    return sentences


def _describe_best(best: BestDepth) -> str:
    if not best.depth:
        return "no depth pays"
    depth = f"{best.depth}{'*' if best.extrapolated else ''}"
    if not best.tied_depths:
        return f"the best depth is {depth}: {best.speedup:.2f}x"
    tied = describe_depths([best.depth, *best.tied_depths])
    return f"{tied} tie for the best, within {TIE:.0%} of {best.speedup:.2f}x at depth {depth}"


def describe_schedules(answer: Answer) -> list[str]:
    """Those of the first context, as each engine's speculative config takes them."""
    first = answer.schedules[0]
    return [
        f"The schedule for {file.engine} at context {first.context:,}: {file.text}" for file in schedule_files(first)
    ]


def cost_notes(answer: Answer) -> list[str]:
    """The assumptions that set several drafters apart."""
    return [
        one_line(f"{name}: {_describe_cost(own.setup.drafter, own.setup.draft_model)}")
        for name, own in (answer.drafters or {}).items()
    ]


def _describe_cost(kind: str, draft_model: str | None) -> str:
    return COSTS[kind].format(draft=draft_model)


def tables_of(answer: Answer) -> list[Table]:
    caption = " ".join([f"{describe_setup(answer)}.", *answer.notes])
    tables = [_throughput_table(answer, caption)]
    if answer.drafters:
        tables.append(_drafters_table(answer.drafters, " ".join(cost_notes(answer))))
    if answer.calibration:
        tables.append(_calibration_table(answer.calibration))
    if answer.rollouts:
        tables.append(_rollouts_table(answer.rollouts, caption))
    return tables


def _throughput_table(answer: Answer, caption: str) -> Table:
    columns: dict[str, Callable[[ProjectedRow], str]] = {
        "context": lambda row: f"{row.context:,}",
        "batch": lambda row: f"{row.batch:,}",
        "depth": lambda row: str(row.depth),
        "accept. length": lambda row: figure(row.acceptance_length) + ("*" if row.extrapolated else ""),
        "plain tokens/s": lambda row: figure(row.plain_tokens_per_second, "{:,.0f}"),
        "drafting tokens/s": lambda row: figure(row.tokens_per_second, "{:,.0f}"),
        "speedup": lambda row: figure(row.speedup, "{:.2f}x") if row.fits else "no room",
        "request ms/token": lambda row: figure(row.ms_per_token, "{:.1f}"),
        "cost per 1M": lambda row: figure(row.cost_per_million_tokens),
        "cache GB/GPU": lambda row: figure(row.cache_gb_per_gpu),
    }
    if not any(row.cost_per_million_tokens for row in answer.results):
        del columns["cost per 1M"]
    rows = [[column(row) for column in columns.values()] for row in answer.results]
    return Table("projection", "Projected throughput", caption, list(columns), rows, names=0)


def _drafters_table(drafters: Mapping[str, Answer], caption: str) -> Table:
    rows = [
        {
            "drafter": one_line(name),
            "costed as": own.setup.drafter,
            "context": f"{best.context:,}",
            "batch": f"{best.batch:,}",
            "best depth": str(best.depth),
            "speedup": f"{best.speedup:.2f}x",
            f"within {TIE:.0%}": ", ".join(map(str, best.tied_depths)) or "none",
        }
        for name, own in drafters.items()
        for best in own.best_depths
    ]
    has_other_costs = any(name != own.setup.drafter for name, own in drafters.items())
    headings = [heading for heading in rows[0] if heading != "costed as" or has_other_costs]
    cells = [[row[heading] for heading in headings] for row in rows]
    return Table("drafters", "Each drafter at its best depth", caption, headings, cells, names=1 + has_other_costs)


def _calibration_table(points: list[CalibrationPoint]) -> Table:
    rows = []
    for point in points:
        speeds = (point.measured, point.uncalibrated, point.predicted)
        rows.append([str(point.batch), str(point.depth), *(f"{speed:,.1f}" for speed in speeds)])
    title = "A request's tokens a second, as measured and as predicted before and after the fit"
    return Table("calibration", title, f"{title}.", ["batch", "depth", "measured", "before", "after"], rows, names=0)


def _rollouts_table(rollouts: Rollouts, caption: str) -> Table:
    plain, *fixed, adaptive = rollouts.results
    best = min(fixed, key=lambda row: row.seconds)
    named = {"plain": plain, f"depth {best.depth}, the best fixed one": best, "the best depth at each moment": adaptive}
    rows = [
        [name, f"{row.seconds:,.0f}", f"{row.tokens_per_second:,.0f}", f"{row.speedup:.2f}x"]
        for name, row in named.items()
    ]
    title = (
        f"{rollouts.count:,} rollouts after prompts of {rollouts.prompt:,} tokens: "
        f"median {rollouts.median_length:,}, longest {rollouts.longest:,}, "
        f"up to about {rollouts.largest_batch:,} at once"
    )
    return Table("rollouts", title, f"{title}. {caption}", ["decoding", "seconds", "tokens/s", "speedup"], rows)
