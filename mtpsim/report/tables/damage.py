"""What lossy rules gain and cost, as tables."""

from collections.abc import Callable, Sequence

from mtpsim.report.damage import MEANING, with_damage
from mtpsim.report.markup import Table
from mtpsim.report.overlay import Overlay
from mtpsim.report.series import Result
from mtpsim.report.tables.columns import Column, caption, naming_columns, table_of
from mtpsim.report.words import figure, ranged
from mtpsim.results.schema import Damage

GRADING = (
    "The share of right answers, on the prompts whose rows give one. An answer that the limit cut off is right only "
    "if it had already stated its result. The change is paired over prompts. Brackets hold 95% intervals."
)


def damage_tables(overlay: Overlay) -> list[Table]:
    """None without a lossy rule. The lossless rows show how far sampling alone moves each figure."""
    damages = dict(with_damage(overlay.results))

    def of(cell: Callable[[Damage], str]) -> Column:
        return lambda result: cell(damages[result])

    def table(name: str, title: str, note: str, results: Sequence[Result], columns: dict[str, Column]) -> Table:
        return table_of(
            name, title, caption(note, results), results, naming_columns(results, always_depth=False) | columns
        )

    damage_columns: dict[str, Column] = {
        "length gained": of(lambda own: ranged(own.acceptance_gain, own.acceptance_gain_ci95, "{:+.2f}")),
        "tokens forgiven": of(lambda own: ranged(own.forgiven_share, own.forgiven_share_ci95, "{:.1%}")),
        "log-likelihood change": of(
            lambda own: ranged(own.log_likelihood_change, own.log_likelihood_change_ci95, "{:+.3f}")
        ),
        "same as plain": lambda result: figure(result.row.same_as_plain, f"{{}} of {result.row.prompts}"),
    }
    if any(result.row.looping_outputs for result in damages):
        damage_columns |= {
            "loops": lambda result: str(result.row.looping_outputs),
            "plain loops": of(lambda own: figure(own.plain_looping_outputs, "{}")),
            "gained without loops": of(lambda own: figure(own.acceptance_gain_without_loops, "{:+.2f}")),
        }
    accuracy_columns: dict[str, Column] = {
        "graded": of(lambda own: str(own.graded)),
        "accuracy": of(lambda own: ranged(own.accuracy, own.accuracy_ci95, "{:.1%}")),
        "plain accuracy": of(lambda own: ranged(own.plain_accuracy, own.plain_accuracy_ci95, "{:.1%}")),
        "change": of(lambda own: ranged(own.accuracy_change, own.accuracy_change_ci95, "{:+.1%}")),
        "cut off": of(lambda own: figure(own.cut_off, "{}")),
        "plain cut off": of(lambda own: figure(own.plain_cut_off, "{}")),
    }
    graded = [result for result, damage in damages.items() if damage.graded]
    tables = [
        table(
            "damage",
            "The price of lossy rules",
            f"{MEANING} Brackets hold 95% intervals.",
            list(damages),
            damage_columns,
        ),
        table("accuracy", "Accuracy under lossy rules", GRADING, graded, accuracy_columns),
    ]
    return [one for one in tables if one.rows]
