import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import make_run, output
from msgspec import structs

from mtpsim import MtpsimError, load_run, theory
from mtpsim.report.overlay import Overlay
from mtpsim.report.predictions import departures
from mtpsim.results.alpha import alpha_from_positions
from mtpsim.results.metrics import summarise
from mtpsim.settings import Settings


@given(st.floats(0, 0.99), st.integers(1, 32), st.floats(0, 1), st.floats(0, 1))
def test_it_is_the_closed_form_and_can_be_turned_round(alpha, depth, draft_cost, verify_cost):
    (row,) = theory(alpha, depths=depth, draft_cost=draft_cost, verify_cost=verify_cost)["results"]
    length = (1 - alpha ** (depth + 1)) / (1 - alpha)
    assert row == pytest.approx(
        {"depth": depth, "acceptance_length": length, "speedup": length / (1 + depth * (draft_cost + verify_cost))}
    )
    assert theory(acceptance_length=row["acceptance_length"], at_depth=depth)["alpha"] == pytest.approx(alpha, abs=1e-9)


def test_the_command_needs_nothing_heavy():
    program = "import sys; sys.modules.update(torch=None, numpy=None, matplotlib=None); import mtpsim.__main__"
    flags = "theory", "--alpha", "0.75", "--draft-cost", "0.1", "--json"
    answer = json.loads(subprocess.check_output([sys.executable, "-c", program, *flags]))
    assert (answer["format"], answer["best_depth"], len(answer["results"])) == (1, 5, 16)
    assert answer["results"][4]["speedup"] == pytest.approx(2.192, abs=5e-4)


def test_the_alpha_that_a_length_takes_and_the_charts(cli):
    status, out, _ = cli("theory", "--acceptance-length", 4.5, "--at-depth", 5, "--out", "charts")
    assert (status, "takes an alpha of 0.883" in out, "A deeper one would be faster" in out) == (0, True, True)
    assert len(list(Path("charts").glob("theory_*.pdf"))) == 3
    assert theory(1, depths=3)["results"][0]["acceptance_length"] == 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "give either"),
        ("--acceptance-length 3", "--at-depth"),
        ("--alpha 80", "from 0 to 1"),
        ("--alpha nan", "from 0 to 1"),
        ("--alpha 0.5 --draft-cost -1", "--draft-cost"),
        ("--alpha 0.5 --depths 1-99999", "to 256"),
        ("--acceptance-length 7 --at-depth 5", "from 1 to 6"),
    ],
)
def test_bad_input_gets_one_line(cli, flags, cause):
    status, out, err = cli("theory", *flags.split())
    assert (status, out, err.count("\n"), cause in err) == (1, "", 1, True)


def test_alpha_counts_only_the_drafts_that_were_tested():
    (row,) = summarise([output([3, 0, 1, 2])], Settings(max_new_tokens=40)).results
    assert (row.acceptance_rate, row.alpha) == (0.5, 6 / 9)
    assert alpha_from_positions(row.position_acceptance, row.acceptance_rate) == pytest.approx(6 / 9)
    assert alpha_from_positions(row.position_acceptance, 0.6) is None  # some rounds drafted less


def test_the_report_says_where_a_measurement_leaves_the_theory():
    steady = make_run("run", {"mtp": 0.7}, prompts=60)
    assert [row["alpha"] for row in steady.results[1:]] == pytest.approx([0.7] * 3, abs=0.03)
    (sentence,) = departures(Overlay([steady]).by_depth)
    assert "predicts its length at every depth" in sentence
    real = load_run(Path(__file__).parent.parent / "experiments/acceptance/results/spec-bench")
    (sentence,) = departures(Overlay([real], drafters=["lookup"]).by_depth)
    assert sentence.endswith("below the prediction from depth 1: many rounds draft less than the full depth.")
    results = Overlay([real], drafters=["lookup"]).by_depth
    # As in a run of 0.1, which gets the alpha that its length implies.
    (sentence,) = departures(replace(result, row=structs.replace(result.row, alpha=None)) for result in results)
    assert "where it has 1.58. The measurement lies above the prediction from depth 2" in sentence


def test_a_number_too_large_for_a_float_is_refused_like_any_other():
    with pytest.raises(MtpsimError, match="from 0 to 1"):
        theory(10**400)
