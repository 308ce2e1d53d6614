"""Runs in one report: which are ranked, which are paired, and what their captions repeat."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from made_up import MACHINE, make_run, with_rows
from msgspec import structs

from mtpsim import load_run, write_report
from mtpsim.report.captions import describe
from mtpsim.report.findings import findings
from mtpsim.report.opening import key_findings
from mtpsim.report.overlay import Overlay

SERVED = Path(__file__).parent / "stored/served-1"


def changed(run, machine=MACHINE, **parts):
    """As if these parts of its request had been otherwise."""
    request = run.about["request"]
    request = request | {name: request[name] | part for name, part in parts.items()}
    return replace(run, about=run.about | {"request": request, "machine": machine})


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"prompts": {"digest": "other"}}, "prompts"),
        ({"model": {"weights": "other"}}, "model"),
        ({"model": {"dtype": "int8"}}, "precision"),
        ({"model": {"config": {"rope_theta": 5}}}, "config"),
        ({"settings": {"max_new_tokens": 400}}, "settings"),
        ({"settings": {"system": "Be brief."}}, "settings"),
        ({"machine": MACHINE | {"threads": 64}}, "hardware"),
    ],
)
def test_drafters_are_ranked_only_under_the_same_conditions(change, word):
    first = make_run("first", {"mtp": 0.7, "lookup": 0.2}, depths=(3,))
    second = make_run("second", {"eagle": 0.5}, depths=(3,))
    assert "more than eagle (b)" in key_findings(Overlay([first, second], ["a", "b"]))[0]
    why, ours, theirs, *_ = key_findings(Overlay([first, changed(second, **change)], ["a", "b"]))
    assert why == f"The runs differ in their {word}, so drafters are not ranked across runs."
    assert ("more than lookup (a)" in ours, "Next is lookup (a)" in ours, "eagle" in ours) == (True, True, False)
    assert ("eagle (b) emits" in theirs, "(a)" in theirs) == (True, False)


def test_every_one_of_many_unlike_runs_is_among_the_five_findings():
    runs = [make_run(f"run{at}", {"mtp": 0.5}, depths=(2,), prompts=2, model=f"m{at}") for at in range(6)]
    opening = key_findings(Overlay(runs))
    assert len(opening) == 5
    assert all(f"mtp (m{at}) emits" in " ".join(opening) for at in range(6))


@pytest.mark.parametrize(
    ("change", "is_paired"),
    [({}, True), ({"model": {"name": "org/small"}}, False), ({"settings": {"top_k": 3}}, False)],
)
def test_servers_are_paired_only_on_the_same_model_and_settings(change, is_paired):
    other = changed(load_run(shutil.copytree(SERVED, Path("other"))), machine=None, **change)
    said = findings(Overlay([load_run(SERVED), other], ["a", "b"]))
    assert any(" leads " in sentence for sentence in said) == is_paired


def test_two_precisions_are_paired_prompt_by_prompt():
    """Prompts differ widely, and a precision changes each a little, so only pairing can tell the change."""
    chances = np.linspace(0.2, 0.9, 24)
    exact = make_run("exact", {"mtp": chances}, depths=(4,), prompts=24, replayed=False)
    narrow = make_run("narrow", {"mtp": chances - 0.05}, depths=(4,), prompts=24, replayed=False)
    narrow = changed(narrow, model={"dtype": "int4"})
    ((_, _, length, speedup, _),) = Overlay([exact, narrow]).precision_pairs
    before, after = exact.rows[1], narrow.rows[1]
    assert before.acceptance_length_ci95[0] < after.acceptance_length_ci95[1]
    assert (length.within_noise, speedup.within_noise) == (False, False)

    tokens = np.array([[len(one.token_ids) - 1 for one in run.outputs if one.depth] for run in (exact, narrow)])
    changes = (tokens[1] - tokens[0]) / 15  # every answer has 15 rounds, and a round takes 1.4 plain steps
    reach = 2.069 * changes.std(ddof=1) / 24**0.5  # Student's t
    ends = changes.mean() + reach * np.array([-1, 1])
    assert (length.value, speedup.value) == pytest.approx((changes.mean(), changes.mean() / 1.4))
    assert length.interval == pytest.approx(ends, abs=0.15 * reach)  # a bootstrap follows their skew
    assert speedup.interval == pytest.approx(np.array(length.interval) / 1.4)

    folder = write_report([exact, narrow], "report", figures=[])
    assert f"| float32 to int4 | mtp | 4 | {length.value:+.2f} (" in (folder / "tables/table_precisions.md").read_text()
    assert "From float32 to int4, the acceptance length of mtp" in key_findings(Overlay([exact, narrow]))[0]


def test_the_opening_has_the_best_paired_drafter_and_says_a_shared_warning_once():
    exact = make_run("exact", {"draft": 0.9, "mtp": 0.6, "lookup": 0.2}, depths=(2,), loops=True)
    narrow = changed(make_run("narrow", depths=(2,), loops=True), model={"dtype": "int8"})
    opening = key_findings(Overlay([exact, narrow]))
    assert ("length of mtp" in opening[0], "length of lookup" in opening[0]) == (True, False)
    assert opening[-1].count("8 of 8 outputs loop") == 1


def test_the_scatter_of_each_runs_timings_widens_the_change_in_speedup():
    def scattered(name, reach):
        run = make_run(name, {"mtp": 0.0}, depths=(2,))  # all prompts are alike, so the interval is the timings'
        speedup = run.rows[1].speedup
        return with_rows(
            run, [run.rows[0], structs.replace(run.rows[1], speedup_ci95=[speedup - reach, speedup + reach])]
        )

    (pair,) = Overlay([scattered("a", 0.3), changed(scattered("b", 0.4), model={"dtype": "int8"})]).precision_pairs
    assert pair.speedup.interval == pytest.approx([-0.5, 0.5])
    assert pair.same_answers == 8


def test_precisions_are_not_paired_across_prompts_or_models_nor_speeds_across_machines():
    exact, narrow = make_run("exact", depths=(2,)), changed(make_run("narrow", depths=(2,)), model={"dtype": "int8"})
    for change in ({"prompts": {"digest": "other"}}, {"model": {"weights": "other"}}, {"settings": {"top_k": 5}}):
        assert Overlay([exact, changed(narrow, **change)]).precision_pairs == []
    pairs = Overlay([exact, changed(narrow, machine=MACHINE | {"threads": 64})]).precision_pairs
    assert [(pair.length.value, pair.speedup) for pair in pairs] == [(0, None)] * 2


@pytest.mark.parametrize(
    ("model", "is_paired"),
    [
        ({"name": "files/Tiny-Q4_K_M.gguf"}, True),
        ({"name": "files/model.gguf", "original_weights": "w"}, True),
        ({"name": "files/tiny-tuned-Q4_K_M.gguf"}, False),
        ({"weights": "w"}, False),  # the same weights, under an edited config
    ],
)
def test_a_gguf_file_is_paired_with_the_model_that_it_was_made_from(model, is_paired):
    exact = changed(make_run("exact", depths=(2,), prompts=2), model={"weights": "w"})
    narrow = changed(exact, model={"dtype": "Q4_K_M in int8", "weights": "rounded", "config": {"a": 1}} | model)
    names = {pair.name for pair in Overlay([exact, narrow], ["float32", "mine"]).precision_pairs}
    assert names == ({"float32 to Q4_K_M in int8 (mine)"} if is_paired else set())


def test_a_caption_says_what_runs_share_once_and_names_no_file():
    pieces = [f" w{number}" for number in range(99)]
    small = make_run("small", depths=(2,), pieces=pieces)
    big = make_run("big", depths=(2,), pieces=pieces, model="org/big.gguf", replayed=False)
    assert describe(Overlay([small, big], ["S", "B"]).results, timed=True) == [
        "All runs: 8 prompts of questions, up to 40 new tokens, greedy, depth 2",
        "S: tiny",
        "B: big",
        "Speed measured or estimated from passes timed on Abacus (AVX2, 2 threads) with mtpsim's CPU kernels",
    ]
    elsewhere = changed(big, machine=MACHINE | {"processor": "Slide rule"})
    assert [line.partition(" (")[0] for line in describe(Overlay([small, elsewhere]).results, timed=True)[1:]] == [
        "Speed for tiny estimated from passes timed on Abacus",
        "Speed for big measured on Slide rule",
    ]
