"""What a user meets before any work starts: --help, and a mistyped keyword."""

import inspect
import re

import pytest
import typer

import mtpsim
from mtpsim.cli.main import JOBS, app

COMMANDS = typer.main.get_command(app).commands
FUNCTIONS = [name for name in mtpsim.__all__ if name.islower() or name == "Model"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_mistyped_keyword_is_answered_with_the_nearest_one(name):
    function = getattr(mtpsim, name)
    keyword = max(inspect.signature(function).parameters, key=len)
    with pytest.raises(mtpsim.MtpsimError, match=f"^{name} takes no {keyword}x; give {keyword}$"):
        function(**{f"{keyword}x": 1})


def test_a_keyword_that_is_like_none_is_answered_with_all():
    with pytest.raises(mtpsim.MtpsimError, match="takes no zzz; choose from head, out, format, model"):
        mtpsim.export("a", "b", zzz=1)


def test_help_lists_each_command_under_its_job(cli):
    in_order = [word for job, commands in JOBS.items() for word in (job, *commands)]
    assert re.search(".* ".join(in_order), cli("--help")[1], re.DOTALL)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_help_and_a_long_list_of_flags_is_grouped(name):
    flags = [flag for flag in COMMANDS[name].params if flag.param_type_name == "option"]
    assert all(flag.help for flag in flags)
    ungrouped = [flag.name for flag in flags if not flag.rich_help_panel]
    assert len(ungrouped) <= 6
