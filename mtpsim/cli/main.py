"""The `mtpsim` program. Whatever the user can fix ends here as one line on stderr."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from mtpsim import __version__
from mtpsim.cli.bench import bench
from mtpsim.cli.cache import cache
from mtpsim.cli.check import check
from mtpsim.cli.export import export
from mtpsim.cli.generate import generate
from mtpsim.cli.importing import import_log
from mtpsim.cli.measure import measure
from mtpsim.cli.project import project
from mtpsim.cli.report import report
from mtpsim.cli.runs import compare, sweep
from mtpsim.cli.score import score
from mtpsim.cli.theory import theory
from mtpsim.cli.train import train
from mtpsim.errors import MtpsimError, is_out_of_memory, printable

JOBS: dict[str, dict[str, Callable[..., None]]] = {
    "Measure drafters on this machine": {"compare": compare, "sweep": sweep, "generate": generate},
    "Measure from your logs or your server": {"score": score, "measure": measure, "import": import_log},
    "Draw and predict, without a model": {"report": report, "project": project, "theory": theory},
    "Make a head": {"train": train, "export": export},
    "Check and maintain": {"check": check, "bench": bench, "cache": cache},
}


class _BareSwitches(TyperCommand):
    """typer's help would show a switch as if it took a <bool>."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Program(TyperGroup, _BareSwitches):
    pass


app = typer.Typer(cls=_Program, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")
for job, commands in JOBS.items():
    for name, command in commands.items():
        app.command(name, cls=_BareSwitches, rich_help_panel=job)(command)


@app.callback(invoke_without_command=True)
def _overview(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Measure speculative decoding with a multi-token-prediction head and its baselines.

    Start with `mtpsim compare`. `mtpsim COMMAND --help` lists a command's flags.
    """
    if version or context.invoked_subcommand is None:
        print(f"mtpsim {__version__}" if version else context.get_help())
        raise typer.Exit


def _fail(message: str, status: int = 1) -> NoReturn:
    print("error: " + printable(message), file=sys.stderr)
    sys.exit(status)


def main(arguments: list[str] | None = None) -> None:
    # Other libraries' advice would bury a one-line error.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # Importing torch and transformers makes many lasting objects, and each full collection walks them all.
    gc.set_threshold(*gc.get_threshold()[:2], 500)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack characters that a model writes
        sys.stdout.reconfigure(errors="replace")
    try:
        status = app(arguments, prog_name="mtpsim", standalone_mode=False)
    except MtpsimError as error:
        _fail(str(error))
    except typer.TyperException as error:
        _fail(f"{error.format_message().rstrip('.')}; see --help", 2)
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        _fail(f"{error.strerror or error}{where}; fix that and run the same command")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        _fail("out of memory; close other programs, or choose a smaller model or fewer --max-new-tokens")
    sys.exit(status or 0)
