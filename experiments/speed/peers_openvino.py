"""OpenVINO GenAI as a peer. It runs in an environment of its own, since optimum-intel needs an older transformers."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from experiments.speed.peers_answer import Chooser, Engine, Prompts, Start, Stream, Weights
from mtpsim import Model

NAME = "OpenVINO"
WORKER = Path(__file__).with_name("peers_openvino_worker.py")
ENVIRONMENT = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
Way = dict[str, Any]  # as the worker takes it
# The flags of each way to store the weights. The default model's width is no multiple of the usual group of 128.
WEIGHTS = {
    "fp16": ["--weight-format", "fp16"],
    "int8": ["--weight-format", "int8"],
    "int4_32": ["--weight-format", "int4", "--sym", "--ratio", "1", "--group-size", "32"],
    "int4_64": ["--weight-format", "int4", "--sym", "--ratio", "1", "--group-size", "64"],
}
FORMATS = {16: ("fp16",), 8: ("int8",), 4: ("int4_32", "int4_64")}  # of the target, by its bits
DRAFT_FORMATS = ("int8", "int4_32", "fp16")  # a drafter may be rounded in any race, as ours are
PROPERTIES: list[dict[str, Any]] = [
    {},
    {"KV_CACHE_PRECISION": "f16"},
    {"INFERENCE_PRECISION_HINT": "f32"},
    {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0},
]
LOOKUPS = [{"max_ngram_size": match, "num_assistant_tokens": depth} for match in (3, 2) for depth in (3, 2, 5, 7, 10)]
CHAINS: list[dict[str, Any]] = [{"num_assistant_tokens": depth} for depth in (3, 1, 2, 4, 5)]
THRESHOLDS = [{"assistant_confidence_threshold": least} for least in (0.4, 0.7)]
TREES = [
    {"branching_factor": branches, "tree_depth": depth, "num_assistant_tokens": size}
    for branches, depth, size in ((2, 3, 5), (3, 4, 8), (4, 5, 11))
]


def _in_words(way: Way) -> str:
    weights = [f"{part} {way[part].kind}" for part in ("model", "draft") if part in way]
    settings = [f"{key}={value}" for part in ("properties", "generation") for key, value in way.get(part, {}).items()]
    return " ".join([*weights, *settings])


class OpenVino:
    def __init__(self, python: Path, folder: Path) -> None:
        self._python = python
        self._folder = folder
        self._environment = os.environ | ENVIRONMENT

    @property
    def version(self) -> str:
        command = [str(self._python), "-c", "import openvino_genai; print(openvino_genai.get_version())"]
        return subprocess.run(command, check=True, capture_output=True, text=True, env=self._environment).stdout.strip()

    def _exported(self, weights: Weights) -> str:
        out = self._folder / f"{weights.name}-{weights.kind}"
        if not out.exists():
            unfinished = out.with_suffix(".partial")
            shutil.rmtree(unfinished, ignore_errors=True)
            command = [str(self._python.with_name("optimum-cli")), "export", "openvino", str(unfinished)]
            command += ["--model", str(weights.files), "--task", "text-generation-with-past", *WEIGHTS[weights.kind]]
            if weights.target:
                command.append("--trust-remote-code")  # which is optimum-intel's own class for the head
            subprocess.run(command, check=True, stdout=sys.stderr, env=self._environment)
            unfinished.rename(out)
        return str(out)

    @contextmanager
    def _engine(self, target: Model, way: Way) -> Iterator[Engine]:
        def answers(prompts: Prompts, limit: int) -> list[Stream]:
            assert worker.stdin
            assert worker.stdout
            print(json.dumps([prompts, limit]), file=worker.stdin, flush=True)
            if not (reply := worker.stdout.readline()):
                raise RuntimeError(f"OpenVINO stopped with {_in_words(way)}")
            return [Stream(target.tokenizer.decode(tokens), *others) for tokens, *others in json.loads(reply)]

        own = {key: self._exported(value) if isinstance(value, Weights) else value for key, value in way.items()}
        command = [str(self._python), "-I", str(WORKER), json.dumps(own | {"threads": torch.get_num_threads()})]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=self._environment) as worker:
            yield answers

    def modes(
        self, target: Model, small: Model, head: Path, bits: int, batch: int, choose: Chooser
    ) -> Iterator[tuple[str, str, Start]]:
        """A mode's settings are chosen one after another: its own, its drafter's weights, and the target's."""

        def fastest(mode: str, way: Way, changes: list[Way]) -> Way:
            by_words = {_in_words(way | change): way | change for change in changes}
            ways: dict[str, Start] = {words: partial(self._engine, target, each) for words, each in by_words.items()}
            return by_words[choose(f"{NAME}, {mode}", ways)]

        models = [Weights.of(target, weights) for weights in FORMATS[bits]]
        bases = [{"model": model, "properties": properties} for model in models for properties in PROPERTIES]
        paged = fastest("plain", {}, bases)
        unpaged = [{"properties": properties | {"ATTENTION_BACKEND": "SDPA"}} for properties in PROPERTIES]
        best = {"plain": fastest("plain", paged, [{}, *(unpaged if batch == 1 else [])])}
        lookup = fastest("lookup", paged, [{"generation": each} for each in LOOKUPS])
        best["lookup"] = fastest("lookup", lookup, bases)
        heads = [Weights(head.name, head, weights, target.checkpoint.whole_folder) for weights in DRAFT_FORMATS]
        drafters = {
            "draft model": ([Weights.of(small, weights) for weights in DRAFT_FORMATS], [*CHAINS, *THRESHOLDS]),
            "eagle3": (heads, [*CHAINS, *TREES]),
        }
        for mode, (drafts, settings) in drafters.items():
            way = fastest(mode, paged | {"draft": drafts[0]}, [{"generation": each} for each in settings])
            way = fastest(mode, way, [{"draft": draft} for draft in drafts])
            best[mode] = fastest(mode, way, bases)
        for mode, way in best.items():
            yield mode, _in_words(way), partial(self._engine, target, way)
