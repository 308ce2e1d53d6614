"""`measure`: send prompts to a running server, and write a run folder."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from mtpsim.errors import MtpsimError, notice
from mtpsim.files import digest, owning, replacing
from mtpsim.progress import progress_bar
from mtpsim.prompts.sources import Prompts, describe_source, gather_prompts
from mtpsim.results.folder import PROGRESS, RunFolder, folder_for, require_room
from mtpsim.results.run import OUTPUTS, Run, load_run
from mtpsim.servers.client import Client
from mtpsim.servers.engines import connect
from mtpsim.servers.load import Level, Sender, replies_in, requests_at
from mtpsim.servers.summary import Measured, load_row, summarise, without_text
from mtpsim.settings import COMPARE_TOKENS, PLAIN, Settings, as_real, names_in, template_options, whole_number

KEY, BASELINE_KEY = "MTPSIM_API_KEY", "MTPSIM_BASELINE_API_KEY"
BASELINE_OUTPUTS = "baseline_outputs.jsonl"
MOST_CONCURRENCY = 1024
SENT = ("max_new_tokens", "temperature", "top_p", "top_k", "seed", "raw", "system", "template_kwargs")


def measure(
    server: str,
    prompts: Prompts | None = None,
    *,
    concurrency: str | int | Iterable[int] = 1,
    baseline: str | os.PathLike[str] | None = None,
    model: str | None = None,
    drafter: str | None = None,
    depth: int | None = None,
    limit: int | None = None,
    every: int = 1,
    prompt_field: str | None = None,
    max_new_tokens: int = COMPARE_TOKENS,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    raw: bool = False,
    system: str | None = None,
    template_kwargs: str | Mapping[str, Any] | None = None,
    timeout: float = 300,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> Run:
    """Each argument is the flag of the same name. The same call with the same `out` goes on after a kill."""
    sampling: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed, "raw": raw}
    settings = Settings(
        max_new_tokens=max_new_tokens, system=system, template_kwargs=template_options(template_kwargs), **sampling
    )
    levels, chosen = _levels(concurrency), gather_prompts(prompts, limit, every, prompt_field)
    if not 0 < as_real(timeout) < 1e6:
        raise MtpsimError(f"--timeout is {timeout!r}; give a positive number of seconds")
    if drafter is not None and not drafter.strip():
        raise MtpsimError("--drafter is empty; give a label such as mtp")
    depth = 0 if drafter == PLAIN else None if depth is None else whole_number("--depth", depth, 1, 1000)
    require_room(out)
    if later := sum(bool(prompt.later) for prompt in chosen):
        notice(f"Only first turns are sent. {later} of the prompts have later ones.")
    asked = {
        "prompts": {
            "count": len(chosen),
            "digest": digest([astuple(replace(prompt, origin=None)) for prompt in chosen]),
        },
        "settings": {name: getattr(settings, name) for name in SENT},
    }
    saved = _saved_baseline(baseline, asked, levels) if baseline is not None and os.path.exists(baseline) else None
    engines = {OUTPUTS: connect(Client(server, KEY, timeout), model)}
    if baseline is not None and saved is None:
        engines[BASELINE_OUTPUTS] = connect(Client(str(baseline), BASELINE_KEY, timeout), None)
    engine, said = engines[OUTPUTS], engines[OUTPUTS].describe()
    if None not in (depth, said.get("depth")) and depth != said["depth"]:
        raise MtpsimError(
            f"the server drafts to depth {said['depth']}; correct --depth or --drafter, or leave them out"
        )
    label, depth = drafter or said.get("drafter") or engine.name, said.get("depth") if depth is None else depth
    request = {
        "mode": "measure",
        "source": engine.name,
        "version": said.get("version"),
        "model": {"name": engine.model},
    }
    request |= {**asked, "drafter": label, "depth": depth, "concurrency": levels, "server": engine.client.address}
    request["baseline"] = (
        engines[BASELINE_OUTPUTS].client.address if len(engines) > 1 else baseline and Path(baseline).name
    )

    folder = RunFolder(folder_for(out))
    with owning(folder.path):
        folder.claim(request, None, describe_source(prompts))
        if folder.finished:
            return load_run(folder.path)
        (scratch := folder.path / PROGRESS).mkdir(exist_ok=True)
        senders = {
            name: Sender(each, chosen, settings, name == OUTPUTS and label != PLAIN) for name, each in engines.items()
        }
        measured = {name: list[Measured]() for name in senders}
        total = len(senders) * sum(requests_at(level, len(chosen)) for level in levels)
        with progress_bar("Measuring", total, "requests", progress) as bar:
            for level in levels:  # the servers take turns, so that a change in their machines falls on both
                for name, sender in senders.items():
                    found = sender.level(level, path := scratch / f"{level}-{name}", bar.update)
                    measured[name].append(Measured(found, without_text(replies_in(path))))
        pairs = zip_longest(measured[OUTPUTS], saved or measured.get(BASELINE_OUTPUTS, []))
        load = [load_row(ours, plain, not temperature) for ours, plain in pairs]
        for name in senders:
            _join([scratch / f"{level}-{name}" for level in levels], folder.path / name)
        from mtpsim.report.quick import draw_quick_charts

        run = folder.with_summary(
            summarise(measured[OUTPUTS], load, label, depth, said.get("tree", 0), settings.temperature)
        )
        draw_quick_charts(run)
        folder.finish(run)
    return run


def _levels(given: str | int | Iterable[int]) -> list[int]:
    values: list[Any] = (
        [*names_in(given)] if isinstance(given, str) else [*given] if isinstance(given, Iterable) else [given]
    )
    numbers = (
        int(value) if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 9 else value
        for value in values or [None]
    )
    return sorted({whole_number("a number in --concurrency", number, 1, MOST_CONCURRENCY) for number in numbers})


def _saved_baseline(folder: str | os.PathLike[str], asked: dict[str, Any], levels: Sequence[int]) -> list[Measured]:
    run = load_run(folder)
    request = run.about["request"]
    if not run.served or request["drafter"] != PLAIN or not (run.folder / OUTPUTS).is_file():
        raise MtpsimError(
            f"{folder} is no whole run of `mtpsim measure --drafter plain`; give one, or a server's address"
        )
    seconds = {row["concurrency"]: row["seconds"] for row in run.summary["load"]}
    if differing := [key for key in asked if digest(asked[key]) != digest(request[key])] + ["concurrency"] * bool(
        {*levels} - seconds.keys()
    ):
        raise MtpsimError(f"{folder} was measured with other {differing[0]}; give the same flags, or measure it again")
    replies = without_text(replies_in(run.folder / OUTPUTS))
    return [
        Measured(Level(level, seconds[level], None), [reply for reply in replies if reply.concurrency == level])
        for level in levels
    ]


def _join(parts: Sequence[Path], path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as whole:
        for part in parts:
            with part.open("rb") as file:
                shutil.copyfileobj(file, whole)
