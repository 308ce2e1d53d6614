"""Serve each kind of drafter with a real vLLM on loopback, and compare its greedy rounds with mtpsim's, one by one.

    python -m experiments.engines.vllm_rounds FOLDER > experiments/engines/results/vllm_rounds.json \
        --command 'vllm serve {model} --host 127.0.0.1 --port {port} --dtype float32 --gpu-memory-utilization 0.2'

The models are tiny and seeded. vLLM's answers are kept in FOLDER, and a case that has them there starts no server.
mtpsim also decodes each case with a planted fault, which must change its rounds.
For the results on record, vLLM had torch in place of its compiled kernels, and ran Qwen3.5 without its demand for
bfloat16.
"""

import json
import shlex
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from string import ascii_lowercase
from typing import Annotated, Any

import httpx
import msgspec
import numpy as np
import torch
import typer

import mtpsim
from experiments.engines.llama_server import running
from experiments.engines.vllm_rounds_cases import CASES, DEPTH, Case, Change
from experiments.engines.vllm_rounds_models import PIECES, save_head, save_model
from mtpsim.drafters.choice import Choice
from mtpsim.drafters.conventions import Published, native_head, published_head
from mtpsim.drafters.head import HeadDrafter
from mtpsim.files import write_bytes
from mtpsim.heads.formats.base import Convention
from mtpsim.machine import describe_machine

PROMPTS = 20
NEW_TOKENS = 36


class Answer(msgspec.Struct):
    text: str  # a character for each token
    accepted: str  # a digit for each round: its number of accepted drafts

    def rounds(self) -> set[tuple[int, str]]:
        """Where each starts, and its tokens. Those that the token limit may have cut short are left out."""
        rounds = set()
        start = 1  # prefill gives the first token
        for accepted in map(int, self.accepted):
            if start + DEPTH < NEW_TOKENS:
                rounds.add((start, self.text[start : start + accepted + 1]))
            start += accepted + 1
        return rounds


class Served(msgspec.Struct):
    version: str
    answers: list[Answer]


def prompts_of(case: Case) -> list[str]:
    generator = np.random.RandomState(0)
    lengths = generator.randint(20, 128, PROMPTS)
    return [case.opening + "".join(generator.choice(list(ascii_lowercase), length)) for length in lengths]


def save_target(case: Case, folder: Path) -> None:
    save_model(folder, case.seed, case.target, case.shapes if case.method == "mtp" else {})


def save_drafter(case: Case, folder: Path, change: Change) -> None:
    if case.method == "draft_model":
        save_model(folder, "draft", case.config | change.config, {})
    elif case.method != "mtp":
        save_head(folder, case.config | change.config, case.shapes)


def ask(client: httpx.Client, prompt: str) -> Answer:
    request = {"prompt": list(map(PIECES.index, prompt)), "max_tokens": NEW_TOKENS, "temperature": 0}
    reply = client.post("/v1/completions", json=request).raise_for_status().json()
    accepted = reply["metrics"]["speculative_decoding"]["per_step_accepted"]
    return Answer(reply["choices"][0]["text"], "".join(map(str, accepted)))


def serve(case: Case, folder: Path, command: str) -> Served:
    drafter = {"method": case.method, "num_speculative_tokens": DEPTH}
    if case.method != "mtp":
        drafter["model"] = str(folder / "drafter")
    save_drafter(case, folder / "drafter", Change())
    words: list[object] = [word.replace("{model}", str(folder / "target")) for word in shlex.split(command)]
    words += ["--speculative-config", json.dumps(drafter), "--per-request-spec-decode-metrics", "detailed"]
    words += ["--no-enable-prefix-caching"]
    with (
        running(words, folder / "server.log") as address,
        httpx.Client(base_url=address, timeout=3600, trust_env=False) as client,
        ThreadPoolExecutor(PROMPTS) as pool,
    ):
        answers = list(pool.map(partial(ask, client), prompts_of(case)))
        return Served(client.get("/version").json()["version"], answers)


def simulate(case: Case, folder: Path, prompts: Sequence[str], change: Change) -> list[Answer]:
    """The drafter is read as its files say. On random weights, a trial of other readings would pick one by chance."""
    files = folder / "drafter"
    save_drafter(case, files, change)
    target = mtpsim.Model(str(folder / "target"), device="cpu")
    drafter: Choice = str(files)
    if case.method != "draft_model":
        source = (native_head(target, {}) if case.method == "mtp" else published_head(str(files), target, {})).source
        assert isinstance(source, Published)
        convention = source.loader.stated.changed(msgspec.convert(change.head_options, Convention))
        drafter = HeadDrafter(source.under(convention))
    decode = partial(mtpsim.generate, drafter=drafter, model=target, depth=DEPTH, max_new_tokens=NEW_TOKENS, raw=True)
    outputs = map(decode, prompts)
    return [Answer(output.text, "".join(str(one.accepted) for one in output.rounds)) for output in outputs]


def agreed(theirs: Sequence[Answer], ours: Sequence[Answer]) -> int:
    return sum(len(one.rounds() & other.rounds()) for one, other in zip(theirs, ours, strict=True))


def compared(case: Case, folder: Path, command: str) -> dict[str, Any]:
    save_target(case, folder / "target")
    saved = folder / "served.json"
    if not saved.exists():
        write_bytes(saved, msgspec.json.encode(serve(case, folder, command)))
    served = msgspec.json.decode(saved.read_bytes(), type=Served)
    theirs = served.answers
    ours = partial(simulate, case, folder, prompts_of(case))
    sound = ours(Change())
    lengths = Counter(len(tokens) for answer in theirs for _, tokens in answer.rounds())
    result = {
        "vllm": served.version,
        "equal_texts": sum(one.text == other.text for one, other in zip(theirs, sound, strict=True)),
        "rounds": lengths.total(),
        "rounds_by_accepted_drafts": [lengths[accepted + 1] for accepted in range(DEPTH + 1)],
        "agreed": agreed(theirs, sound),
        "fault": case.fault.config | case.fault.head_options,
        "agreed_with_fault": agreed(theirs, ours(case.fault)),
    }
    if case.departure:
        result["vllm_departs"] = case.departure
    if case.as_vllm:
        result["as_vllm"] = case.as_vllm.config | case.as_vllm.head_options
        result["agreed_as_vllm"] = agreed(theirs, ours(case.as_vllm))
    return result | {"vllm_answers": [f"{answer.text} {answer.accepted}" for answer in theirs]}


def main(
    folder: Path,
    command: Annotated[str, typer.Option(envvar="MTPSIM_VLLM", help="It starts vLLM, with {model} and {port}.")],
    only: Annotated[list[str] | None, typer.Option(help="A case's name. The default is all.")] = None,
    note: Annotated[str | None, typer.Option(help="What the result should say of this vLLM.")] = None,
) -> None:
    about = {"format": 1, "machine": describe_machine(torch.device("cpu")), "note": note}
    about |= {"prompts": PROMPTS, "new_tokens": NEW_TOKENS, "depth": DEPTH}
    cases = {name: compared(CASES[name], folder.absolute() / name, command) for name in only or CASES}
    print(json.dumps(about | {"cases": cases}, indent=2))


if __name__ == "__main__":
    typer.run(main)
