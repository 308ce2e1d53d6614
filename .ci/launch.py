"""Run a command in the project's virtual environment, setting that up first if need be.

    python3 .ci/launch.py mtpsim compare
    python3 .ci/launch.py pytest

The environment is .venv in the checkout, or the folder that MTPSIM_VENV names.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = Path(os.environ.get("MTPSIM_VENV") or ROOT / ".venv").absolute()
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
INSTALLED = VENV / "installed-from.toml"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def pip_install(*arguments: str, may_fail: bool = False) -> bool:
    command = [str(PROGRAMS / "python"), "-m", "pip", "install", "--quiet", *arguments]
    return subprocess.call(command, stdout=sys.stderr, stderr=subprocess.DEVNULL if may_fail else None) == 0


def install_cpu_torch() -> None:
    """On Linux, torch's default build brings several GB of CUDA. Try pip's own sources, then PyTorch's CPU index."""
    if not (
        pip_install("torch==2.13.0+cpu", may_fail=True)
        or pip_install("--index-url", CPU_INDEX, "--retries", "1", "torch>=2.13", may_fail=True)
    ):
        say("No CPU-only build of torch is within reach, so the default build will be installed. It is much larger.")


def set_up() -> None:
    say(f"Setting up {VENV}. This happens once.")
    if subprocess.call([sys.executable, "-m", "venv", str(VENV)], stdout=sys.stderr):
        sys.exit("error: Python could not make a virtual environment; on Debian or Ubuntu, install python3-venv")
    if sys.platform == "linux" and not shutil.which("nvidia-smi"):
        install_cpu_torch()
    if not pip_install("--editable", f"{ROOT}[test,lint]"):
        sys.exit("error: pip could not install mtpsim; mend what it reports above and run the same command")
    shutil.copyfile(ROOT / "pyproject.toml", INSTALLED)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this runs before pip can check
        sys.exit("error: mtpsim needs Python 3.11 or later; run this with a newer python3")
    if len(sys.argv) < 2:
        sys.exit("error: no command given; try `python3 .ci/launch.py mtpsim compare`")
    if not INSTALLED.exists() or INSTALLED.read_bytes() != (ROOT / "pyproject.toml").read_bytes():
        set_up()
    program = shutil.which(sys.argv[1], path=PROGRAMS)
    if program is None:
        sys.exit(f"error: {PROGRAMS} has no program {sys.argv[1]}; try mtpsim, pytest or python")
    if os.name == "nt":
        sys.exit(subprocess.call([program, *sys.argv[2:]]))
    os.execv(program, [program, *sys.argv[2:]])


if __name__ == "__main__":
    main()
