"""What the terminal shows of a run: its columns, its categories, and the prompts that a claim needs."""

import re

import numpy as np
import pytest
from made_up import make_run
from matplotlib.figure import Figure

from mtpsim import MtpsimError, plot, write_report
from mtpsim.cli.report import FIGURE_NAMES
from mtpsim.cli.summary import print_summary
from mtpsim.report.figures.catalogue import FIGURES
from mtpsim.report.findings import findings
from mtpsim.report.overlay import Overlay
from mtpsim.report.tables.results import results_table
from mtpsim.results.intervals import interval, prompts_needed

NEW_WORDS = [f" w{number}" for number in range(99)]


def test_a_column_that_repeats_another_is_left_out():
    def headings(name, **options):
        return set(results_table(Overlay([make_run(name, **options)])).headings)

    assert headings("copying", depths=(2,)) - headings("new", depths=(1,), pieces=NEW_WORDS) == {
        "on new text",
        "new text 95%",
        "alpha",
    }


def test_a_mixed_workload_is_broken_down_by_category(capsys):
    run = make_run("mixed")
    print_summary(run, as_json=False)
    table = capsys.readouterr().out.partition("Acceptance length by category (depth 3, greedy)")[2]
    for row in run.rows[3].by_category:
        assert re.search(rf"^{row.category} +4 +{row.acceptance_length:.2f} \(", table, re.MULTILINE)
    print_summary(make_run("uniform", category="chat"), as_json=False)
    assert "by category" not in capsys.readouterr().out


def test_a_category_of_one_prompt_gets_no_row_and_no_finding():
    run = make_run("three", prompts=3)  # two of chat, and one of code
    axes = plot(run, "categories", ax=Figure().subplots())
    assert [label.get_text() for label in axes.get_yticklabels()] == ["chat"]
    table = (write_report(run, figures=[]) / "tables/table_categories.md").read_text()
    assert ("| chat |" in table, "| code |" in table, "1 of 2 categories" in table) == (True, False, True)
    assert not any("By category" in sentence for sentence in findings(Overlay([run])))
    with pytest.raises(MtpsimError, match="a category of several prompts"):
        plot(make_run("two", prompts=2), "categories")


@pytest.mark.parametrize("margin", [0.05, 0.2])
def test_so_many_prompts_give_the_margin_that_was_asked_for(margin):
    random = np.random.default_rng(0)
    rates = random.beta(6, 4, 5000)
    tokens = random.integers(30, 128, len(rates))
    rounds = np.ceil(tokens * (1 - rates) / (1 - rates**6))  # at depth 5
    truth = tokens.sum() / rounds.sum()

    def interval_of(count):
        return interval({str(at): (tokens[pick], rounds[pick]) for at, pick in enumerate(random.choice(5000, count))})

    needed = [prompts_needed(interval_of(48), 48, margin) for _ in range(60)]
    samples = [random.choice(5000, (100, count)) for count in needed]
    errors = np.concatenate([tokens[picks].sum(1) / rounds[picks].sum(1) - truth for picks in samples])
    assert np.mean(abs(errors) <= margin) == pytest.approx(0.95, abs=0.02)  # a pilot's own error costs about a point
    widths = [np.ptp(interval_of(int(np.median(needed)))) for _ in range(20)]
    assert np.mean(widths) == pytest.approx(2 * margin, rel=0.08)


def test_the_prompts_needed_are_printed_for_any_margin(cli, capsys):
    run = make_run("run", prompts=12)
    length, lead = run.rows[3].acceptance_length_ci95, run.figures.differences[2].difference_ci95

    def needed(ends, margin):
        return f"{int(float(f'{prompts_needed(ends, 12, margin):.2g}')):,}"

    print_summary(run, as_json=False)
    assert f"plus or minus 0.1 in acceptance length are about {needed(length, 0.1)} for mtp" in capsys.readouterr().out
    out = cli("report", "run", "--margin", 0.02, "--figures", "")[1]
    assert re.search(rf"^mtp +length .* 12 +{needed(length, 0.02)}$", out, re.MULTILINE)
    assert re.search(rf"^mtp +lead over lookup .* 12 +{needed(lead, 0.02)}$", out, re.MULTILINE)
    assert "cannot be told" in cli("report", make_run("few", prompts=5).folder, "--margin", 0.1, "--figures", "")[1]
    for margin in (0, -1, float("nan"), "wide"):
        with pytest.raises(MtpsimError, match="--margin is"):
            write_report(run, margin=margin)


def test_the_help_names_every_figure():
    assert FIGURE_NAMES.split(", ") == list(FIGURES)
