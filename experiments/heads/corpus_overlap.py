"""Count the evaluation prompts that share a stretch of words with the text that heads were trained on.

    python -m experiments.heads.corpus_overlap FOLDER spec-bench humaneval

FOLDER is the --out of `mtpsim train`, or a folder of several. The built-in prompts are always checked. A prompt that
is shorter than the stretch counts if it stands there whole.
"""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

import mtpsim
from mtpsim.prompts.sources import BUILT_IN, gather_prompts
from mtpsim.settings import DEFAULT_MODEL
from mtpsim.training.checkpoint import TEXT, TOKENS_SUFFIX, trained_text


def words_of(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.lower()))


def main(
    folder: Path,
    sources: Annotated[list[str] | None, typer.Argument()] = None,
    model: str = DEFAULT_MODEL,
    stretch: int = 13,
) -> None:
    runs = sorted([*folder.rglob(TEXT), *folder.rglob(f"*{TOKENS_SUFFIX}")]) or [folder]
    sets = {Path(source).name: gather_prompts(source) for source in (str(BUILT_IN), *(sources or []))}
    owners = defaultdict[tuple[str, ...], set[tuple[str, int]]](set)
    for name, prompts in sets.items():
        for index, words in enumerate(words_of(prompt.text) for prompt in prompts):
            for at in range(max(1, len(words) - stretch + 1)):
                owners[words[at : at + stretch]].add((name, index))
    lengths = {len(words) for words in owners}
    openings = {words[:2] for words in owners}

    tokenizer = mtpsim.Model(model).tokenizer
    total = 0
    found = set[tuple[str, int]]()
    for tokens in (tokens for run in runs for tokens in trained_text(run)):
        words = words_of(tokenizer.decode(tokens))
        total = total + len(tokens)
        for at in (at for at in range(len(words)) if words[at : at + 2] in openings or words[at : at + 1] in openings):
            found.update(*(owners.get(words[at : at + length], ()) for length in lengths))
    shared = {
        name: {"prompts": len(prompts), "overlapping": sorted(index for owner, index in found if owner == name)}
        for name, prompts in sets.items()
    }
    print(json.dumps({"corpus_tokens": total, "sets": shared}, indent=2))


if __name__ == "__main__":
    typer.run(main)
