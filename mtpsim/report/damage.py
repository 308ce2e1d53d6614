"""What lossy rules gain and cost, in sentences."""

from collections.abc import Iterable, Iterator

from mtpsim.report.series import Result
from mtpsim.report.words import counted, describe_depths, describe_temperatures, ranged, sentences
from mtpsim.results.schema import Damage, known

MOST_DESCRIBED = 6  # the table of damage has all
MEANING = (
    "A forgiven token is a draft that the lossless rule refused. The gain is in acceptance length, over the same "
    "drafter under the lossless rule. The log-likelihood is the target's, in nats a token, less that of plain "
    "decoding's answers; a change either way is a departure from the target. "
    "Changes are paired over prompts."
)


def with_damage(results: Iterable[Result]) -> list[tuple[Result, Damage]]:
    """Those of runs with a lossy rule, which the lossless rows beside it have too."""
    return [(result, result.row.damage) for result in results if result.row.damage]


def describe_damage(results: Iterable[Result]) -> list[str]:
    """For the lossy results that gain most."""
    lossy = [(result, damage) for result, damage in with_damage(results) if result.row.lossy_rule]
    most = sorted(lossy, key=lambda pair: -(pair[1].acceptance_gain or 0))[:MOST_DESCRIBED]
    return [sentences(*_said_of(result, damage)) for result, damage in most]


def _said_of(result: Result, damage: Damage) -> Iterator[str]:
    row = result.row
    where = f"{describe_depths([result.named_depth])}, {describe_temperatures([result.temperature])}{result.at_batch}"
    share = ranged(damage.forgiven_share, damage.forgiven_share_ci95, "{:.1%}")
    yield f"With {result.drafter} ({where}), {share} of the tokens are drafts that the lossless rule refused."
    if not damage.forgiven_share:
        return
    if damage.acceptance_gain is not None:
        gain = ranged(damage.acceptance_gain, damage.acceptance_gain_ci95, "{:+.2f}")
        yield f"The acceptance length changes by {gain}."
    if row.looping_outputs and damage.acceptance_gain_without_loops is not None:
        yield (
            f"Its answers loop on {counted(row.looping_outputs, 'prompt')} and plain decoding's on "
            f"{damage.plain_looping_outputs}; without loops the change is {damage.acceptance_gain_without_loops:+.2f}."
        )
    if damage.log_likelihood_change is not None:
        change = ranged(damage.log_likelihood_change, damage.log_likelihood_change_ci95, "{:+.3f}")
        yield f"Against plain decoding, the log-likelihood changes by {change} nats a token."
    if row.same_as_plain is not None:
        yield f"It gives plain decoding's answer to {row.same_as_plain} of {counted(known(row.prompts), 'prompt')}."
    if damage.accuracy_change is not None:
        change = ranged(damage.accuracy_change, damage.accuracy_change_ci95, "{:+.1%}")
        yield (
            f"On {counted(damage.graded, 'graded prompt')} its accuracy is {damage.accuracy:.1%} against plain "
            f"decoding's {damage.plain_accuracy:.1%}, a change of {change}."
        )
    if damage.cut_off or damage.plain_cut_off:
        plain = "" if damage.plain_cut_off is None else f" and {damage.plain_cut_off} of plain decoding's"
        yield f"The limit cut off {damage.cut_off} of its graded answers{plain}; raise --max-new-tokens."
