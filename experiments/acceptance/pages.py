"""Run the commands of the README and the tutorial, and put their real output and charts into those pages.

    python -m experiments.acceptance.pages FOLDER

A page asks for output with a comment `<!-- output: PATTERN -->` above a `text` block. The block gets every match of
that regular expression in the last command's output. Each command's time and peak memory go to results/pages/.
Keep the machine idle. After a kill, the same command goes on.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import typer

from experiments.resumable import once
from mtpsim.files import write_bytes, write_json

ROOT = Path(__file__).parents[2]
RESULTS = Path(__file__).parent / "results/pages"
PAGES = ("README.md", "docs/tutorial.md")
CHARTS = {
    "speedup.png": "runs/depths/speedup.png",
    "published.png": "runs/depths/report/figures/acceptance_length.png",
    "rounds.png": "runs/first/report/figures/rounds.png",
}
BLOCK = re.compile(r"(?:<!-- output: (?P<pattern>[^\n]*) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)```", re.DOTALL)
LAUNCHER = ["python3", ".ci/launch.py"]


def commands_in(block: re.Match[str]) -> Iterator[list[str]]:
    """Each starts with `mtpsim` or `python`. Those that only set up or test the environment are left out."""
    if block["language"] == "python":
        yield ["python", "-c", block["code"]]
    elif block["language"] == "sh":
        for line in block["code"].splitlines():
            words = shlex.split(line, comments=True)
            words = words[len(LAUNCHER) :] if words[: len(LAUNCHER)] == LAUNCHER else words
            if words[0] not in ("source", "pytest"):
                yield words


def run(words: list[str], folder: Path) -> dict[str, Any]:
    program = {"mtpsim": [sys.executable, "-m", "mtpsim"], "python": [sys.executable]}[words[0]]
    started = perf_counter()
    process = subprocess.Popen([*program, *words[1:]], cwd=folder, stdout=subprocess.PIPE, text=True)
    assert process.stdout is not None
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: {shlex.join(words)} failed")
    peak_gib = usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    return {"command": shlex.join(words), "seconds": perf_counter() - started, "peak_gib": peak_gib, "output": output}


def refreshed(page: str, folder: Path, finished: dict[str, Any]) -> str:
    """A command that two pages share runs once. `finished` gains each one's result."""
    output = ""
    for block in list(BLOCK.finditer(page)):
        for words in commands_in(block):
            name = hashlib.sha256(shlex.join(words).encode()).hexdigest()
            finished[name] = once(folder / f"{name}.json", partial(run, words, folder))
            output = finished[name]["output"]
        if pattern := block["pattern"]:
            shown = [match[0] for match in re.finditer(pattern, output, re.MULTILINE)]
            if not shown:
                sys.exit(f"error: nothing matches {pattern} in this output:\n{output}")
            page = page.replace(block[0], f"<!-- output: {pattern} -->\n```text\n" + "\n".join(shown) + "\n```")
    return page


def main(folder: Path) -> None:
    for needed in (folder, RESULTS):
        needed.mkdir(parents=True, exist_ok=True)
    finished: dict[str, Any] = {}
    for page in PAGES:
        write_bytes(ROOT / page, refreshed((ROOT / page).read_text(encoding="utf-8"), folder, finished).encode())
    for name, source in CHARTS.items():
        shutil.copy(folder / source, RESULTS / name)
    machine = json.loads((folder / "runs/depths/run.json").read_bytes())["machine"]
    write_json(RESULTS / "commands.json", {"format": 1, "machine": machine, "commands": list(finished.values())})


if __name__ == "__main__":
    typer.run(main)
