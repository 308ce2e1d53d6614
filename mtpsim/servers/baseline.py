"""A saved run of a server without a drafter, as another run's baseline."""

import os
from collections.abc import Mapping, Sequence

import msgspec

from mtpsim.errors import MtpsimError
from mtpsim.files import digest
from mtpsim.results.run import OUTPUTS, Run, damaged, load_run
from mtpsim.results.schema import Row, ServedAbout, ServedSummary
from mtpsim.servers.identity import Identity
from mtpsim.servers.load import Level
from mtpsim.servers.replies import Reply
from mtpsim.servers.summary import Measured, without_text
from mtpsim.settings import PLAIN


def identity_in(run: Run, role: str = "server") -> Identity:
    """Release 0.2 recorded only the engine, its version and the model's name."""
    assert isinstance(run.setup, ServedAbout)
    assert isinstance(run.figures, ServedSummary)
    request = run.setup.request
    usual = {"engine": request.source, "version": request.version, "model": request.model.name}
    try:
        return msgspec.convert(run.figures.servers.get(role, usual), Identity)
    except msgspec.ValidationError as error:
        raise damaged(run.folder, error) from error


class SavedBaseline:
    def __init__(self, folder: str | os.PathLike[str], asked: Row, levels: Sequence[int]) -> None:
        """`asked` has the prompts and settings that it must share."""
        self.name = str(folder)
        if not os.path.exists(os.path.expanduser(folder)):
            raise MtpsimError(
                f"the baseline {folder} does not exist; give a run's folder, or an address like http://localhost:8001"
            )
        run = load_run(folder)
        request = run.about["request"]
        if not run.served or request["drafter"] != PLAIN or not (run.folder / OUTPUTS).is_file():
            raise MtpsimError(
                f"{folder} is no whole run of `mtpsim measure --drafter plain`; give one, or a server's address"
            )
        load = {row.concurrency: row for row in run.load}
        differing = [key for key in asked if digest(asked[key]) != digest(request[key])]
        if not load.keys() >= set(levels):
            differing.append("concurrency")
        if differing:
            raise MtpsimError(
                f"{folder} was measured with other {differing[0]}; give the same flags, or measure it again"
            )
        self.identity = identity_in(run)
        try:
            replies = without_text(msgspec.convert(line, Reply) for line in run.read_requests())
        except msgspec.ValidationError as error:
            raise damaged(run.folder, error) from error
        self.measured = {
            level: Measured(
                msgspec.convert(load[level], Level, from_attributes=True),
                [reply for reply in replies if reply.concurrency == level],
            )
            for level in levels
        }

    def require_same_requests(self, schedule: Mapping[int, Sequence[int]]) -> None:
        for level, indices in schedule.items():
            if sorted(indices) != sorted(reply.prompt_index for reply in self.measured[level].replies):
                raise MtpsimError(
                    f"at concurrency {level}, {self.name} holds other requests than this server can be sent; "
                    "give the baseline's address, and restart a server whose drafter remembers"
                )
