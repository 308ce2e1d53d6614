"""Damaged files, odd styles, odd names and runs that must not be mixed."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import matplotlib
import pytest
from made_up import make_run, output, with_rows
from msgspec import structs

from mtpsim import MtpsimError, load_run, plot, write_report
from mtpsim.cli.summary import print_summary
from mtpsim.report.overlay import Overlay
from mtpsim.results.metrics import summarise
from mtpsim.settings import Settings

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("depth", [900, 100_000])
@pytest.mark.parametrize("name", ["run.json", "summary.json", "outputs.jsonl", "rounds.jsonl"])
def test_a_deeply_nested_file_gets_one_line(cli, name, depth):
    path = make_run("run", prompts=1).folder / name
    path.write_text('{"format": 1, "request": ' + "[" * depth + "]" * depth + "}\n")
    status, _, errors = cli("report", "run")
    assert status
    assert len(errors.splitlines()) == 1
    assert "nested" in errors or depth == 900  # a line that can be parsed is refused for what it lacks


@pytest.mark.parametrize(
    "line",
    [
        "font.size: 0",
        "font.size: nan",
        "font.size: 1e9",
        "legend.fontsize: -3",
        "figure.figsize: 0, 3",
        "figure.figsize: 4000, 3000",
        "savefig.dpi: 0",
        "savefig.dpi: 2000",
        "lines.linewidth: -1",
        "axes.xmargin: inf",
    ],
)
def test_a_style_with_a_size_that_cannot_be_drawn_is_refused_by_name(line):
    Path("odd.mplstyle").write_text(line)
    with pytest.raises(MtpsimError, match=line.partition(":")[0]):
        write_report(make_run("run", prompts=2), style="odd.mplstyle")


def test_a_style_that_fails_only_in_drawing_is_blamed():
    Path("odd.mplstyle").write_text("grid.alpha: 7")
    with pytest.raises(MtpsimError, match=r"cannot draw in the style odd\.mplstyle"):
        write_report(make_run("run", prompts=2), style="odd.mplstyle", figures="speedup")


def test_an_authors_own_font_size_is_checked_too():
    with matplotlib.rc_context({"font.size": 0}), pytest.raises(MtpsimError, match=r"font\.size"):
        plot(make_run("run", prompts=2), "speedup")


def test_every_style_that_matplotlib_names_is_taken():
    run = make_run("run", prompts=2)
    for style in matplotlib.style.available:
        write_report(run, style=style, figures=[])
    folder = write_report(run, style="default", figures="speedup", formats="svg")
    assert "font-size: 10px" in (folder / "figures/speedup.svg").read_text()


def test_no_file_and_no_terminal_gets_an_escape_code(tmp_path, capsys):
    odd = "red\x1b[31m\x9b2J\x07"
    run = make_run("run", {odd: 0.5}, category=odd, prompt=odd, pieces=[odd], rejected=odd, model=odd)
    write_report(run, labels=[odd], formats="svg")
    print_summary(run, as_json=False)
    texts = [path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.*")]
    assert not set("\x1b\x9b\x07") & set("".join([*texts, capsys.readouterr().out]))
    assert r"red\x1b[31m" in Path("run/report/data/categories.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize("out", ["my runs/a, b's", "-dashed"])
def test_the_printed_report_command_runs(cli, capsys, out):
    print_summary(make_run(out, prompts=2), as_json=False)
    _, *arguments = shlex.split(capsys.readouterr().out.partition("For a writeup: ")[2])
    assert not cli(*arguments, "--figures", "speedup", "--formats", "svg")[0]


def test_the_command_that_train_prints_runs_for_a_folder_with_a_comma(cli, model_folder):
    printed = cli("train", "--model", model_folder, "--tokens", 2000, "--epochs", 1, "--out", "heads/lr 1,5")[1]
    _, *arguments = shlex.split(printed.partition("Measure it: ")[2].splitlines()[0])
    status, table, _ = cli(*arguments, "--limit", 1, "--max-new-tokens", 4)
    assert not status
    assert "mtp:lr 1,5" in table


def test_a_drafters_name_may_hold_a_comma():
    run = make_run("run", {"mtp:a,b": 0.5, "lookup": 0.3, "eagle": 0.4}, prompts=2)
    table = (write_report(run, drafters="mtp:a,b,lookup", figures=[]) / "tables/table_results.md").read_text()
    assert "mtp:a,b" in table
    assert "eagle" not in table


def test_a_broken_drafter_is_named_in_the_summary_and_in_captions():
    sound = output([0, 0])
    broken = replace(sound, rounds=[replace(sound.rounds[0], fault="its logits are not finite"), sound.rounds[1]])
    run = make_run("run", prompts=2)
    (row,) = summarise([sound, broken], Settings(max_new_tokens=3)).results
    run = with_rows(run, [run.rows[0], structs.replace(run.rows[1], fault=row.fault), *run.rows[2:]])
    table = (write_report(run, figures=[]) / "tables/table_results.md").read_text()
    assert "mtp is broken: its logits are not finite." in table


def served(name, depth, concurrency):
    """The stored run, as if at another depth and with its loads raised to begin at this concurrency."""
    path = shutil.copytree(STORED / "served-1", Path(name)) / "summary.json"
    summary = json.loads(path.read_bytes())
    unknown = dict.fromkeys(("position_acceptance", "conditional_acceptance", "round_length_histogram"))
    summary["results"][0] |= {"depth": depth, **unknown}
    for load in summary["load"]:
        load["concurrency"] *= concurrency
    path.write_text(json.dumps(summary))
    return load_run(name)


def test_served_runs_form_one_curve_only_at_one_concurrency():
    runs = [served("a", 3, 1), served("b", 4, 1), served("c", 5, 8)]
    assert [result.series.label for result in Overlay(runs).results] == [*["concurrency 1"] * 2, "concurrency 8"]
    folder = write_report(runs, "out", formats="svg")
    for name in ("captions/speedup.txt", "captions/headline.txt", "tables/table_results.md"):
        caption = (folder / name).read_text()
        assert "prefills included, over its baseline server" in caption
        assert "after the prefill" not in caption
        assert "concurrency 1: depths 3-4." in caption
        assert "concurrency 8: depth 5." in caption
    assert "depth 5, concurrency 8" not in (folder / "captions/throughput.txt").read_text()


def test_a_baseline_that_queued_its_requests_is_named_wherever_that_speedup_stands(capsys):
    run = served("run", 3, 4)
    load = [
        structs.replace(row, concurrency_reached=row.concurrency, baseline_concurrency_reached=1) for row in run.load
    ]
    load[1] = structs.replace(load[1], speedup=None, speedup_ci95=None, uncompared="the baseline decoded 1")
    run = replace(run, figures=structs.replace(run.figures, load=load))
    lowest = "Of 4 requests at once, the baseline decoded at most 1"
    highest = "At concurrency 8 there is no speedup, since the baseline decoded 1"
    folder = write_report(run, figures="speedup,throughput", formats="svg")
    print_summary(run, as_json=False)
    for text in (capsys.readouterr().out, (folder / "captions/throughput.txt").read_text()):
        assert lowest in text
        assert highest in text
    assert lowest in (folder / "captions/speedup.txt").read_text()
    assert highest not in (folder / "captions/speedup.txt").read_text()
