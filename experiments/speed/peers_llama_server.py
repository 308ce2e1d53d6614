"""llama-server as a peer, timed by `measure`'s client. The flags are those of llama-cpp-python 0.3.38's llama.cpp."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

import mtpsim
from experiments.engines.llama_server import converted, serving
from experiments.speed.peers_answer import Answer, Engine
from mtpsim.api.measure import KEY
from mtpsim.servers.client import Client
from mtpsim.servers.engines import connect
from mtpsim.servers.server import WARM_UP, WARM_UP_TOKENS
from mtpsim.settings import Settings

Flags = list[object]
MATCHES_AND_DEPTHS = ((2, 2), (3, 3), (3, 7), (5, 7), (8, 16))


def _ngram(kind: str) -> list[Flags]:
    return [[f"--spec-{kind}-size-n", match, f"--spec-{kind}-size-m", depth] for match, depth in MATCHES_AND_DEPTHS]


# The settings that are tried for each --spec-type. Its own defaults are among them.
SETTINGS: dict[str, list[Flags]] = {
    **{kind: [[], *_ngram(kind)] for kind in ("ngram-simple", "ngram-map-k", "ngram-map-k4v")},
    "ngram-mod": [
        [],
        *(
            ["--spec-ngram-mod-n-match", match, "--spec-ngram-mod-n-min", 1, "--spec-ngram-mod-n-max", depth]
            for match, depth in MATCHES_AND_DEPTHS
        ),
    ],
    "ngram-cache": [[]],
    "draft-simple": [
        ["--spec-draft-n-max", depth, "--spec-draft-p-min", least]
        for depth, least in ((1, 0), (2, 0), (3, 0), (4, 0.5), (8, 0.75))
    ],
}


class LlamaServer:
    def __init__(self, program: Path, source: Path, folder: Path) -> None:
        self._program = program
        self._source = source
        self._folder = folder

    def file(self, model: mtpsim.Model, precision: str) -> Path:
        out = self._folder / f"{model.checkpoint.digests.whole}-{precision}.gguf"
        return converted(self._source, model.checkpoint.whole_folder, out, precision=precision)

    @contextmanager
    def engine(self, flags: Flags) -> Iterator[Engine]:
        def answers(prompts: Sequence[str], new_tokens: int) -> list[Answer]:
            """Not by `measure`, which gives a drafter that remembers only one turn. These turns share no prompt."""
            engine = connect(Client(address, KEY, timeout=300), None)
            settings = Settings(max_new_tokens=new_tokens)
            engine.complete(WARM_UP, Settings(max_new_tokens=WARM_UP_TOKENS))
            found = []
            for prompt in prompts:
                answer = engine.complete(mtpsim.Prompt(prompt), settings)
                prefill = answer.first_token_seconds or 0.0
                found.append(Answer(answer.text, answer.tokens - 1, answer.seconds - prefill, prefill))
            return found

        usual: Flags = ["-t", torch.get_num_threads(), "-c", 4096, "--cache-ram", 0, "--metrics"]
        with serving(self._program, [*flags, *usual], self._folder / "server.log") as address:
            yield answers
