"""The answers in files, folders, run folders and Python lists, one at a time."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import msgspec

from mtpsim.errors import MtpsimError, notice
from mtpsim.prompts.exchanges import Exchange, OwnSettings
from mtpsim.prompts.fields import Row
from mtpsim.prompts.logs import LogReader
from mtpsim.prompts.prompt import ASSISTANT, USER, Message, Prompt
from mtpsim.prompts.replies import Reply
from mtpsim.prompts.rows import read_row
from mtpsim.prompts.sources import describe_source
from mtpsim.results.run import ABOUT, OUTPUTS, SUMMARY, Run, damaged, load_run
from mtpsim.results.schema import DecodedAbout, ServedAbout, ServedSettings
from mtpsim.results.scoring import read_scored_answers
from mtpsim.servers.replies import Reply as ServedReply
from mtpsim.settings import whole_number

Source = str | os.PathLike[str] | Run
Answers = Source | Iterable[Source] | Iterable[Any]  # or rows


@dataclass(frozen=True)
class Given:
    exchange: Exchange
    rendered: str | None = None  # the exact text that the target read, where a run kept it
    served: ServedReply | None = None  # of a run of `measure`, with the server's rounds


def read_answers(answers: Answers, limit: int | None, every: int, reader: LogReader) -> Iterator[Given]:
    """Those of one row in `every`, up to `limit` rows. The first is read at once, so that a bad source fails early."""
    whole_number("--every", every, 1)
    if limit is not None:
        whole_number("--limit", limit, 1)
    sources = _listed(answers)
    runs = _runs_among(sources)
    logs = reader.read(source for source in sources if not _is_run(source))
    rows = chain(*map(_of_run, runs), ([Given(exchange) for exchange in exchanges] for exchanges in logs))
    taken = chain.from_iterable(islice(islice(rows, 0, None, every), limit))
    if (first := next(taken, None)) is None:
        only = "".join(f", only {rows}" for rows in reader.passed_over)
        raise MtpsimError(
            f"{describe_answers(answers) or 'the input'} has no request with its answer{only}; "
            "name the answers with --answer-field, give both files of a batch, or have `mtpsim sweep` write answers"
        )
    return chain([first], taken)


def describe_answers(answers: Answers) -> str | None:
    """How a caption names them."""
    names = (source.name if isinstance(source, Run) else describe_source(source) for source in _listed(answers))
    return " and ".join(filter(None, names)) or None


def served_run(answers: Answers) -> Run | None:
    """The run of `measure` that all of them are from, if there is one."""
    sources = _listed(answers)
    served = [run for run in _runs_among(sources) if run.served]
    if served and len(sources) > 1:
        names = " or ".join(run.name for run in served)
        notice(f"Nothing is set beside the server of {names}, since several sources are pooled; score a run by itself.")
        return None
    return served[0] if served else None


def _runs_among(sources: list[Any]) -> list[Run]:
    return [source if isinstance(source, Run) else load_run(source) for source in sources if _is_run(source)]


def _listed(answers: Answers) -> list[Any]:
    """Each is a path, a run, or rows. One that is given twice counts once."""
    if isinstance(answers, list | tuple) and all(isinstance(item, str | os.PathLike | Run) for item in answers):
        by_path = {
            Path(item.folder if isinstance(item, Run) else item).expanduser().resolve(): item for item in answers
        }
        return list(by_path.values())
    return [answers]


def _is_run(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Run)
    path = Path(source).expanduser()
    return (path / ABOUT).is_file() or (path.name in (ABOUT, SUMMARY) and (path.parent / OUTPUTS).is_file())


def _of_run(run: Run) -> Iterator[list[Given]]:
    if isinstance(run.setup, ServedAbout) and (run.folder / OUTPUTS).is_file():
        return _of_served_run(run, run.setup.request.settings)
    if all(row.lossy_rule for row in run.rows):
        raise MtpsimError(
            f"the answers in {run.folder} are a lossy rule's, not the target's own; give a run with plain decoding"
        )
    if isinstance(run.setup, DecodedAbout) and run.has_outputs:
        return _of_own_run(run, run.setup.request.settings)
    raise MtpsimError(f"the run in {run.folder} keeps no answers; give one that has its {OUTPUTS}")


def _own_settings(settings: ServedSettings, temperature: float | None) -> OwnSettings:
    return OwnSettings(temperature, settings.top_p, settings.top_k, settings.max_new_tokens)


def _of_own_run(run: Run, settings: ServedSettings) -> Iterator[list[Given]]:
    """For each prompt, the first method's answer at each temperature."""
    scored = (answer for answer in read_scored_answers(run.folder) if answer.prompt_index is not None)
    for index, outputs in groupby(run.read_outputs(), lambda output: output.prompt_index):
        cuts = next(scored, settings)
        given: dict[float, Given] = {}
        for output in (output for output in outputs if not output.lossy_rule):
            where = f"prompt {index + 1} of {run.folder}"
            earlier = (Message(USER, output.opening or ""),) * output.turn
            prompt = Prompt(output.prompt, output.category, where, earlier=earlier, stop=output.stop_strings)
            reply = Reply(
                Message(ASSISTANT, output.text),
                output.token_ids,
                is_cut=output.stop != "end",
                is_completion=settings.raw,
                model=run.setup.request.model.name,
            )
            own = replace(_own_settings(settings, output.temperature), top_p=cuts.top_p, top_k=cuts.top_k)
            exchange = Exchange(where, prompt.under(settings.system, settings.template_kwargs), reply, own)
            given.setdefault(output.temperature, Given(exchange, output.rendered_prompt))
        yield list(given.values())


def _of_served_run(run: Run, settings: ServedSettings) -> Iterator[list[Given]]:
    """The answers at its lowest concurrency, which its row is of."""
    for number, line in enumerate(run.read_requests(), start=1):
        try:
            served = msgspec.convert(line, ServedReply)
        except msgspec.ValidationError as error:
            raise damaged(run.folder, error) from error
        if served.concurrency != run.concurrency or not served.text:
            continue
        where = f"{run.folder / OUTPUTS}, line {number}"
        request = served.request or {"prompt": served.prompt}  # release 0.2 kept only that
        prompt = read_row(Row(where, request | {"model": run.setup.request.model.name}), None).prompt
        if prompt is None or (served.opening and not prompt.earlier):
            raise MtpsimError(f"{where} does not keep its whole request; run `mtpsim measure` again")
        reply = Reply(
            Message(ASSISTANT, served.text),
            token_ids=served.token_ids,
            prompt_ids=served.prompt_token_ids,
            is_cut=served.stop == "limit",
            is_completion=settings.raw,
            model=run.setup.request.model.name,
            prompt_tokens=served.prompt_tokens,
            new_tokens=served.new_tokens,
        )
        if not served.request:
            prompt = prompt.under(settings.system, settings.template_kwargs)
        prompt = replace(prompt, category=served.category)
        exchange = Exchange(where, prompt, reply, _own_settings(settings, run.rows[0].temperature))
        yield [Given(exchange, served=served)]
