"""Time greedy decoding beside llama-server, on the same weights, prompts and threads.

    python -m experiments.speed.peers FOLDER LLAMA_SERVER LLAMA_CPP_SOURCE > experiments/speed/results/peers.json

Compile the server for this machine. The source is needed for its convert_hf_to_gguf.py, which imports sentencepiece.
The engines take turns, a few prompts at a time, so keep the machine idle. After a kill, the same command goes on. Each
peer's mode runs at the settings that were fastest on six built-in prompts.
"""

import json
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer

import mtpsim
from experiments.resumable import once
from experiments.speed.peers_answer import Answer, Engine, speed
from experiments.speed.peers_llama_server import SETTINGS, Flags, LlamaServer
from experiments.speed.peers_transformers import stock_generate
from mtpsim.drafters.choice import choose_drafters
from mtpsim.engine.answer import Prefill
from mtpsim.engine.drafter import BaseDrafter
from mtpsim.files import digest
from mtpsim.machine import describe_machine
from mtpsim.policy import NO_DRAFTS
from mtpsim.progress import progress_bar
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.sources import describe_source, gather_prompts
from mtpsim.results.intervals import ends_of, resampled
from mtpsim.running.fastest import Tuner
from mtpsim.running.plan import Method
from mtpsim.settings import DEFAULT_DRAFT_MODEL, DEFAULT_MODEL, Settings
from mtpsim.targets.hf.modules import load_module

Start = Callable[[], AbstractContextManager[Engine]]
Chooser = Callable[[str, dict[str, Start]], str]  # the fastest of some ways to run a mode
OURS = ("mtp", "mtp+lookup", "eagle+lookup", "draft-int8+lookup")
OUR_PLAIN = "mtpsim, plain"
TRIAL_PROMPTS = 6
TRIAL_TOKENS = 64
PROMPTS_A_TURN = 4
ROUNDED = "q8_0"  # a target in it is another model, so it is outside the ratios of note


def in_process(target: mtpsim.Model, decode: Callable[[list[int], int], Answer]) -> Start:
    def answers(prompts: Sequence[str], limit: int) -> list[Answer]:
        decode(encode_text(target, "Count to ten."), 8)  # `measure` warms a server up too
        return [decode(encode_text(target, prompt), limit) for prompt in prompts]

    return lambda: nullcontext(answers)


def ours(target: mtpsim.Model, drafters: list[BaseDrafter]) -> Iterator[tuple[str, Start]]:
    def decode(drafter: BaseDrafter | None, settings: Settings, prompt: list[int], limit: int) -> Answer:
        done = Prefill(target, prompt, limit).decode(drafter, replace(settings, max_new_tokens=limit))
        text = target.tokenizer.decode(done.token_ids)
        seconds = sum(latest.seconds for latest in done.rounds)
        return Answer(text, len(done.token_ids) - 1, seconds, done.first_token_seconds or 0.0)

    plain = Settings(max_new_tokens=1, policy=NO_DRAFTS)
    yield OUR_PLAIN, in_process(target, partial(decode, None, plain))
    for drafter in drafters:
        best = Tuner(target).fastest(Method(drafter, plain)).settings
        name = f"mtpsim, {drafter.name} ({best.policy.mode}, depth {best.policy.depth})"
        yield name, in_process(target, partial(decode, drafter, best))


def transformers(target: mtpsim.Model, small: mtpsim.Model, choose: Chooser) -> Iterator[tuple[str, Start]]:
    """Each mode gets its own dtype, since bf16 can be the faster for one row and far the slower for several."""
    modes: dict[str, dict[str, Start]] = {"plain": {}, "assisted": {}, "lookup": {}}
    for dtype in ("float32", "bfloat16"):
        module, assistant = (load_module(each.checkpoint, dtype=getattr(torch, dtype)) for each in (target, small))
        generate = partial(stock_generate, module, target)
        modes["plain"][dtype] = in_process(target, generate)
        modes["assisted"][dtype] = in_process(target, partial(generate, assistant_model=assistant))
        for depth in (3, 10):
            looking_up = partial(generate, prompt_lookup_num_tokens=depth)
            modes["lookup"][f"{dtype}, {depth} tokens"] = in_process(target, looking_up)
    for mode, ways in modes.items():
        way = choose(name := f"transformers, {mode}", ways)
        yield f"{name} ({way})", ways[way]


def llama_server(
    server: LlamaServer, target: mtpsim.Model, small: mtpsim.Model, choose: Chooser
) -> Iterator[tuple[str, Start]]:
    """A mode's own settings are chosen first, and then its precision and attention. Its draft model may be rounded."""

    def fastest(name: str, candidates: list[Flags]) -> Flags:
        ways = {_in_words(flags): flags for flags in candidates}
        return ways[choose(name, {way: partial(server.engine, flags) for way, flags in ways.items()})]

    def bases(*precisions: str) -> list[Flags]:
        return [["-m", server.file(target, each), "-fa", flash] for each in precisions for flash in ("on", "off")]

    modes = {"plain": fastest("llama-server, plain", bases("f16", "bf16"))}
    for kind, settings in SETTINGS.items():
        models: list[Flags] = [["-md", server.file(small, each)] for each in ("f16", ROUNDED)]
        own = [
            ["--spec-type", kind, *each, *model] for each in settings for model in (models if "draft" in kind else [[]])
        ]
        best = fastest(f"{kind}, settings", [[*modes["plain"], *each] for each in own])[len(modes["plain"]) :]
        modes[kind] = fastest(f"{kind}, precision", [[*base, *best] for base in bases("f16", "bf16")])
    modes[f"{ROUNDED} target"] = fastest(f"llama-server, {ROUNDED}", bases(ROUNDED))
    for mode, flags in modes.items():
        yield f"llama-server, {mode} ({_in_words(flags)})", partial(server.engine, flags)


def _in_words(flags: Flags) -> str:
    return " ".join(flag.stem.rpartition("-")[2] if isinstance(flag, Path) else str(flag) for flag in flags)


def over(answers: list[Answer], others: list[Answer]) -> dict[str, Any]:
    """The ratio of two speeds, with its interval over prompts."""
    pairs = zip(answers, others, strict=True)
    tokens, seconds, their_tokens, their_seconds = resampled(
        [(a.timed, a.seconds, b.timed, b.seconds) for a, b in pairs]
    )
    ends = ends_of(tokens / seconds / (their_tokens / their_seconds), len(answers))
    return {"ratio": speed(answers) / speed(others), "ci95": ends}


def summary(answers: dict[str, list[Answer]], prompt_tokens: int) -> dict[str, Any]:
    def best(start: str) -> list[Answer]:
        return max(
            (each for name, each in answers.items() if name.startswith(start) and f"{ROUNDED} target" not in name),
            key=speed,
        )

    plain = answers[OUR_PLAIN]
    rows = {
        name: {
            "tokens_per_second": speed(each),
            "over_our_plain": over(each, plain),
            "prompt_tokens_per_second": prompt_tokens / sum(answer.prompt_seconds for answer in each),
            "same_as_our_plain": sum(one.text == other.text for one, other in zip(each, plain, strict=True)),
        }
        for name, each in answers.items()
    }
    ratios = {
        "plain_over_llama_server": over(plain, best("llama-server, plain")),
        "our_best_over_llama_server_best": over(best("mtpsim"), best("llama-server")),
    }
    if any(name.startswith("transformers") for name in answers):
        ratios["our_best_over_transformers_best"] = over(best("mtpsim"), best("transformers"))
    return {"engines": rows, **ratios}


def main(
    folder: Path,
    server: Path,
    source: Path,
    prompts: str = "spec-bench",
    every: int = 10,
    max_new_tokens: int = 128,
    with_transformers: bool = False,
) -> None:
    """`--with-transformers` adds its `generate`, plain, assisted and with prompt lookup."""
    target, small = (mtpsim.Model(name, device="cpu") for name in (DEFAULT_MODEL, DEFAULT_DRAFT_MODEL))
    drafters = choose_drafters(OURS, target)[1]
    texts = [prompt.text for prompt in gather_prompts(prompts, every=every)]
    trials = [prompt.text for prompt in gather_prompts(None, TRIAL_PROMPTS)]
    version = subprocess.run([server, "--version"], check=True, capture_output=True, text=True).stderr.strip()
    setup = {"format": 2, "model": target.identity, "machine": describe_machine(target.device), "llama_server": version}
    setup |= {"max_new_tokens": max_new_tokens, "drafters": digest([drafter.identity for drafter in drafters])}
    (work := folder / digest(setup)).mkdir(parents=True, exist_ok=True)

    def choose(name: str, ways: dict[str, Start]) -> str:
        def timed(start: Start) -> float:
            with start() as engine:
                return speed(engine(trials, TRIAL_TOKENS))

        def trial(way: str, lap: int) -> float:
            return float(once(work / f"{digest([name, way, lap])}.json", partial(timed, ways[way])))

        # A shared machine's speed drifts, so the two leaders are timed again.
        leaders = sorted(ways, key=lambda way: trial(way, 0))[-2:]
        return max(leaders, key=lambda way: trial(way, 0) + trial(way, 1))

    starts = dict(ours(target, drafters)) | dict(
        llama_server(LlamaServer(server, source, folder), target, small, choose)
    )
    if with_transformers:
        starts |= dict(transformers(target, small, choose))
    answers = {name: list[Answer]() for name in starts}
    with ExitStack() as running, progress_bar("Decoding", len(texts), "prompts", True) as bar:
        engines = {name: running.enter_context(start()) for name, start in starts.items()}
        for first in range(0, len(texts), PROMPTS_A_TURN):
            some = texts[first : first + PROMPTS_A_TURN]
            turn = partial(lambda some: {name: engine(some, max_new_tokens) for name, engine in engines.items()}, some)
            for name, found in once(work / f"{digest([list(engines), some])}.json", turn).items():
                answers[name] += [Answer(*answer) for answer in found]
            bar.update(len(some))
    about = setup | {"prompt_source": describe_source(prompts), "prompts": len(texts)}
    print(json.dumps(about | summary(answers, sum(len(encode_text(target, text)) for text in texts)), indent=2))


if __name__ == "__main__":
    typer.run(main)
