"""Race greedy decoding against llama-server and OpenVINO GenAI, on the same weights, prompts and threads.

    python -m experiments.speed.peers FOLDER HEAD LLAMA_SERVER LLAMA_CPP_SOURCE OPENVINO_PYTHON \\
        > experiments/speed/results/race.json

HEAD is a folder from `mtpsim train --drafter eagle3`, which every engine is given. Compile llama-server and
llama-quantize for this machine. The source is needed for its convert_hf_to_gguf.py, which imports sentencepiece.
OPENVINO_PYTHON is the Python of another environment, with openvino-genai, optimum-intel, diffusers and einops.

There is one heat for each precision and batch size, in which 16, 8 and 4 bits each meet their like. Every mode of a
rival runs at the settings that were fastest on some built-in prompts. The engines take turns, a few prompts at a time,
so keep the machine idle. After a kill, the same command goes on.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import typer

import mtpsim
from experiments.resumable import once
from experiments.speed import peers_llama_server, peers_mtpsim, peers_openvino, peers_transformers
from experiments.speed.peers_answer import Answer, Engine, Prompts, Start, speed
from mtpsim.drafters.choice import choose_drafters, stored_head
from mtpsim.files import digest
from mtpsim.machine import describe_machine, keep_freed_memory
from mtpsim.progress import progress_bar
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.sources import describe_source, gather_prompts
from mtpsim.results.intervals import ends_of, resampled
from mtpsim.settings import DEFAULT_DRAFT_MODEL, DEFAULT_MODEL, batch_list, names_in

OURS = peers_mtpsim.NAME
SAME_HEAD = "eagle3"
BITS = {"float32": 16, "bfloat16": 16, "int8": 8, "int4": 4}  # of the rivals that each --dtype meets
TRIAL_PROMPTS = 6
TRIAL_TOKENS = 64
WARM_UP_TOKENS = 8
PROMPTS_A_TURN = 4


class Entrant(NamedTuple):
    engine: str
    mode: str
    settings: str


def in_batches(prompts: Prompts, size: int) -> list[Prompts]:
    return [prompts[first : first + size] for first in range(0, len(prompts), size)]


@dataclass(frozen=True)
class Heat:
    """One precision at one batch size. All that it measures is kept in its folder."""

    folder: Path
    batch: int
    warm_up: list[int]
    trials: Prompts
    tuning: bool

    def _answers(self, engine: Engine, prompts: Prompts, limit: int) -> list[Answer]:
        engine([self.warm_up] * self.batch, WARM_UP_TOKENS)
        return [Answer.of(engine(some, limit)) for some in in_batches(prompts, self.batch)]

    def choose(self, mode: str, ways: dict[str, Start]) -> str:
        def timed(start: Start) -> float:
            with start() as engine:
                return speed(self._answers(engine, self.trials, TRIAL_TOKENS))

        def trial(way: str, lap: int) -> float:
            return float(once(self.folder / f"{digest([mode, way, lap])}.json", partial(timed, ways[way])))

        if len(ways) == 1 or not self.tuning:
            return next(iter(ways))
        # A shared machine's speed drifts, so the two leaders are timed again.
        leaders = sorted(ways, key=lambda way: trial(way, 0))[-2:]
        return max(leaders, key=lambda way: trial(way, 0) + trial(way, 1))

    def run(self, starts: dict[Entrant, Start], prompts: Prompts, limit: int) -> dict[Entrant, list[Answer]]:
        def turn(some: Prompts) -> list[list[Answer]]:
            if not engines:
                engines.extend(running.enter_context(start()) for start in starts.values())
            return [self._answers(engine, some, limit) for engine in engines]

        engines: list[Engine] = []
        answers = {entrant: list[Answer]() for entrant in starts}
        with ExitStack() as running, progress_bar(self.folder.name, len(prompts), "prompts", True) as bar:
            for some in in_batches(prompts, self.batch * max(1, PROMPTS_A_TURN // self.batch)):
                found = once(self.folder / f"{digest([list(starts), some, limit])}.json", partial(turn, some))
                for entrant, own in zip(starts, found, strict=True):
                    answers[entrant] += [Answer(*answer) for answer in own]
                bar.update(len(some))
        return answers


def over(answers: list[Answer], others: list[Answer]) -> dict[str, Any]:
    """The ratio of two speeds of decoding, with its interval over batches; and that ratio with the prompts' passes."""
    pairs = zip(answers, others, strict=True)
    tokens, seconds, their_tokens, their_seconds = resampled(
        [(ours.timed, ours.seconds, theirs.timed, theirs.seconds) for ours, theirs in pairs]
    )
    ends = ends_of(tokens / seconds / (their_tokens / their_seconds), len(answers)) if len(answers) > 1 else None
    with_prompts = _speed_with_prompts(answers) / _speed_with_prompts(others)
    return {"ratio": speed(answers) / speed(others), "ci95": ends, "ratio_with_prompts": with_prompts}


def _speed_with_prompts(answers: Sequence[Answer]) -> float:
    return sum(answer.tokens for answer in answers) / sum(answer.prompt_seconds + answer.seconds for answer in answers)


def _texts(answers: Sequence[Answer]) -> list[str]:
    return [text for answer in answers for text in answer.texts]


def summary(answers: dict[Entrant, list[Answer]], prompts: Prompts) -> dict[str, Any]:
    def best(engines: Sequence[str], mode: str | None = None) -> Entrant | None:
        fitting = [entrant for entrant in answers if entrant.engine in engines and mode in (None, entrant.mode)]
        return max(fitting, key=lambda entrant: speed(answers[entrant]), default=None)

    def ratios(rivals: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, mode in {"plain": "plain", "same_head": SAME_HEAD, "best": None}.items():
            if (ours := best([OURS], mode)) and (theirs := best(rivals, mode)):
                named = {"ours": ours.mode, "theirs": f"{theirs.engine}, {theirs.mode}"}
                yield name, named | over(answers[ours], answers[theirs])

    plain = answers[Entrant(OURS, "plain", "")]
    rows = [
        {
            **entrant._asdict(),
            "tokens_per_second": speed(own),
            "over_our_plain": over(own, plain),
            "acceptance_length": sum(each.tokens - len(each.texts) for each in own) / sum(each.rounds for each in own),
            "prompt_tokens_per_second": sum(map(len, prompts)) / sum(each.prompt_seconds for each in own),
            "same_as_our_plain": sum(one == other for one, other in zip(_texts(own), _texts(plain), strict=True)),
        }
        for entrant, own in answers.items()
    ]
    rivals = list(dict.fromkeys(entrant.engine for entrant in answers if entrant.engine != OURS))
    by_rival = {rival: dict(ratios([rival])) for rival in rivals}
    return {"engines": rows, "ours_over": by_rival | {"any rival": dict(ratios(rivals))}}


def main(
    folder: Path,
    head: Path,
    server: Path,
    source: Path,
    openvino_python: Path,
    dtypes: str = "bfloat16,int8,int4",
    batches: str = "1,8",
    model: str = DEFAULT_MODEL,
    draft_model: str = DEFAULT_DRAFT_MODEL,
    drafters: str = "mtp,mtp+lookup,eagle+lookup,draft-int8+lookup",
    prompts: str = "spec-bench",
    every: int = 10,
    max_new_tokens: int = 128,
    with_transformers: bool = False,
    tuning: bool = True,
) -> None:
    """`--with-transformers` adds its `generate`. `--no-tuning` takes each rival's first settings, for a dry run."""
    keep_freed_memory()
    folder = folder.absolute()
    stored, small = (mtpsim.Model(name, device="cpu") for name in (model, draft_model))
    exported = folder / f"head-{stored_head(head).record['sha256'][:16]}"
    if not exported.exists():
        mtpsim.export(head, exported, format="sglang", model=stored)
    ours = {
        SAME_HEAD: str(head),
        f"{SAME_HEAD}+lookup": f"{head}+lookup",
        **{name: name for name in names_in(drafters)},
    }
    llama_server = peers_llama_server.LlamaServer(server, source, folder)
    openvino = peers_openvino.OpenVino(openvino_python, folder)
    rivals = {peers_llama_server.NAME: llama_server.modes, peers_openvino.NAME: openvino.modes}
    setup = {
        "format": 3,
        "model": stored.identity,
        "machine": describe_machine(stored.device),
        "versions": {peers_llama_server.NAME: llama_server.version, peers_openvino.NAME: openvino.version},
        "drafters": digest([each.identity for each in choose_drafters(list(ours.values()), stored, small)[1]]),
        "rivals_are_tuned": tuning,
    }
    encoded = [encode_text(stored, prompt.text) for prompt in gather_prompts(prompts, every=every)]
    context = fmean(map(len, encoded)) + max_new_tokens / 2

    def heat_of(dtype: str, batch: int) -> dict[str, Any]:
        trials = [encode_text(stored, prompt.text) for prompt in gather_prompts(None, max(TRIAL_PROMPTS, batch))]
        work = folder / digest(setup) / f"{dtype}, batch {batch}"
        work.mkdir(parents=True, exist_ok=True)
        heat = Heat(work, batch, encode_text(stored, "Count to ten."), trials, tuning)
        target = mtpsim.Model(model, runner="tuned", dtype=dtype)
        modes = {OURS: peers_mtpsim.modes(target, draft_model, ours, batch, context)}
        modes |= {name: own(stored, small, exported, BITS[dtype], batch, heat.choose) for name, own in rivals.items()}
        if with_transformers and BITS[dtype] == 16 and batch == 1:
            modes[peers_transformers.NAME] = peers_transformers.modes(stored, small, heat.choose)
        starts = {Entrant(name, mode, words): start for name, own in modes.items() for mode, words, start in own}
        return {"dtype": dtype, "batch": batch, **summary(heat.run(starts, encoded, max_new_tokens), encoded)}

    heats = [heat_of(dtype, batch) for dtype in names_in(dtypes) for batch in batch_list(batches)]
    about = {"prompt_source": describe_source(prompts), "prompts": len(encoded), "max_new_tokens": max_new_tokens}
    print(json.dumps(setup | about | {"heats": heats}, indent=2))


if __name__ == "__main__":
    typer.run(main)
