"""Numbers, settings and hardware in words."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import groupby

from mtpsim.policy import AUTO, DraftPolicy
from mtpsim.results.run import Run
from mtpsim.results.schema import (
    CategoryRow,
    DecodedAbout,
    DecodedSettings,
    ImportedAbout,
    Lengths,
    ResultRow,
    ServedAbout,
)
from mtpsim.settings import DEFAULT_VERIFIER, HYBRID

NOISY = "The machine stayed too noisy while this was timed, so speeds may be off. Measure again when it is idle."
FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|txt|md|csv|tsv|parquet|log|gz|gguf)\b", re.IGNORECASE)
TENTH = 0.1  # a copied share, or a gap between two speedups, that a reader must be told of


def figure(value: float | None, template: str = "{:.2f}") -> str:
    return "-" if value is None else template.format(value)


def span(ends: Sequence[float] | None) -> str:
    return "-" if ends is None else f"{ends[0]:.2f} to {ends[1]:.2f}"


def ranged(value: float | None, ends: Sequence[float] | None, template: str = "{:.2f}") -> str:
    """A value with its interval in brackets."""
    if value is None:
        return "-"
    return template.format(value) + (f" ({template.format(ends[0])} to {template.format(ends[1])})" if ends else "")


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


def rule_words(lossy_rule: str | None) -> str:
    return f"lossy {one_line(lossy_rule)}" if lossy_rule else ""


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


def describe_cuts(top_p: float, top_k: int) -> list[str]:
    return [words for words, is_set in ((f"top-p {top_p:g}", top_p < 1), (f"top-k {top_k}", top_k)) if is_set]


def describe_batches(batches: Iterable[int]) -> str:
    ascending = sorted(set(batches))
    return f"{'batch' if len(ascending) == 1 else 'batches'} {listed(map(str, ascending))}"


def set_name(source: str) -> str:
    """A caption names prompts or a model that came from a file by that file's stem."""
    return one_line(FILE_ENDING.sub("", source) or source)


def short_name(model: str) -> str:
    """Without its owner or its parent folders."""
    return set_name(model.replace("\\", "/").rstrip("/").split("/")[-1])


def model_name(run: Run) -> str:
    return short_name(run.setup.request.model.name or "model not given")


def _describe_prompts(run: Run, setup: DecodedAbout | ServedAbout, temperatures: Sequence[float | None]) -> str:
    prompts = counted(setup.request.prompts.count, "prompt")
    if run.scoring:  # each temperature has its own
        counts = {row.temperature: row.prompts or 0 for row in run.rows if row.temperature in temperatures}
        prompts = counted(sum(counts.values()), "saved answer")
    return f"{prompts} of {set_name(setup.prompt_source)}" if setup.prompt_source else prompts


def percent_range(shares: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))


def describe_copying(rows: Iterable[Lengths]) -> str:
    """Empty unless over a tenth is copied. Sampled answers differ between methods, so it may give a range."""
    shares = [row.copied_share for row in rows if row.copied_share is not None]
    if max(shares, default=0) <= TENTH:
        return ""
    return f"{percent_range(shares)} of the tokens are copied from the prompt or from earlier in the answer"


def describe_copied_categories(rows: Iterable[CategoryRow]) -> str:
    shares: dict[str | None, list[float]] = {}
    for row in rows:
        if row.copied_share is not None:
            shares.setdefault(row.category, []).append(row.copied_share)
    much = [f"{percent_range(own)} in {category_name(name)}" for name, own in shares.items() if max(own) > TENTH]
    return f"The copied share of tokens is {listed(much)}." if much else ""


def prefill_matters(row: ResultRow) -> bool:
    """Whether a whole request's speedup and that of its decoding differ by a tenth."""
    if not row.speedup or not row.request_speedup:
        return False
    both = (row.speedup, row.request_speedup)
    return max(both) >= (1 + TENTH) * min(both)


def describe_speedups(runs: Iterable[Run]) -> str:
    served = {run.served for run in runs}
    ours = "Speedup is in tokens per second after the prefill, over plain decoding in the same run."
    theirs = "A server's speedup is in total tokens per second, prefills included, over its baseline server."
    return sentences(ours if False in served else "", theirs if True in served else "")


def settings_of(
    run: Run,
    depths: Iterable[int | str | None],
    temperatures: Sequence[float | None],
    batches: Sequence[int] = (),
    every_load: bool = False,
) -> list[str]:
    """A figure may show only some of a run's depths, temperatures and batch sizes, so those are given.

    A served run's figures are those of its lowest concurrency, unless `every_load` is shown.
    """
    setup = run.setup
    if isinstance(setup, ImportedAbout):
        source = one_line(f"imported from the {setup.request.source}")
        return [model_name(run), source, describe_temperatures(temperatures), describe_depths(depths)]
    settings = setup.request.settings
    is_sampled = any(temperatures)
    parts = [model_name(run), setup.request.model.dtype, _describe_prompts(run, setup, temperatures)]
    if settings.raw:
        parts.append("no chat template")
    if settings.system:
        parts.append("a system message")
    if settings.template_kwargs:
        parts.append(f"template options {json.dumps(settings.template_kwargs, ensure_ascii=False)}")
    parts.append(f"up to {counted(settings.max_new_tokens, 'new token')}")
    parts.append(describe_temperatures(temperatures))
    cuts = {(settings.top_p, settings.top_k)}
    if run.scoring:
        cuts = {
            (check.top_p, check.top_k)
            for check in run.scoring.text
            if check.temperature and check.temperature in temperatures
        }
    if is_sampled:
        parts += describe_cuts(*min(cuts)) if len(cuts) == 1 else ["each request's own top-p and top-k"]
    if isinstance(settings, DecodedSettings):  # a server drafts and verifies as it was started to
        if is_sampled:
            parts.append("greedy drafts" if settings.greedy_drafts else "sampled drafts")
        if is_sampled or settings.verify != DEFAULT_VERIFIER:
            parts.append(f"{settings.verify} verification")
    if is_sampled:
        parts.append(f"seed {settings.seed}")
    parts.append(describe_depths({depth for depth in depths if depth != 0} or {0}))
    if batches:
        parts.append(describe_batches(batches))
    if isinstance(setup, ServedAbout):
        if not every_load:
            parts.append(f"concurrency {run.concurrency}")
        parts.append(f"served by {setup.request.source} {setup.request.version or ''}")
    return [one_line(part) for part in parts if part]


def describe_lossy_rules(rows: Iterable[tuple[Run, ResultRow]]) -> str:
    """Each rule that these rows have, with all of its options. Empty if all are lossless."""
    options: dict[str, dict[str, dict[str, None]]] = {}
    for run, row in rows:
        if isinstance(run.setup, DecodedAbout) and (rule := run.setup.request.lossy_rules.get(row.lossy_rule or "")):
            own = options.setdefault(rule.name, {})
            for key, value in rule.options.items():
                if value is not None:
                    own.setdefault(key, {})[json.dumps(value, ensure_ascii=False)] = None
            for key, values in rule.by_depth.items():
                if row.depth:
                    own.setdefault(key, {})[f"{values[: row.depth][-1]} at depth {row.depth}"] = None
    if not options:
        return ""
    named = []
    for name, own in options.items():
        spelt = "; ".join(f"{key} {', '.join(values)}" for key, values in own.items())
        named.append(f"{name} ({spelt})" if spelt else name)
    return one_line(f"What is marked lossy is verified by {listed(named)}, and its text is not the target's own")


def hardware_of(run: Run) -> str:
    """Of a run that mtpsim timed itself."""
    assert isinstance(run.setup, DecodedAbout)
    machine = run.setup.machine
    is_tuned = run.setup.request.runner == "tuned"
    details = [machine.vector_instructions if is_tuned else None, counted(machine.threads, "thread")]
    processor = re.sub(r" \(family .*\)|\((R|TM)\)", "", machine.processor)
    hardware = machine.accelerator or f"{processor} ({', '.join(filter(None, details))})"
    code = "mtpsim's CPU kernels" if is_tuned else "transformers"
    return one_line(f"{hardware} with {code}")
