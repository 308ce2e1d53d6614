"""Is a published head read under the checkpoint convention that suits it best?"""

from collections.abc import Iterator

from mtpsim.checking.outcome import FAILED, PASSED, Outcome
from mtpsim.drafters.conventions import published_source
from mtpsim.drafters.trial import NEAR_CHANCE
from mtpsim.engine.drafter import BaseDrafter

NAME = "no other reading of its files does clearly better"


def check_conventions(drafter: BaseDrafter) -> Iterator[Outcome]:
    if (source := published_source(drafter)) is None:
        return
    (used, trial), *others = source.all_trials().items()
    if trial.fault:
        yield Outcome(NAME, drafter.name, FAILED, f"it is broken: {trial.fault}")
        return
    others.sort(key=lambda pair: -pair[1].length)
    lines = [f"{trial.length:.2f} as it is read" + (f", with {used.as_flags()}" if used.fields else "")]
    lines += [f"{other.length:.2f} with {convention.flags_against(used)}" for convention, other in others]
    detail = f"acceptance length on a short text: {'; '.join(lines)}"
    better = [convention for convention, other in others if other.beats(trial)]
    if better:
        flags = better[0].change_from(used).as_flags(" --head-option ")
        detail += f". The right reading is {f'--head-option {flags}' if flags else better[0].flags_against(used)}"
    elif trial.length < NEAR_CHANCE:
        detail += ". All are near chance, so it may be for another target"
    yield Outcome(NAME, drafter.name, FAILED if better else PASSED, detail)
