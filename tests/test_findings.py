"""The committed figures of docs/findings.md follow from the committed counts."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from experiments.findings import claims_blocks, claims_figures, claims_variants, training_curve_figure

RESULTS = claims_figures.MEASURED.parent
MEASURED = json.loads((RESULTS / "measured.json").read_bytes())


def rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


@pytest.mark.parametrize("figures", [claims_figures, training_curve_figure], ids=["claims", "training_curve"])
def test_the_figures_redraw_without_training(tmp_path, figures):
    figures.draw(folder=tmp_path)
    committed = [path for path in figures.MEASURED.parent.iterdir() if path.stem != claims_blocks.RESULTS.stem]
    assert {path.name for path in committed} == {path.name for path in tmp_path.iterdir()} | {"measured.json"}
    for path in committed:
        assert path.suffix != ".csv" or rows(tmp_path / path.name) == rows(path)


def test_the_figure_of_block_drafters_redraws_without_training(monkeypatch):
    committed = claims_blocks.RESULTS
    monkeypatch.setattr(claims_blocks, "RESULTS", Path(shutil.copy(committed, ".")))
    claims_blocks.main()
    assert rows(Path("blocks.csv")) == rows(committed.with_suffix(".csv"))


def test_a_figure_pools_tokens_over_rounds():
    for row in rows(RESULTS / "cache.csv"):
        tokens, rounds, *_ = map(sum, zip(*MEASURED["counts"]["greedy"][row["head"]], strict=True))
        assert float(row["acceptance_length"]) == pytest.approx(tokens / rounds, abs=5e-4)


def test_new_text_comes_from_its_own_counts_or_else_from_the_answers_that_copy_little():
    figures = claims_figures.Figures

    def new_length(counts):
        measured = {"counts": {"greedy": {"lookup": counts}}, "prompt_tokens": [9] * 3}
        head = ("greedy", "lookup")
        return figures(measured | {"copied_tokens": {"greedy": [2, 30, None]}}).row("", head, head)["new_length"]

    assert new_length([[20, 10, 0], [40, 8, 0], [9, 9, 0]]) == 2
    assert new_length([[20, 10, 0, 18, 9], [40, 8, 0, 9, 2], [9, 9, 0, 9, 9]]) == 1.8


def test_the_shipped_heads_are_the_training_curves_last_stage():
    """The curve takes its copied shares from them, and its extrapolation sets out from their length on new text."""
    shipped = json.loads(training_curve_figure.SHIPPED.read_bytes())
    last = json.loads(training_curve_figure.MEASURED.read_bytes())["stages"][-1]
    for head, sets in last["counts"].items():
        for name, counts in sets.items():
            tokens, rounds, *_ = map(sum, zip(*counts, strict=True))
            assert shipped[name]["drafters"][head]["acceptance_length"] == pytest.approx(tokens / rounds, abs=0.005)


def test_the_variants_had_the_same_text_and_budget():
    from_nothing = [name for name, own in claims_variants.VARIANTS.items() if "tokens" not in own]
    for names in (from_nothing, claims_variants.CONTINUED):
        assert len({(MEASURED["heads"][name]["text"], MEASURED["heads"][name]["tokens"]) for name in names}) == 1


@pytest.mark.parametrize(("lengths", "gain", "further"), [((1, 3, 2, 4), 0.8, 0.6), ((4, 2, 3, 1), -0.8, None)])
def test_the_training_curve_is_carried_on_by_a_line_through_every_stage(lengths, gain, further):
    stages = [
        {"corpus_tokens": 2**power, "counts": {"mtp": {"spec-bench": [[10 * length, 10], [7, 7], [20 * length, 20]]}}}
        for power, length in enumerate(lengths)
    ]
    measured = {"categories": {"spec-bench": ["summarization", "qa", "summarization"]}, "stages": stages}
    curve = training_curve_figure.Curve(measured, "mtp", "summaries")
    assert [row["acceptance_length"] for row in curve.rows()] == list(lengths)
    found = curve.extrapolation(new_text_length=lengths[-1])
    assert (found["prompts"], found["low"], found["doublings_to_claimed"]) == (2, gain, further)
