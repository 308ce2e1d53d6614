"""A real llama-server on loopback, measured beside mtpsim's own decoding. As a script, with the 135M model drafting:

    python -m experiments.engines.llama_server FOLDER LLAMA_SERVER LLAMA_CPP_SOURCE \\
        > experiments/engines/results/llama_server.json

The source is needed for its convert_hf_to_gguf.py.
"""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import typer

import mtpsim
from mtpsim.settings import DEFAULT_DRAFT_MODEL

PROMPTS = 24
DEPTH = 5


def converted(source: Path, files: Path, out: Path, target: Path | None = None, precision: str = "f32") -> Path:
    """In float32, the server runs the very same weights."""
    if not out.exists():
        partial = out.with_suffix(".partial")
        of_head = ["--target-model-dir", target] if target else []
        command = [sys.executable, source / "convert_hf_to_gguf.py", files, *of_head]
        command += ["--outtype", precision, "--outfile", partial]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        partial.rename(out)
    return out


@contextmanager
def running(command: list[object], log: Path) -> Iterator[str]:
    """Start a server on a free port, which stands for `{port}` in its command, and yield its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    address = f"http://127.0.0.1:{port}"
    words = [str(word).replace("{port}", port) for word in command]
    with log.open("w") as file, subprocess.Popen(words, stdout=file, stderr=file) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.HTTPError):
                    httpx.get(f"{address}/health", trust_env=False).raise_for_status()
                    break
                time.sleep(0.5)
            else:
                raise RuntimeError(f"the server stopped; see {log}")
            yield address
        finally:
            server.terminate()


def serving(program: Path, flags: list[object], log: Path, slots: int = 1) -> AbstractContextManager[str]:
    return running([program, *flags, "--host", "127.0.0.1", "--port", "{port}", "-np", slots], log)


def beside_mtpsim(program: Path, target: Path, drafter: Path, kind: str, folder: Path, **ours: Any) -> dict[str, Any]:
    run = mtpsim.sweep(**ours, limit=PROMPTS, depths=DEPTH, out=folder / "mtpsim")
    flags = ["-m", target, "-md", drafter, "-c", 2048, "-t", 1, "--metrics"]
    flags += ["--spec-type", kind, "--spec-draft-n-max", DEPTH, "--spec-draft-p-min", 0]
    with serving(program, flags, folder / "server.log") as address:
        served = mtpsim.measure(
            address, limit=PROMPTS, depth=DEPTH, out=folder / f"served-{int(time.time())}", progress=True
        )
    texts = [json.loads(line)["text"] for line in (served.folder / "outputs.jsonl").read_text().splitlines()]
    outputs = [output for output in run.outputs if output.depth]
    return {
        **{"format": 1, "model": run.about["request"]["model"]["name"], "machine": run.about["machine"]},
        **{"llama_server": served.about["request"]["version"], "prompts": PROMPTS},
        "acceptance_length": {
            "mtpsim": run.results[-1]["acceptance_length"],
            "llama_server": served.results[0]["acceptance_length"],
        },
        "equal_outputs": sum(text == output.text for text, output in zip(texts, outputs, strict=True)),
    }


def main(folder: Path, server: Path, source: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    models = {"target": mtpsim.Model(), "draft": mtpsim.Model(DEFAULT_DRAFT_MODEL)}
    target, draft = (
        converted(source, model.checkpoint.whole_folder, folder / f"{name}.gguf") for name, model in models.items()
    )
    print(json.dumps(beside_mtpsim(server, target, draft, "draft-simple", folder, drafters=["draft"]), indent=2))


if __name__ == "__main__":
    typer.run(main)
