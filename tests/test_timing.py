"""Speed figures on made-up clocks: what noise, load and impossible timings do to them."""

import json
from collections import namedtuple
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from made_up import make_run, output

from mtpsim import compare, generate, sweep, write_report
from mtpsim.cache import files_of
from mtpsim.cli.summary import print_summary
from mtpsim.policy import DraftPolicy
from mtpsim.report.overlay import Overlay
from mtpsim.results.metrics import summarise
from mtpsim.results.records import Combination, Work
from mtpsim.running.plan import Plan
from mtpsim.settings import Settings
from mtpsim.targets.cpu.runner import TunedRunner
from mtpsim.timing import load
from mtpsim.timing.costs import Costs, Timing, mean_costs
from mtpsim.timing.load import LoadMeter

pytestmark = pytest.mark.usefixtures("no_charts")

PROMPTS = ["abab", "the cat", "1, 2", "zzz"]
SETTINGS = Settings(max_new_tokens=9)
REAL_CONTENTION = LoadMeter.contention


class Machine:
    """Only a pass of the model moves its clock: by `cost(rows)`, which is at first 10 and 1 for each row."""

    def __init__(self):
        self.now, self.passes, self.contention, self.cost = 0.0, 0, lambda: 0.0, lambda rows: 10 + rows


@pytest.fixture
def machine(model, monkeypatch):
    made, real = Machine(), TunedRunner.forward_batch

    def forward_batch(self, feeds):
        made.now += made.cost(sum(len(feed.tokens) for feed in feeds))
        made.passes += 1
        return real(self, feeds)

    def clock():
        made.now += 1e-9
        return made.now

    monkeypatch.setattr(TunedRunner, "forward_batch", forward_batch)
    monkeypatch.setattr(model, "clock", clock)
    monkeypatch.setattr(LoadMeter, "contention", lambda _: made.contention())
    monkeypatch.setattr("mtpsim.running.live.LEAST_SECONDS_TO_JUDGE", 0.1)
    return made


def timed_passes(run):
    return json.loads((run.folder / "costs.json").read_text())["costs"]["passes"]


def test_an_estimate_equals_the_measurement_on_a_steady_machine(model, machine):
    options = {"model": model, "draft_model": model, "depths": "1,3", "max_new_tokens": 20}
    estimated, measured = (
        [row["speedup"] for row in sweep(["lookup", "draft"], PROMPTS, live=live, **options).results]
        for live in (False, True)
    )
    assert estimated[:3] == pytest.approx(measured[:3], rel=1e-5)
    assert estimated[3:] == pytest.approx(measured[3:], rel=0.05)  # it catches up on a draft that it has not run


@pytest.mark.parametrize("live", [False, True])
def test_a_requests_speedup_counts_the_targets_prefill_and_the_drafters(model, machine, live):
    prompts = ["the cat sat on the mat " * 3, "1, 2, 3, " * 4]
    options = {"model": model, "draft_model": model, "depths": 3, "max_new_tokens": 20}
    run = sweep(["lookup", "draft"], prompts, live=live, **options)
    prefill = sum(machine.cost(output.prompt_tokens) for output in run.outputs if not output.depth)
    seconds = [row["tokens"] / row["tokens_per_second"] for row in run.results]
    expected = [
        (prefill + seconds[0]) / (readers * prefill + own) for readers, own in zip((1, 1, 2), seconds, strict=True)
    ]
    # An estimate scales a drafter's whole prefill by the prompt's length, though a part of it is fixed.
    assert [row["request_speedup"] for row in run.results] == pytest.approx(expected, rel=1e-5 if live else 0.01)
    low, high = run.results[2]["request_speedup_ci95"]
    assert low < run.results[2]["request_speedup"] < high


@pytest.mark.parametrize(("prefill", "is_shown"), [(0.5, False), (200.0, True)])
def test_a_requests_speedup_is_shown_where_it_differs_by_a_tenth(capsys, prefill, is_shown):
    run = make_run("run", replayed=False, first_token_seconds=prefill)
    print_summary(run, as_json=False)
    folder = write_report(run, formats="svg", figures="speedup,headline")
    names = (
        "captions/speedup.txt",
        "captions/headline.txt",
        "tables/table_results.md",
        "tables/table_best_depths.md",
        "report.html",
    )
    texts = [capsys.readouterr().out, *((folder / name).read_text(encoding="utf-8") for name in names)]
    best = max(run.results, key=lambda row: row["speedup"])
    said = f"speedup is {best['request_speedup']:.2f}x for mtp (depth {best['depth']})"
    assert [said in text for text in texts] == [is_shown] * len(texts)
    assert ("| request speedup |" in texts[3]) == is_shown


def test_a_shorter_sampled_answer_is_no_speedup():
    plain = output([0] * 50, "plain", 0, first_token_seconds=10.0, replayed=False)
    shorter = replace(output([0] * 5, "plain", 0, first_token_seconds=10.0, replayed=False), drafter="mtp", depth=1)
    assert summarise([plain, shorter], SETTINGS).results[1].request_speedup == pytest.approx(1)


def test_a_speedup_above_the_acceptance_length_is_shown_as_it_was_timed():
    outputs = []
    for index in range(3):
        plain = output([0] * 20, "plain", 0, index, replayed=False)
        slow = [replace(latest, verify_seconds=3.3) for latest in plain.rounds]
        outputs += [replace(plain, rounds=slow), output([1] * 10, "mtp", 1, index, replayed=False)]
    row = summarise(outputs, SETTINGS).results[1]
    assert (row.acceptance_length, row.speedup_noisy) == (2, True)
    assert [row.speedup, *row.speedup_ci95] == pytest.approx([6, 6, 6])


def test_a_replays_timing_is_spread_over_its_prompts(model, machine, monkeypatch):
    saved = []
    monkeypatch.setattr(
        "mtpsim.running.plan.Plan.outputs", lambda *given, real=Plan.outputs: saved.append(1) or real(*given)
    )
    machine.cost = lambda rows: 10 + len(saved)
    assert 11.5 < timed_passes(sweep(["lookup"], PROMPTS, model=model, depths=1, max_new_tokens=6))[0] < 13.5


def test_costs_that_cannot_be_are_timed_again(model, machine):
    machine.cost = lambda rows: 30 if rows == 1 and machine.passes < 24 else 10 + rows
    run = sweep(["lookup"], PROMPTS[:1], model=model, depths=2, max_new_tokens=6)
    assert (timed_passes(run), run.summary["timing"]["noisy"]) == (pytest.approx([11, 12, 13]), False)


def test_if_they_stay_so_they_are_neither_shown_nor_kept(cli, model, machine, caplog):
    machine.cost = lambda rows: 30 if rows == 1 else 10
    run = sweep(["lookup"], PROMPTS, model=model, depths="1,2,auto", max_new_tokens=12)
    assert timed_passes(run) == sorted(timed_passes(run))
    assert all(row["speedup_noisy"] and row["speedup"] <= row["acceptance_length"] for row in run.results)
    assert (files_of("costs"), "too noisy to time lookup" in caplog.text) == ({}, True)


@pytest.mark.parametrize("live", [False, True])
def test_a_machine_that_stays_busy_is_named_in_the_run_and_the_table(model, machine, capsys, live):
    machine.contention = lambda: 0.5
    run = sweep(["lookup"], PROMPTS, model=model, depths=2, max_new_tokens=6, live=live)
    assert run.summary["timing"] == {"contention": 0.5, "noisy": True}
    print_summary(run, as_json=False)
    assert "stayed too noisy" in capsys.readouterr().out
    assert "(noisy)" in (write_report(run, formats="svg") / "tables/table_results.md").read_text(encoding="utf-8")
    generate("abab", "lookup", model=model, fastest=True, max_new_tokens=4)
    assert not files_of("costs")


@pytest.mark.parametrize("is_seen", [False, True])
def test_a_prompt_that_was_disturbed_live_is_decoded_again(model, machine, is_seen):
    """A stall falls on plain decoding, or other processes are seen to run while the drafter decodes."""
    options = {"model": model, "draft_model": model, "max_new_tokens": 20}
    steady, first = compare(["draft"], PROMPTS[:1], **options).results[1]["speedup"], machine.passes
    stalled = range(first + 32, first + 40) if is_seen else range(first + 10, first + 20)
    machine.cost = lambda rows: 900 if machine.passes in stalled else 10 + rows
    machine.contention = lambda: 0.6 if is_seen and first + 40 <= machine.passes < first + 55 else 0.0
    run = compare(["draft"], PROMPTS[:1], **options)
    assert (run.results[1]["speedup"], run.summary["timing"]["noisy"]) == (pytest.approx(steady), False)


@pytest.mark.parametrize(("cores", "others", "contention"), [(2, 0, 0), (2, 100, 0.5), (8, 100, 0), (8, 700, 0.5)])
def test_contention_is_what_others_take_of_our_threads_cores(monkeypatch, cores, others, contention):
    now, times = [0], namedtuple("Times", "user idle")
    monkeypatch.setattr(load.psutil.Process, "cpu_affinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(load.psutil, "cpu_times", lambda percpu: [times(now[0] * (100 + others) / cores, 0)] * cores)
    monkeypatch.setattr(
        load, "time", SimpleNamespace(perf_counter=lambda: 100 * now[0], process_time=lambda: 100 * now[0])
    )
    monkeypatch.setattr(load.torch, "get_num_threads", lambda: 2)
    meter, now[0] = LoadMeter(), 1
    assert REAL_CONTENTION(meter) == pytest.approx(contention, abs=0.01)


def timed_outputs(rng, prompts, depths=(3,)):
    """Rounds cost 1 and 0.1 a draft, each prompt's scattered by a tenth. Half of the drafts are right."""

    def scattered(made):
        factor = rng.normal(1, 0.1)
        return replace(
            made,
            rounds=[
                replace(latest, verify_seconds=factor, draft_seconds=0.1 * made.depth * factor)
                for latest in made.rounds
            ],
        )

    for index in range(prompts):
        right = rng.geometric(0.5, 20) - 1
        yield scattered(output([0] * 30, "plain", 0, index))
        yield from (scattered(output(np.minimum(right, depth).tolist(), "mtp", depth, index)) for depth in depths)


def test_the_speedups_interval_holds_the_truth_about_95_times_in_100():
    rng = np.random.default_rng(0)
    ends = np.array([summarise(timed_outputs(rng, 12), SETTINGS).results[1].speedup_ci95 for _ in range(200)])
    assert 0.9 <= np.mean((ends[:, 0] <= 1.875 / 1.3) & (ends[:, 1] >= 1.875 / 1.3)) <= 0.99


def test_an_estimates_interval_widens_with_the_scatter_of_its_timings():
    def width(scatter):
        laps = [
            Costs(9, [1, 1, 1, 1.3 * np.random.default_rng(lap).normal(1, scatter)], {"greedy": 0}, {})
            for lap in range(9)
        ]
        timing = Timing(mean_costs(laps), laps)
        outputs = [
            timing.priced(output([depth] * 9, name, depth, index))
            for index in range(8)
            for name, depth in (("plain", 0), ("mtp", 3))
        ]
        return np.ptp(summarise(outputs, SETTINGS, [timing]).results[1].speedup_ci95)

    assert width(0) == pytest.approx(0, abs=1e-9)
    assert 0.05 < width(0.03) < width(0.1)


def test_the_best_depth_names_those_within_noise_of_it():
    (best,) = summarise(timed_outputs(np.random.default_rng(0), 30, (2, 3, 12)), SETTINGS).best_depths
    assert {best.depth, *(policy.depth for policy in best.within_noise)} == {2, 3}


def test_overlaid_runs_each_keep_their_own_plain_baseline():
    runs = [make_run("first", {"mtp": 0.7}), make_run("second", {"lookup": 0.3})]
    assert [(result.series.name, result.run) for result in Overlay(runs).plain] == [
        ("plain, of first", runs[0]),
        ("plain, of second", runs[1]),
    ]
    folder = write_report(runs, "report", formats="svg")
    assert "ci95_low" in (folder / "data/speedup.csv").read_text()
    assert "speedup 95%" in (folder / "tables/table_best_depths.md").read_text(encoding="utf-8")


def test_a_block_drafters_tree_pays_for_its_pass_once():
    """Its pass takes 9 and each step 1, so the timed tree of three steps took 4 a step."""
    costs = Costs(9, [10.0] * 9, {"greedy": 0.0}, {"dflash": {"greedy": [10.0, 14.0]}}, {"dflash": 4.0}, deepest=5)
    price = costs.price(Combination("dflash", DraftPolicy(5, 8), 0.0))
    assert [price(Work(steps, 8, 1))[0] for steps in (1, 3, 5)] == [10, 12, 14]
