"""What an author shapes: figures on their own axes, names, styles, tables in pandas, and the page's opening."""

import csv
import re
import runpy
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from made_up import make_run, output, with_rows
from matplotlib.figure import Figure
from msgspec import structs

from mtpsim import MtpsimError, compare, load_run, plot, write_report
from mtpsim.report import style
from mtpsim.report.captions import describe
from mtpsim.report.descriptions import describe_head, drafter_lines
from mtpsim.report.diagnosis import Diagnosis
from mtpsim.report.figures.catalogue import FIGURES
from mtpsim.report.figures.rounds import tokens_by_round
from mtpsim.report.findings import reasons
from mtpsim.report.markup import Table, as_latex, print_table
from mtpsim.report.opening import key_findings
from mtpsim.report.overlay import Overlay
from mtpsim.report.tables.results import results_table

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    probs = {"mtp": 0.7, "eagle": 0.7, "lookup": 0.3}
    return make_run(tmp_path_factory.mktemp("writeup") / "run", probs, temperatures=(0.0, 1.0))


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


NEED_OTHER_RUNS = ("throughput", "batch", "answer_position", "memory", "damage", "training")


@pytest.mark.parametrize("name", [name for name in FIGURES if name not in NEED_OTHER_RUNS])
def test_each_figure_is_drawn_on_the_authors_axes_and_leaves_the_rest_alone(run, name):
    before = dict(plt.rcParams)
    ours, other = (figure := Figure(layout="constrained")).subplots(2)
    assert plot(run, name, ax=ours, drafters="lookup,mtp", names={"mtp": "MTP head"}) is ours
    figure.draw_without_rendering()
    texts = " ".join(text.get_text() for text in figure.findobj(plt.Text))
    assert ("MTP head" in texts, "eagle" in texts, other.has_data(), figure.legends) == (True, False, False, [])
    assert dict(plt.rcParams) == before


def test_a_figure_follows_the_authors_settings_and_shows_the_runs_numbers(run):
    own = {"font.size": 17, "lines.linewidth": 3, "axes.prop_cycle": "cycler(color=['red', 'blue'])"}
    with plt.rc_context(own):
        panels = plot(run, "headline", drafters=["mtp"])
    plt.close("all")
    for axes, field in zip(panels, ("acceptance_length", "speedup"), strict=True):
        for line, temperature in zip(axes.lines, (0, 1), strict=False):
            rows = [row for row in run.results if (row["drafter"], row["temperature"]) == ("mtp", temperature)]
            assert line.get_xydata().tolist() == [[row["depth"], row[field]] for row in rows]
            assert (line.get_color(), line.get_linewidth(), axes.xaxis.label.get_size()) == ("red", 3, 17)
    assert panels[0].get_legend_handles_labels()[1] == ["mtp", "greedy", "temperature 1"]
    with pytest.raises(MtpsimError, match="has 1 panel;"):
        plot(run, "speedup", ax=panels)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_takes_names_a_choice_and_a_style(cli, run, encoding):
    Path("s.mplstyle").write_text("font.family: serif\r\nfigure.figsize: 5, 2\r\n", encoding=encoding)
    flags = "--drafters", "mtp,lookup", "--rename", "mtp=MTP head", "--figures", "speedup", "--style", "s.mplstyle"
    assert cli("report", run.folder, *flags, "--formats", "svg", "--out", "out")[0] == 0
    (svg,) = (path.read_text() for path in Path("out").glob("figures/*.svg"))
    assert re.search(r"<text[^>]*DejaVu Serif[^>]*>MTP head</text>", svg)
    assert 'width="360pt"' in svg
    tables = "".join(path.read_text() for path in Path("out").glob("tables/*"))
    assert ("| MTP head | lookup |" in tables, "eagle" in tables, "mtp " in tables) == (True, False, False)


def test_a_missing_font_is_named(run, monkeypatch, caplog):
    monkeypatch.setattr(style, "_installed", dict)
    style._ask_for_a_font.cache_clear()
    plot(run, "speedup", ax=Figure().subplots(), names={"mtp": "多词元"})
    assert "Noto Sans CJK" in caplog.text


def test_an_installed_font_is_used_for_letters_that_the_usual_one_lacks(run):
    if not any(font.get_char_index(ord("头")) for font in style._installed().values()):
        pytest.skip("needs a Chinese font")
    plot(run, "speedup", ax=(figure := Figure()).subplots(), names={"mtp": "头"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib._text_helpers.warn_on_missing_glyph", lambda *_: pytest.fail("a box was drawn"))
        figure.savefig("figure.png")


def test_small_bins_and_positions_that_a_tree_never_reaches_are_not_drawn():
    small = make_run("small", {"mtp": 0.5}, depths=(6,), prompts=3)
    axes = plot(small, "context_length", ax=Figure().subplots())
    bins = rows_of(write_report(small, figures="context_length", formats="svg") / "data/context_length.csv")
    assert [length >= 1 for length in axes.lines[0].get_ydata()] == [int(row["rounds"]) >= 20 for row in bins]
    assert {row["drawn"] for row in bins} == {"True", "False"}
    tree = with_rows(small, [structs.replace(small.rows[1], tree=2, position_acceptance=[0.5, 0.2, 0, 0, 0, 0])])
    assert list(plot(tree, "position_acceptance", ax=Figure().subplots()).lines[0].get_ydata()) == [0.5, 0.2]


@pytest.mark.parametrize(
    ("discarded", "shown"),
    [([[" ran", "\n"], []], ["ran", "\u21b5"]), ([[" ran"], []], ["ran", "1 more"]), ([], ["2 more"])],
)
def test_the_picture_of_a_round_has_every_draft(discarded, shown):
    first, second = tokens_by_round(output([1, 4], depth=4, pieces=list("abcdefgh"), discarded=discarded))
    assert [(token.kind, token.shown) for token in first] == [
        ("accepted draft", "b"),
        ("rejected draft", "dog"),
        *(("draft thrown away", text) for text in shown),
        ("the target's own", "c"),
    ]
    assert [token.text for token in second] == list("defgh")


def test_a_live_run_keeps_the_text_of_the_drafts_that_it_discards(model, heads):
    live = compare([heads["mtp"]], ["a b c"], model=model, depth=4, max_new_tokens=6, out="live")
    rounds = live.outputs[1].rounds[:4]
    wanted = [model.tokenizer.label(token) for one in rounds for token in one.drafts[one.accepted + 1 :]]
    rows = rows_of(write_report("live", figures="rounds", formats="svg") / "data/rounds.csv")
    assert wanted
    assert [row["token"] for row in rows if row["kind"] == "draft thrown away"] == wanted


def test_tables_in_pandas_are_flat_and_add_up(run):
    summary, outputs, rounds = (run.to_pandas(what) for what in ("summary", "outputs", "rounds"))
    for frame in (summary, outputs, rounds, run.to_pandas("categories")):
        assert not frame.map(lambda cell: isinstance(cell, list | dict)).any(axis=None)
    keys, row = ["drafter", "depth", "temperature"], run.results[3]
    assert list(rounds.groupby(keys, sort=False).length.mean()) == pytest.approx(list(summary.acceptance_length))
    assert list(outputs.groupby(keys, sort=False).accepted.sum()) == list(summary.accepted)
    ends = ["speedup_ci95_low", "speedup_ci95_high"]
    assert list(summary.loc[3, ends]) == row["speedup_ci95"]
    assert [float(rows_of(run.folder / "summary.csv")[3][name]) for name in ends] == row["speedup_ci95"]
    assert (summary.position_acceptance_3[3], summary.same_as_plain.dtype) == (row["position_acceptance"][2], float)
    shown = make_run("hostile", {"<b>": 0.5})._repr_html_()
    assert ("<td>&lt;b&gt;</td>" in shown, "<b>" in shown) == (True, False)


def test_the_page_opens_with_a_few_findings_and_what_each_drafter_is(run):
    opening = key_findings(Overlay([run]))
    assert len(opening) == 5
    assert opening[0].endswith("which is within noise.")
    assert "From greedy to temperature 1" in opening[2]
    assert re.search("Within noise of each other: (mtp and eagle|eagle and mtp).$", opening[3])
    lines = dict(drafter_lines(Overlay([load_run(ROOT / "experiments/acceptance/results/spec-bench")])))
    assert "12.9 million parameters, and was trained for 740 minutes on 17.1 million tokens" in lines["mtp"]
    assert "SmolLM2-135M-Instruct" in lines["draft"]


@pytest.mark.parametrize(
    ("design", "said", "unsaid"),
    [
        (
            {"kind": "mtp", "cache": "target"},
            "one transformer block, used at every step, that reads the target's KV cache.",
            "It ",
        ),
        ({"kind": "eagle", "cache": "growing"}, "with a KV cache of its own.", "target's KV"),
        ({"kind": "mtp", "cache": "frozen"}, "own, which stays frozen for the round.", "target's KV"),
        ({"kind": "mtp", "cache": "growing"}, "with a KV cache of its own.", "target's KV"),
        ({"kind": "mtp", "cache": "target", "blocks": 3}, "each of the first 3 steps", "every step"),
        ({"cache": "target", "inputs": [2, 5]}, "hidden states of 2 earlier layers", "attends"),
        (
            {"cache": "target", "attention_top_k": 64, "reuse_indices": True},
            "64 positions, chosen once a round",
            "each",
        ),
    ],
)
def test_a_head_is_described_by_its_own_design(design, said, unsaid):
    line = describe_head({"format": 3, "design": {"kind": "mtp"} | design})
    assert (said in line, unsaid in line) == (True, False)


@pytest.mark.parametrize(("kind", "said"), [("mtp", "the target's KV cache"), ("eagle", "a KV cache of its own")])
def test_a_head_of_format_1_has_the_cache_of_its_kind(kind, said):
    assert said in describe_head({"format": 1, "design": {"kind": kind, "layers": [3], "kv_heads": 2}})


def test_a_users_architecture_is_not_taken_for_ours_by_its_name():
    assert "author's own architecture" in describe_head({"design": {"kind": "mtp"}, "architecture": {"class": "MTP"}})


def test_a_caption_names_a_narrow_dtype():
    run = make_run("narrow")
    assert "bfloat16" not in describe(Overlay([run]).results)[0]
    run = replace(
        run, about=run.about | {"request": run.about["request"] | {"model": {"name": "tiny", "dtype": "bfloat16"}}}
    )
    assert describe(Overlay([run]).results)[0].startswith("tiny, bfloat16, 8 prompts")


def test_misses_outside_the_vocabulary_are_blamed(run):
    diagnosis = Diagnosis()
    diagnosis.add(output([0, 0, 0, 0], pieces=["a", "", "好", "", "的"], misses_outside_vocabulary=3))
    (sentence,) = reasons({Overlay([run]).focused[0]: diagnosis})
    assert "In 75% of them the target's token was outside the head's vocabulary. So" in sentence


def test_a_long_and_wide_table_is_split_and_loses_no_cell():
    rows = [[f"row{row}", *(f"{row}.{column} (0.00 to 0.00)" for column in range(6))] for row in range(66)]
    latex = as_latex(Table("big", "Big", "Caption", ["drafter", *"abcdef"], rows))
    assert (latex.count(r"\begin{table}"), latex.count(r"\label")) == (4, 1)
    assert all(re.search(rf"^{row[0]} .*& {re.escape(cell)}", latex, re.MULTILINE) for row in rows for cell in row[1:])


def test_the_worked_writeup_runs_on_a_stored_run(capsys):
    with plt.rc_context():
        runpy.run_path(str(ROOT / "experiments/acceptance/writeup.py"))["main"](
            ROOT / "tests/stored/run-1", Path("paper")
        )
    assert "lookup" in capsys.readouterr().out
    for name in ("main", "rounds", "theory"):
        assert b"DejaVuSerif" in Path(f"paper/figure_{name}.pdf").read_bytes()
    assert "Prompt lookup &" in Path("paper/tables/table_results.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_tables_of_a_large_sweep_fit_the_page():
    folder = write_report(ROOT / "experiments/acceptance/results/spec-bench", "paper", figures=[])
    tables = "".join(rf"\input{{tables/{path.name}}}" for path in folder.glob("tables/*.tex"))
    (folder / "paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{tables}\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], cwd=folder, check=True)
    assert not re.findall(r"Overfull.*|Float too large.*", (folder / "paper.log").read_text(errors="replace"))


def test_no_switch_seems_to_take_a_value(cli):
    for command in ([], ["report"], ["import"]):
        out = cli(*command, "--help")[1]
        assert ("--help" in out, "bool" in out) == (True, False)


@pytest.mark.parametrize("width", [50, 80])
def test_a_narrow_terminal_cuts_no_number_and_no_name(run, capsys, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    print_table(table := results_table(Overlay([run])))
    lines = re.sub(r"\x1b\[\d+m", "", capsys.readouterr().out).splitlines()
    assert max(map(len, lines)) <= width
    for name, *cells in table.rows:
        assert all(any(line.startswith(name) and cell in line for line in lines) for cell in cells)
