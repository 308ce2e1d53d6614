"""Numbers, settings and hardware in words."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import groupby

from mtpsim.policy import AUTO, DraftPolicy
from mtpsim.results.run import Row, Run
from mtpsim.settings import DEFAULT_VERIFIER, HYBRID

NOISY = "The machine stayed too noisy while this was timed, so speeds may be off. Measure again when it is idle."
TENTH = 0.1  # a copied share, or a gap between two speedups, that a reader must be told of


def figure(value: float | None, template: str = "{:.2f}") -> str:
    return "-" if value is None else template.format(value)


def span(ends: Sequence[float] | None) -> str:
    return "-" if ends is None else f"{ends[0]:.2f} to {ends[1]:.2f}"


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {plural(noun, count)}"


def listed(items: Iterable[str]) -> str:
    *most, last = items
    return f"{', '.join(most)} and {last}" if most else last


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def one_line(text: str, longest: int | None = None) -> str:
    """Control characters would break a table, an SVG file or a terminal."""
    kept = ("\ufffd" if unicodedata.category(char) in ("Cc", "Cs", "Cn") else char for char in " ".join(text.split()))
    line = "".join(kept)
    if longest is None or len(line) <= longest:
        return line
    return f"{line[: longest // 2 - 2]}...{line[1 - longest // 2 :]}"  # a name's end may be what tells it apart


def drafter_name(drafter: str) -> str:
    return f"{one_line(drafter)} hybrid" if drafter.endswith(HYBRID) else one_line(drafter)


def policy_words(policy: DraftPolicy, with_depth: bool = False) -> str:
    """Empty for a chain whose depth stands elsewhere."""
    parts = [f"tree {policy.tree}"] if policy.tree else []
    if policy.adaptive or with_depth:
        parts.append(f"depth {AUTO if policy.adaptive else policy.depth}")
    return " ".join(parts)


def category_name(category: str | None) -> str:
    return one_line(category or "") or "(none)"


def describe_depths(depths: Iterable[int | str | None]) -> str:
    given = set(depths)
    if not (ascending := sorted(depth for depth in given if isinstance(depth, int))):
        return f"depth {AUTO}" if AUTO in given else "depth not given"
    stretches = [[depth for _, depth in group] for _, group in groupby(enumerate(ascending), lambda at: at[1] - at[0])]
    parts = [f"{stretch[0]}-{stretch[-1]}" if len(stretch) > 1 else str(stretch[0]) for stretch in stretches]
    return f"{plural('depth', len(given - {None}))} {', '.join([*parts, AUTO] if AUTO in given else parts)}"


def describe_temperatures(temperatures: Iterable[float | None]) -> str:
    if not (ascending := sorted({value for value in temperatures if value is not None})):
        return "temperature not given"
    if ascending == [0]:
        return "greedy"
    return f"{plural('temperature', len(ascending))} {listed(f'{value:g}' for value in ascending)}"


def describe_batches(batches: Iterable[int]) -> str:
    ascending = sorted(set(batches))
    return f"{'batch' if len(ascending) == 1 else 'batches'} {listed(map(str, ascending))}"


def model_name(run: Run) -> str:
    name = run.about["request"]["model"]["name"] or "model not given"
    return one_line(name.replace("\\", "/").rstrip("/").split("/")[-1])


def describe_prompts(run: Run) -> str:
    source = run.about["prompt_source"]
    return counted(run.about["request"]["prompts"]["count"], "prompt") + (f" of {one_line(source)}" if source else "")


def percent_range(shares: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))


def describe_copying(rows: Iterable[Row]) -> str:
    """Empty unless over a tenth is copied. Sampled answers differ between methods, so it may give a range."""
    shares = [row["copied_share"] for row in rows if row["copied_share"] is not None]
    if max(shares, default=0) <= TENTH:
        return ""
    return f"{percent_range(shares)} of the tokens are copied from the prompt or from earlier in the answer"


def describe_copied_categories(rows: Iterable[Row]) -> str:
    shares: dict[str | None, list[float]] = {}
    for row in rows:
        if row["copied_share"] is not None:
            shares.setdefault(row["category"], []).append(row["copied_share"])
    much = [f"{percent_range(own)} in {category_name(name)}" for name, own in shares.items() if max(own) > TENTH]
    return f"The copied share of tokens is {listed(much)}." if much else ""


def prefill_matters(row: Row) -> bool:
    """Whether a whole request's speedup and that of its decoding differ by a tenth."""
    both = row["speedup"], row["request_speedup"]
    return all(both) and max(both) >= (1 + TENTH) * min(both)


def describe_speedups(runs: Iterable[Run]) -> str:
    served = {run.served for run in runs}
    ours = "Speedup is in tokens per second after the prompt pass, over plain decoding in the same run."
    theirs = "A server's speedup is in total tokens per second, prompt passes included, over its baseline server."
    return sentences(ours if False in served else "", theirs if True in served else "")


def describe_settings(
    run: Run,
    depths: Iterable[int | str | None],
    temperatures: Sequence[float | None],
    batches: Sequence[int] = (),
    every_load: bool = False,
) -> str:
    """A figure may show only some of a run's depths, temperatures and batch sizes, so those are given.

    A served run's figures are those of its lowest concurrency, unless `every_load` is shown.
    """
    request = run.about["request"]
    if run.imported and not run.served:
        source = f"imported from the {request['source']} {run.about['prompt_source']}"
        return one_line(
            ", ".join([model_name(run), source, describe_temperatures(temperatures), describe_depths(depths)])
        )
    settings, is_sampled = request["settings"], any(temperatures)
    options, dtype = settings.get("template_kwargs"), request["model"].get("dtype")
    parts = {  # each with whether it is worth saying
        model_name(run): True,
        str(dtype): dtype,
        describe_prompts(run): True,
        "no chat template": settings["raw"],
        "a system message": settings.get("system"),
        f"template options {json.dumps(options, ensure_ascii=False)}": options,
        f"up to {counted(settings['max_new_tokens'], 'new token')}": True,
        describe_temperatures(temperatures): True,
        f"top-p {settings['top_p']:g}": is_sampled and settings["top_p"] < 1,
        f"top-k {settings['top_k']}": is_sampled and settings["top_k"] > 0,
    }
    if not run.served:  # a server drafts and verifies as it was started to
        rule = settings.get("verify", DEFAULT_VERIFIER)
        parts["greedy drafts" if settings["greedy_drafts"] else "sampled drafts"] = is_sampled
        parts[f"{rule} verification"] = is_sampled or rule != DEFAULT_VERIFIER
    parts[f"seed {settings['seed']}"] = is_sampled
    parts[describe_depths({depth for depth in depths if depth != 0} or {0})] = True
    if batches:
        parts[describe_batches(batches)] = True
    if run.served:
        parts[f"concurrency {run.concurrency}"] = not every_load
        parts[f"served by {request['source']} {request['version'] or ''}"] = True
    return one_line(", ".join(part for part, is_said in parts.items() if is_said))


def describe_hardware(run: Run) -> str:
    machine, runner = run.about["machine"], run.about["request"]["runner"]
    details = [machine["vector_instructions"]] if runner == "tuned" else []
    processor = re.sub(r" \(family .*\)|\((R|TM)\)", "", machine["processor"])
    hardware = (
        machine["accelerator"]
        or f"{processor} ({', '.join(filter(None, [*details, counted(machine['threads'], 'thread')]))})"
    )
    code = "mtpsim's CPU kernels" if runner == "tuned" else "transformers"
    noisy = ", while the machine was noisy" if any(row["speedup_noisy"] for row in run.results) else ""
    how = "estimated from passes timed on" if run.replayed else "measured on"
    return one_line(f"Speed {how} {hardware} with {code}{noisy}")
