"""Batches from the row to the chart, on made-up runs whose speedups are known."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from made_up import MACHINE, TIMING, output
from msgspec.structs import replace as with_fields

from mtpsim import MtpsimError, load_run, plot, project, write_report
from mtpsim.cli.summary import print_summary
from mtpsim.report.batches import batch_curves
from mtpsim.report.canvas import Canvas
from mtpsim.report.figures.load import speedup_against_batch
from mtpsim.report.findings import findings
from mtpsim.report.opening import key_findings
from mtpsim.report.overlay import Overlay
from mtpsim.report.quick import draw_quick_charts
from mtpsim.report.tables.results import results_table
from mtpsim.results.folder import RunFolder
from mtpsim.results.metrics import summarise
from mtpsim.results.records import Work
from mtpsim.settings import Settings
from mtpsim.timing.costs import PrefillTime, Timing

# By drafter, batch size and depth.
SPEEDUPS = {
    "mtp": {1: {1: 1.4, 3: 1.8}, 4: {1: 1.3, 3: 1.1}, 16: {1: 0.9, 3: 0.6}},
    "lookup": {1: {1: 1.2, 3: 1.3}, 4: {1: 1.15, 3: 1.2}, 16: {1: 1.1, 3: 1.05}},
}


def answer(drafter, depth, batch, index, speedup):
    """A plain step takes 1 + batch / 4. Prompts are by turns 2% faster and slower with a drafter."""
    accepted = [min(depth, (at + index + len(drafter)) % (len(drafter) % 4 + 1)) for at in range(30)]
    made = output(accepted, drafter, depth, index, batch=batch, replayed=False, first_token_seconds=0.01)
    seconds = (1 + batch / 4) * made.acceptance_length / speedup * (1 + 0.02 * (-1) ** index if depth else 1)
    work = Work(depth, depth * batch, batch) if batch > 1 else None
    rounds = [replace(one, draft_seconds=0.0, verify_seconds=seconds, batch_work=work) for one in made.rounds]
    return replace(made, rounds=rounds)


def batched_run(path="run", speedups=SPEEDUPS, prompts=8):
    batches = list(next(iter(speedups.values())))
    settings = {"max_new_tokens": 40, "top_p": 1.0, "top_k": 0, "seed": 0, "greedy_drafts": False, "raw": False}
    request = {"mode": "live", "runner": "tuned", "model": {"name": "tiny"}, "prompts": {"count": prompts}}
    request |= {"settings": settings | {"batches": batches}, "drafters": [{"name": name} for name in speedups]}
    folder = RunFolder(Path(path))
    folder.path.mkdir()
    folder.claim(request, MACHINE, "questions.jsonl")
    for index in range(prompts):
        outputs = []
        for batch in batches:
            outputs.append(answer("plain", 0, batch, index, 1))
            for name, own in speedups.items():
                outputs += [answer(name, depth, batch, index, speedup) for depth, speedup in own[batch].items()]
        folder.save_prompt(outputs)
    folder.finish(folder.with_summary(summarise(folder.gather(range(prompts)), Settings(max_new_tokens=40))))
    return load_run(path)


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_rows_best_depths_and_differences_keep_to_their_batch():
    run = batched_run()
    plain = [(row["tokens_per_second"], row["total_tokens_per_second"]) for row in run.results if not row["depth"]]
    assert plain == [pytest.approx(pair) for pair in [(0.8, 0.8), (0.5, 2), (0.2, 3.2)]]
    for row in (row for row in run.results if row["depth"]):
        assert row["speedup"] == pytest.approx(SPEEDUPS[row["drafter"]][row["batch"]][row["depth"]], rel=0.005)
        assert row["depths_within_noise"] == []
    best = {(row["drafter"], row["batch"]): row["depth"] for row in run.summary["best_depths"]}
    assert best == {("mtp", 1): 3, ("mtp", 4): 1, ("mtp", 16): 1, ("lookup", 1): 3, ("lookup", 4): 3, ("lookup", 16): 1}
    differences = run.summary["differences"]
    assert sorted((row["batch"], row["depth"]) for row in differences) == [(b, d) for b in (1, 4, 16) for d in (1, 3)]
    assert all(row["drafter"] != row["against"] for row in differences)


@pytest.mark.parametrize(
    ("speedups", "verdict", "said"),
    [
        ({1: 1.5, 8: 1.2, 16: 0.8}, "between 8 and 16", "is at a batch between 8 and 16."),
        ({1: 1.5, 8: 1.0, 16: 0.8}, "between 1 and 16", "At batch 8 its speed is within noise"),
        ({1: 1.5, 16: 1.2}, "above 16", "is at a batch above 16."),
        ({1: 1.5, 4: 0.8, 16: 1.2}, "above 16", "It does not pay at batch 4 either."),
        ({1: 1.5, 16: 1.003}, "above 1", "At batch 16 its speed is within noise"),
        ({1: 0.9, 4: 0.8}, "below 1", "does not pay even at batch 1."),
        ({4: 0.9, 8: 0.8}, "at or below 4", "is at a batch of at most 4."),
        ({1: 1.002, 4: 0.998}, "cannot be told", "cannot be told. At batches 1 and 4"),
    ],
)
def test_the_break_even_says_no_more_than_the_intervals_do(capsys, speedups, verdict, said):
    run = batched_run(speedups={"mtp": {batch: {3: speedup} for batch, speedup in speedups.items()}})
    assert [row["verdict"] for row in run.summary["break_even"]] == [verdict]
    print_summary(run, as_json=False)
    assert said in capsys.readouterr().out


def test_answers_that_differ_from_plain_decodings_get_one_sentence_for_each_drafter():
    said = [sentence for sentence in findings(Overlay([batched_run()])) if "equal plain" in sentence]
    where = "at depths 1, 3 and batches 1, 4 and 16"
    assert said == [f"With {name} {where}, only 0 of 8 greedy outputs equal plain decoding's." for name in SPEEDUPS]


def test_a_few_prompts_tell_no_break_even():
    assert {row["verdict"] for row in batched_run(prompts=4).summary["break_even"]} == {"cannot be told"}


def test_a_policy_that_drafts_nothing_does_not_pay():
    outputs = []
    for index in range(8):
        idle = answer("mtp", 3, 4, index, 1.0)
        outputs += [answer("plain", 0, 1, index, 1), answer("mtp", 3, 1, index, 1.5), answer("plain", 0, 4, index, 1)]
        outputs.append(replace(idle, rounds=[replace(one, proposed=0) for one in idle.rounds]))
    assert summarise(outputs, Settings(max_new_tokens=40)).break_even[0].verdict == "between 1 and 4"


@pytest.mark.parametrize("replayed", [False, True])
def test_each_prefill_holds_up_the_whole_batch(replayed):
    """A prefill takes 5, plain decoding's 12 rounds take 1 each, and the drafter's 3 rounds 1.3 each."""
    own = {"batch": 4, "prompt_tokens": 10, "replayed": replayed, "first_token_seconds": None if replayed else 5.0}
    costs = with_fields(TIMING.costs, batch=4)
    timings = [Timing(costs, [costs], prefills=[PrefillTime(10, 5.0, {})])] if replayed else []
    outputs = [output([0] * 12, "plain", 0, **own), output([3] * 3, **own)]
    row = summarise(outputs, Settings(max_new_tokens=40), timings).results[1]
    assert row.request_speedup == pytest.approx((4 * 5 + 12) / (4 * 5 + 3.9))


def test_acceptance_is_drawn_once_and_speed_at_a_named_batch():
    run = batched_run()
    alone = batched_run("alone", {name: {1: own[1]} for name, own in SPEEDUPS.items()})
    ours = write_report(run, formats="svg")
    theirs = write_report(alone, formats="svg")
    assert {path.stem for path in ours.glob("data/*.csv")} - {path.stem for path in theirs.glob("data/*.csv")} == {
        "batch"
    }
    for path in theirs.glob("data/*.csv"):
        rows = table(ours / "data" / path.name)
        assert {row.pop("batch") for row in rows} == {"1"}
        assert [row | {"run": "alone"} for row in rows] == table(path)
        assert ", batch 1." in (ours / f"captions/{path.stem}.txt").read_text()
    points = [(row["drafter"], row["batch"], row["depth"], row["break_even"]) for row in table(ours / "data/batch.csv")]
    assert points[1::3] == [("mtp", "4", "1", "between 4 and 16"), ("lookup", "4", "3", "above 16")]
    assert "break-even of mtp is at a batch between 4 and 16" in (ours / "report.html").read_text()
    assert "| mtp | between 4 and 16 | 0 | 1, 4 | 16 |" in (ours / "tables/table_break_even.md").read_text()
    assert "| plain | 16 | 0 |" in (ours / "tables/table_results.md").read_text()


def test_another_batch_can_be_the_focus(cli):
    run = batched_run()
    assert cli("report", "run", "--batch", "16", "--figures", "speedup", "--formats", "svg")[0] == 0
    assert [round(float(row["speedup"]), 1) for row in table("run/report/data/speedup.csv")][:2] == [0.9, 0.6]
    assert "Nothing beats" not in Path("run/report/report.html").read_text()
    with pytest.raises(MtpsimError, match="--batch 2; choose from 1, 4, 16"):
        plot(run, "speedup", batch=2)
    assert [text.get_text() for text in plot(run, "batch", drafters="mtp").texts] == ["3", "1", "1"]


def test_runs_at_one_batch_each_make_one_curve_or_keep_their_labels():
    runs = [batched_run(f"at{batch}", {"mtp": {batch: SPEEDUPS["mtp"][batch]}}) for batch in (4, 16)]
    assert runs[0].summary["break_even"] == []
    joined = write_report(runs, "joined", figures="batch", formats="svg")
    assert {row["break_even"] for row in table(joined / "data/batch.csv")} == {"between 4 and 16"}
    apart = write_report(runs, "apart", labels="a,b", figures="speedup", formats="svg")
    assert {(row["run"], row["batch"]) for row in table(apart / "data/speedup.csv")} == {("a", "4"), ("b", "16")}


def test_runs_are_set_side_by_side_at_one_batch_or_named_by_theirs():
    sizes = {"one": 1, "four": 4, "again": 4}
    runs = [batched_run(name, {"mtp": {batch: SPEEDUPS["mtp"][batch]}}) for name, batch in sizes.items()]
    shown = [(result.series.name, result.row.batch) for result in Overlay(runs).focused]
    assert shown == [("mtp (one + four)", 4), ("mtp (again)", 4)]
    apart = Overlay(runs[:2], labels=["a", "b"])
    assert [result.series.name for result in apart.focused] == ["mtp, batch 1 (a)", "mtp, batch 4 (b)"]


def test_runs_at_different_batches_are_not_ranked_and_each_names_its_own():
    runs = [batched_run(f"at{batch}", {"mtp": {batch: SPEEDUPS["mtp"][batch]}}) for batch in (4, 16)]
    why, first, second, *_ = key_findings(Overlay(runs, ["a", "b"]))
    assert "differ in their settings" in why
    assert (first.startswith("At depth 3, greedy, batch 4,"), second.startswith("At depth 3, greedy, batch 16,")) == (
        True,
        True,
    )


def test_runs_with_the_cost_models_of_their_own_batches_make_one_curve():
    runs = []
    for batch in (4, 16):
        run = batched_run(f"at{batch}", {"mtp": {batch: SPEEDUPS["mtp"][batch]}})
        request = run.about["request"] | {"cost_models": {f"mtp at batch {batch}": {"step": batch}}}
        runs.append(replace(run, about=run.about | {"request": request}))
    (curve,) = batch_curves(Overlay(runs).results)
    assert curve.break_even.verdict == "between 4 and 16"


def test_a_servers_total_speed_does_not_pass_for_a_requests():
    served = load_run(Path(__file__).parent / "stored/served-1")
    shown = results_table(Overlay([batched_run(), served]))
    (cells,) = (dict(zip(shown.headings, row, strict=True)) for row in shown.rows if row[0].startswith("vllm"))
    assert cells["total tokens/s"] == f"{served.load[0].tokens_per_second:.1f}"
    assert cells["request tokens/s"] == f"{served.load[0].request_tokens_per_second:.1f}"


def test_every_table_of_a_run_has_the_batch():
    run = batched_run()
    for what in ("summary", "outputs", "rounds"):
        frame = run.to_pandas(what)
        assert set(frame["batch"]) == {1, 4, 16}
        assert not frame.map(lambda cell: isinstance(cell, tuple | list)).any().any()
    assert list(table("run/summary.csv")[0])[:5] == ["drafter", "depth", "temperature", "mode", "batch"]
    assert json.loads(Path("run/rounds.jsonl").read_text().splitlines()[-1])["batch"] == 16
    draw_quick_charts(run)
    assert Path("run/batch.png").exists()


def test_a_projection_takes_each_depths_acceptance_once():
    alone = batched_run("alone", {"mtp": {1: SPEEDUPS["mtp"][1]}})
    assert project(batched_run())["results"] == project(alone)["results"]


@pytest.mark.parametrize("setup", [{"model": "llama-3.1-8b", "gpu": "a100", "context": 512}, {"model": "qwen3-235b"}])
def test_the_schedules_give_the_best_depth_at_any_batch(setup):
    (found,) = project(**setup, batch=1, out="out")["schedules"]
    stretches = found["vllm"]["num_speculative_tokens_per_batch_size"]
    assert [first for first, _, _ in stretches] == [1, *(last + 1 for _, last, _ in stretches[:-1])]
    assert len(stretches) > 1
    edges = {batch: depth for first, last, depth in stretches for batch in (first, last)}
    gpus = project(**setup, batch=1)["setup"]["gpus"]
    assert {row["batch"]: row["depth"] for row in project(**setup, gpus=gpus, batch=edges)["best_depths"]} == edges
    assert json.loads(Path("out/vllm_schedule.json").read_text()) == found["vllm"]

    written = yaml.safe_load(Path("out/tensorrt_llm_schedule.yaml").read_text())
    depths = list(written["draft_len_schedule"].values())
    assert written["max_draft_len"] == depths[0] == max(depths) == stretches[0][2]
    assert next(iter(written["draft_len_schedule"])) >= stretches[0][1]


def test_a_drafter_that_never_pays_has_no_schedule():
    (found,) = project(acceptance_length=1, depths=3)["schedules"]
    assert (found["vllm"], found["tensorrt_llm"]) == (None, None)


@pytest.mark.parametrize("size", ["slide", "screen"])
def test_a_long_legend_stays_clear_of_the_title_and_the_settings(size):
    run = batched_run(speedups={f"head number {number}": SPEEDUPS["mtp"] for number in range(14)}, prompts=6)
    canvas = Canvas(size, [row.drafter for row in run.rows])
    with canvas.in_style():
        figure = speedup_against_batch(canvas, Overlay([run])).figure
        figure.draw_without_rendering()
    legend = figure.legends[0].get_window_extent()
    title, settings = (text.get_window_extent() for text in figure.texts)
    assert settings.y1 <= legend.y0 < legend.y1 <= title.y0
