"""llama-server as a peer. The flags are those of llama-cpp-python 0.3.38's llama.cpp."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter

import httpx
import torch
from httpx_sse import connect_sse

from experiments.engines.llama_server import converted, serving
from experiments.speed.peers_answer import Chooser, Engine, Prompts, Start, Stream, Weights
from mtpsim import Model

NAME = "llama-server"
Flags = Sequence[object]
FILE_TYPES = {16: ("f16", "bf16"), 8: ("q8_0",), 4: ("q4_0",)}  # of the target, by its bits
DRAFT_TYPES = ("q8_0", "q4_0", "f16")  # a drafter may be rounded in any race, as ours are
POSITIONS = 4096  # of each sequence
MATCHES_AND_DEPTHS = ((3, 3), (2, 2), (3, 7), (5, 7), (8, 16))
# The settings that are tried. Each kind's own defaults are among them.
LOOKUPS: list[Flags] = [
    *(
        ["--spec-type", kind, f"--spec-{kind}-size-n", match, f"--spec-{kind}-size-m", depth]
        for kind in ("ngram-simple", "ngram-map-k", "ngram-map-k4v")
        for match, depth in MATCHES_AND_DEPTHS
    ),
    *(
        [
            *("--spec-type", "ngram-mod", "--spec-ngram-mod-n-match", match),
            *("--spec-ngram-mod-n-min", 1, "--spec-ngram-mod-n-max", depth),
        ]
        for match, depth in MATCHES_AND_DEPTHS
    ),
    *(["--spec-type", kind] for kind in ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")),
]
DRAFT_LENGTHS: list[Flags] = [
    ["--spec-draft-n-max", depth, "--spec-draft-p-min", least]
    for depth, least in ((3, 0), (1, 0), (2, 0), (5, 0), (4, 0.3), (4, 0.5), (8, 0.5), (8, 0.75))
]


def _in_words(flags: Flags) -> str:
    return " ".join(flag.kind if isinstance(flag, Weights) else str(flag) for flag in flags)


def _stream(client: httpx.Client, limit: int, started: float, prompt: list[int]) -> Stream:
    request = {"prompt": prompt, "n_predict": limit, "temperature": 0, "stream": True, "cache_prompt": False}
    text = ""
    arrivals = []
    with connect_sse(client, "POST", "/completion", json=request) as source:
        source.response.raise_for_status()
        for event in source.iter_sse():
            chunk = event.json()
            arrivals.append((perf_counter() - started, chunk["tokens_predicted"]))
            text += chunk["content"]
    return Stream(text, arrivals, chunk["tokens_predicted"] - 1 - chunk["timings"].get("draft_n_accepted", 0))


class LlamaServer:
    def __init__(self, program: Path, source: Path, folder: Path) -> None:
        self._program = program
        self._source = source
        self._folder = folder

    @property
    def version(self) -> str:
        return subprocess.run([self._program, "--version"], check=True, capture_output=True, text=True).stderr.strip()

    def _file(self, weights: Weights) -> Path:
        """The converter writes every type but Q4_0."""
        out = self._folder / f"{weights.name}-{weights.kind}.gguf"
        if weights.kind != "q4_0":
            return converted(self._source, weights.files, out, weights.target, weights.kind)
        if not out.exists():
            unfinished = out.with_suffix(".partial")
            wide = self._file(weights._replace(kind="f16"))
            quantise = self._program.with_name("llama-quantize")
            subprocess.run([quantise, wide, unfinished, "Q4_0"], check=True, stdout=sys.stderr)
            unfinished.rename(out)
        return out

    @contextmanager
    def _engine(self, batch: int, flags: Flags) -> Iterator[Engine]:
        def answers(prompts: Prompts, limit: int) -> list[Stream]:
            return list(threads.map(partial(_stream, client, limit, perf_counter()), prompts))

        own = [self._file(flag) if isinstance(flag, Weights) else flag for flag in flags]
        usual = ["-t", torch.get_num_threads(), "-c", batch * POSITIONS, "--cache-ram", 0]
        with (
            serving(self._program, [*own, *usual], self._folder / "server.log", slots=batch) as address,
            httpx.Client(base_url=address, timeout=600, trust_env=False) as client,
            ThreadPoolExecutor(batch) as threads,
        ):
            yield answers

    def modes(
        self, target: Model, small: Model, head: Path, bits: int, batch: int, choose: Chooser
    ) -> Iterator[tuple[str, str, Start]]:
        """A mode's settings are chosen one after another: its own, its drafter's type, and the target's."""

        def fastest(name: str, before: Flags, candidates: list[Flags]) -> Flags:
            by_words = {_in_words([*before, *flags]): flags for flags in candidates}
            ways: dict[str, Start] = {
                words: partial(self._engine, batch, [*before, *flags]) for words, flags in by_words.items()
            }
            return by_words[choose(f"{NAME}, {name}", ways)]

        files = [Weights.of(target, kind) for kind in FILE_TYPES[bits]]
        caches = ["-kvu", "-no-kvu"] if batch > 1 else ["-kvu"]
        bases: list[Flags] = [
            ["-m", file, "-fa", flash, cache] for file in files for flash in ("on", "off") for cache in caches
        ]
        plain = fastest("plain", [], bases)
        own: dict[str, Flags] = {"plain": [], "lookup": fastest("lookup", plain, LOOKUPS)}
        heads = [Weights(head.name, head, kind, target.checkpoint.whole_folder) for kind in DRAFT_TYPES]
        drafters = {
            "draft model": ("draft-simple", [Weights.of(small, kind) for kind in DRAFT_TYPES]),
            "eagle3": ("draft-eagle3", heads),
        }
        for mode, (kind, drafts) in drafters.items():
            length = fastest(mode, [*plain, "--spec-type", kind, "-md", drafts[0]], DRAFT_LENGTHS)
            draft = fastest(mode, [*plain, "--spec-type", kind, *length], [["-md", file] for file in drafts])
            own[mode] = ["--spec-type", kind, *length, *draft]
        own["eagle3+lookup"] = [
            "--spec-type",
            f"draft-eagle3,{own['lookup'][1]}",
            *own["eagle3"][2:],
            *own["lookup"][2:],
        ]
        for mode, flags in own.items():
            whole = [*flags, *fastest(mode, flags, bases)]
            yield mode, _in_words(whole), partial(self._engine, batch, whole)
