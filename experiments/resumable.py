"""Steps of an experiment that are not done again after a kill."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mtpsim.files import write_json


def once(path: Path, work: Callable[[], Any]) -> Any:
    if not path.exists():
        write_json(path, work())
    return json.loads(path.read_bytes())
