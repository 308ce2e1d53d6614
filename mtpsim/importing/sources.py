"""Telling which engine wrote a file, and reading it."""

import gzip
import io
import json
import re
import zlib
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import IO, Any, NamedTuple

from mtpsim.errors import MtpsimError, first_line, notice
from mtpsim.importing import llama_cpp, prometheus, sglang, vllm, vllm_reports
from mtpsim.importing.figures import BadLineError, Figures, Line, Setup

LONGEST_LINE = 2**16  # characters read at once; the figures never stand on such a line
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
SPEED = re.compile("Avg generation throughput|eval time =|decoded +[0-9]+ tokens in")
OPENING = r"^[\s\ufeff]*"
RAY_REMARK = re.compile(r" \[repeated \d+x across cluster\].*")
ROUTED = re.compile(r"\[ *(\d+)\] ")  # llama.cpp's router puts the port of each of its servers before its lines
COUNTER = f"(?:{prometheus.NAME}|{prometheus.TRAFFIC_NAME})"

Setups = defaultdict[str, list[tuple[int, Setup]]]  # by server: each from the number of a line on


class Source(NamedTuple):
    engine: str
    mark: str  # a pattern that its lines have
    read: Callable[[Sequence[Line], int | None], list[Figures]]  # it is told --depth
    with_speeds: Callable[[Figures, Sequence[Line]], Figures] | None = None  # if those stand on other lines
    setup_in: Callable[[Line, Setup], Setup | None] | None = None  # as it stands after a line of its server's start
    is_log: bool = False
    stray: str = "(?!)"  # those of its lines that other files have too
    is_json: bool = False  # then it is given all of the file


SOURCES = {
    "vLLM log": Source("vllm", "SpecDecoding metrics", vllm.read_log, vllm.with_speeds, vllm.setup_in, is_log=True),
    "vLLM V0 log": Source(
        "vllm", "Speculative metrics:", vllm.read_v0_log, vllm.with_speeds, vllm.setup_in, is_log=True
    ),
    "vLLM Prometheus dump": Source(
        "vllm", f"{OPENING}(?:ray_)?vllm{COUNTER}", prometheus.read_counters, stray=prometheus.TRAFFIC_NAME
    ),
    "vLLM benchmark report": Source(
        "vllm",
        rf"{OPENING}({vllm_reports.BENCH_NAMES}):\s",
        vllm_reports.read_benchmark,
        stray="throughput|Position|Successful|Total",
    ),
    "vLLM benchmark result": Source("vllm", vllm_reports.SAVED_MARK, vllm_reports.read_saved, is_json=True),
    "vLLM example's report": Source(
        "vllm", rf"{OPENING}({vllm_reports.EXAMPLE_NAMES}):\s", vllm_reports.read_example, stray="total_num"
    ),
    "SGLang log": Source("sglang", "accept len:", sglang.read_log, setup_in=sglang.setup_in, is_log=True),
    "SGLang Prometheus dump": Source("sglang", f"{OPENING}(?=sglang){sglang.GAUGE_NAME}", sglang.read_gauges),
    "TensorRT-LLM Prometheus dump": Source("trtllm", f"{OPENING}(?=trtllm){sglang.GAUGE_NAME}", sglang.read_gauges),
    "llama.cpp log": Source(
        "llama.cpp",
        "draft acceptance(?: rate)? =|acc per pos =",
        llama_cpp.read_log,
        llama_cpp.with_speeds,
        llama_cpp.setup_in,
        is_log=True,
    ),
    "llama.cpp Prometheus dump": Source(
        "llama.cpp", f"{OPENING}llamacpp{COUNTER}", prometheus.read_counters, stray=prometheus.TRAFFIC_NAME
    ),
    "llama.cpp speculative example's report": Source(
        "llama.cpp",
        rf"(?<![,:] ){llama_cpp.REPORT.pattern}",
        llama_cpp.read_example,
        llama_cpp.with_speeds,
        stray="n_predict|n_draft ",
    ),
}
MARKS = {name: re.compile(source.mark) for name, source in SOURCES.items()}
# Most lines have none of these, and need no more work.
CLUE = re.compile("(?i)spec|acc|draft|position|throughput|predict|eval|decoded|success|generat|_token|loading")


def _lines(path: Path) -> Iterator[Line]:
    try:
        with path.open("rb") as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            text: IO[str] = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="replace")
            number = 1
            for line in iter(partial(text.readline, LONGEST_LINE), ""):
                yield Line(number, line.replace("\xa0", " "))
                number += line.endswith("\n")
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise MtpsimError(f"cannot read {path}: {cause}; give a log or a Prometheus dump") from error


def _clues(path: Path) -> Iterator[Line]:
    """The lines that may hold figures, as the engine printed them."""
    for line in _lines(path):
        if CLUE.search(line.text):
            yield Line(line.number, RAY_REMARK.sub("", COLOUR.sub("", _unwrapped(line.text))))


def _unwrapped(line: str) -> str:
    """Docker and structured loggers put each line into a JSON object."""
    if line.startswith("{"):
        with suppress(ValueError, RecursionError):
            fields = json.loads(line)
            texts = (fields.get(key) for key in ("log", "message", "msg", "MESSAGE", "textPayload"))
            return next((text.rstrip("\n") + "\n" for text in texts if isinstance(text, str)), line)
    return line


def read_figures(path: Path, depth: int | None) -> tuple[str, list[Figures]]:
    """The source's name, and what it shows."""
    marked = defaultdict[str, list[Line]](list)
    speeds: list[Line] = []
    starts: list[Line] = []
    for line in _clues(path):
        if name := next((name for name, mark in MARKS.items() if mark.search(line.text)), None):
            marked[name].append(line)
        elif SPEED.search(line.text):
            speeds.append(line)
        elif "speculative_" in line.text or llama_cpp.START.search(line.text):
            starts.append(line)
    present = {
        name: lines
        for name, lines in marked.items()
        if not all(re.search(SOURCES[name].stray, line.text) for line in lines)
    }
    if not present:
        raise MtpsimError(
            f"{path} has no speculative-decoding figures; give a log or Prometheus dump of vLLM, SGLang, "
            "llama.cpp or TensorRT-LLM"
        )
    if len(present) > 1:
        both = " and ".join(f"a {name} (line {lines[0].number})" for name, lines in present.items())
        raise MtpsimError(f"{path} mixes {both}; put each in a file of its own")
    ((name, lines),) = present.items()
    source = SOURCES[name]
    try:
        if source.is_log and len(lines) > 1 and not lines[-1].text.endswith("\n"):
            try:  # a log that is still being written may end in the middle of a line
                source.read(lines[-1:], depth)
            except BadLineError as error:
                notice(f"In {path}, {error}. It is the last, so it is left out.")
                lines.pop()
        setups = _setups(source, starts)
        speeds_of = _by_setup(speeds, setups)
        found = [
            figures
            for setup, own in _by_setup(list(_lines(path)) if source.is_json else lines, setups).items()
            for figures in _read_setup(source, setup, own, speeds_of[setup], depth)
        ]
    except BadLineError as error:
        raise MtpsimError(f"{path}: {error}; mend or remove it") from error
    if not found:
        raise MtpsimError(f"{path} shows no drafted token; give a {name} from a time with requests")
    return name, found


def labels_for(found: Sequence[Figures], name: str) -> list[str]:
    """The name, with the model and the drafter where the file has several."""
    has_models = len({figures.model for figures in found}) > 1
    has_drafters = len({figures.drafter for figures in found}) > 1
    parts = ((name, each.model if has_models else None, each.drafter if has_drafters else None) for each in found)
    return [":".join(filter(None, label)) for label in parts]


def _server_of(line: Line) -> str:
    port = ROUTED.match(line.text)
    return port[1] if port else ""


def _setups(source: Source, starts: Sequence[Line]) -> Setups:
    """One log may go on through several starts of a server, and a router's holds several servers."""
    setups: Setups = defaultdict(lambda: [(0, Setup())])
    for line in starts:
        in_turn = setups[_server_of(line)]
        if source.setup_in and (setup := source.setup_in(line, in_turn[-1][1])):
            in_turn.append((line.number, setup))
    return setups


def _by_setup(lines: Sequence[Line], setups: Setups) -> defaultdict[Setup, list[Line]]:
    grouped = defaultdict[Setup, list[Line]](list)
    for line in lines:
        in_turn = setups[_server_of(line)]
        _, setup = in_turn[bisect(in_turn, line.number, key=itemgetter(0)) - 1]
        grouped[setup].append(line)
    return grouped


def _read_setup(
    source: Source, setup: Setup, lines: Sequence[Line], speeds: Sequence[Line], depth: int | None
) -> list[Figures]:
    found = source.read(lines, setup.depth or depth)
    if source.with_speeds and len(found) == 1:
        found = [source.with_speeds(found[0], speeds)]
    return [
        replace(figures, model=figures.model or setup.model, drafter=setup.drafter, depth=figures.depth or setup.depth)
        for figures in found
    ]
