"""Progress bars, on stderr."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(label: str, total: int, unit: str, shown: bool, done: int = 0) -> Any:
    # A log file gets an occasional update rather than ten a second.
    pace = {"mininterval": 0.2} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 600, "miniters": 1}
    style: dict[str, Any] = {
        "unit": f" {unit}",
        "unit_scale": total > 9999,
        "smoothing": 0,
        "dynamic_ncols": True,
        **pace,
    }
    return tqdm(desc=label, total=total, initial=done, disable=not shown, file=sys.stderr, **style)
