"""Is a published head read in the way that suits it best?"""

from collections.abc import Iterator

from mtpsim.checking.outcome import FAILED, PASSED, Outcome
from mtpsim.drafters.head import HeadDrafter
from mtpsim.drafters.published_head import as_flags
from mtpsim.drafters.trial import NEAR_CHANCE
from mtpsim.engine.drafter import BaseDrafter

NAME = "no other reading of its files does clearly better"


def check_readings(drafter: BaseDrafter) -> Iterator[Outcome]:
    if not isinstance(drafter, HeadDrafter) or not (readings := drafter.readings()):
        return
    (used, trial), others = readings[0], sorted(readings[1:], key=lambda pair: -pair[1].length)
    if trial.fault:
        yield Outcome(NAME, drafter.name, FAILED, f"it is broken: {trial.fault}")
        return
    changes = [
        ({key: value for key, value in reading.items() if used[key] != value}, other) for reading, other in others
    ]
    lines = [f"{trial.length:.2f} as it is read" + (f", with {as_flags(used)}" if used else "")]
    lines += [f"{other.length:.2f} with {as_flags(change)}" for change, other in changes]
    detail, status = f"acceptance length on a short text: {'; '.join(lines)}", PASSED
    if right := next((change for change, other in changes if other.beats(trial)), None):
        status, detail = FAILED, f"{detail}. The right reading is --head-option {as_flags(right, ' --head-option ')}"
    elif trial.length < NEAR_CHANCE:
        detail += ". All are near chance, so it may be for another target"
    yield Outcome(NAME, drafter.name, status, detail)
