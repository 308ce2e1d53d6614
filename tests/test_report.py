import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from made_up import make_run, output
from matplotlib.image import imread
from tiny import Killed, kill_at, snapshot

from mtpsim import MtpsimError, write_report
from mtpsim.report import destination
from mtpsim.report.canvas import Canvas
from mtpsim.report.diagnosis import Diagnosis
from mtpsim.report.figures.depth import acceptance_length
from mtpsim.report.findings import findings
from mtpsim.report.overlay import Overlay
from mtpsim.report.series import Series

FIGURES = [
    *("acceptance_length", "speedup", "position_acceptance", "round_lengths", "categories", "temperature"),
    *("context_length", "drafting_cost", "confidence", "headline", "rounds"),
]
HOSTILE = '=1+1 $\\bad{$ <img src=x onerror="alert(1)"></script> a|b & 50% #_^~[x]\x00\n'


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    """By the real program, which must not load torch."""
    run = make_run(tmp_path_factory.mktemp("drawn") / "run", temperatures=(0.0, 1.0))
    program = "import sys; sys.modules['torch'] = None; import mtpsim.__main__"
    subprocess.run([sys.executable, "-c", program, "report", run.folder, "--published"], check=True)
    return run, run.folder / "report"


@pytest.mark.parametrize("name", FIGURES)
def test_every_figure_comes_in_three_formats_with_its_data_and_caption(drawn, name):
    folder = drawn[1]
    image = imread(folder / f"figures/{name}.png")
    assert (image.shape[1], image.std() > 0.05) == (990, True)
    assert ElementTree.parse(folder / f"figures/{name}.svg").getroot().tag.endswith("svg")
    assert b"/Type3" not in (folder / f"figures/{name}.pdf").read_bytes()
    assert {"mtp", "lookup"} <= {row["drafter"] for row in rows_of(folder / f"data/{name}.csv")}
    assert "tiny, 8 prompts of questions, up to 40 new tokens" in (folder / f"captions/{name}.txt").read_text()


def test_the_data_of_a_figure_is_the_summarys(drawn):
    run, folder = drawn
    greedy = [row for row in run.results if row["depth"] and not row["temperature"]]
    ours, published = (
        rows_of(folder / "data/acceptance_length.csv")[:6],
        rows_of(folder / "data/acceptance_length.csv")[6:],
    )
    assert [[float(row[name]) for name in ("acceptance_length", "ci95_low", "ci95_high")] for row in ours] == [
        [row["acceptance_length"], *row["acceptance_length_ci95"]] for row in greedy
    ]
    assert len(published) == 4 * 8 + 3  # the curves, two reports and the claim
    assert "SemiAnalysisAI/InferenceX" in (folder / "captions/acceptance_length.txt").read_text()
    best = [
        (row["drafter"], int(row["depth"])) for row in rows_of(folder / "data/speedup.csv") if row["best"] == "True"
    ]
    assert best == [(row["drafter"], row["depth"]) for row in run.summary["best_depths"][:2]]
    assert [float(row["drafting_cost"]) for row in rows_of(folder / "data/drafting_cost.csv")] == pytest.approx(
        [0.1, 0.2, 0.3] * 2
    )
    by_context = [row for row in rows_of(folder / "data/context_length.csv") if row["drafter"] == "mtp"]
    tokens = sum(int(row["rounds"]) * float(row["acceptance_length"]) for row in by_context)
    assert tokens == pytest.approx(greedy[2]["tokens"])


def test_the_lines_drawn_are_the_data_and_a_drafter_keeps_its_look(tmp_path):
    looks = []
    for name, probs in (("a", {"mtp": 0.7, "mine": 0.5}), ("b", {"mine": 0.4, "lookup": 0.1, "mtp": 0.2})):
        run = make_run(tmp_path / name, probs)
        lines = acceptance_length(Canvas("slide", probs), Overlay([run])).figure.axes[0].lines
        for drafter, line in zip(probs, lines, strict=False):
            assert list(line.get_ydata()) == [
                row["acceptance_length"] for row in run.results if row["drafter"] == drafter
            ]
        looks.append(
            {drafter: (line.get_color(), line.get_marker()) for drafter, line in zip(probs, lines, strict=False)}
        )
    assert looks[0].items() <= looks[1].items()
    assert len({marker for _, marker in looks[1].values()}) == 3


@pytest.mark.parametrize(
    "name",
    [
        "captions/speedup.txt",
        "figures/speedup.svg",
        "data/speedup.csv",
        "figures/drafting_cost.svg",
        "tables/table_results.md",
        "tables/table_best_depths.tex",
    ],
)
def test_a_replayed_speedup_is_marked_as_an_estimate(drawn, name):
    assert re.search(r"Estimated|Speed estimated|speedup_estimated", (drawn[1] / name).read_text(encoding="utf-8"))


def test_runs_that_continue_each_other_are_one_sweep_and_others_are_told_apart(tmp_path):
    first, deeper = make_run("first", depths=(1, 2)), make_run("deeper", depths=(3,))
    other, live = make_run("other", model="org/big"), make_run("live", replayed=False)

    def names(*runs, labels=None):
        return [one.series.name for one in Overlay(runs, labels).by_depth if one.row.drafter == "mtp"]

    assert names(deeper, first) == ["mtp"] * 3
    assert names(first, other) == ["mtp (tiny)"] * 2 + ["mtp (big)"] * 3
    assert names(first, deeper, labels=["x", "y"]) == ["mtp (x)", "mtp (x)", "mtp (y)"]
    folder = write_report([first, live], formats="svg", size="slide")
    assert (folder.parent, list(folder.glob("figures/*.png"))) == (Path("runs"), [])
    lines = (folder / "tables/table_results.md").read_text().splitlines()
    assert all(("est." in line) == ("(recorded)" in line) for line in lines if line.startswith("|"))
    assert "mtp (recorded), est." in (folder / "figures/speedup.svg").read_text()


def test_findings_say_what_is_within_noise_and_what_loops():
    close = findings(Overlay([make_run("close", {"mtp": 0.5, "eagle": 0.5}, prompts=30, loops=True)]))
    clear = findings(Overlay([make_run("clear")]))
    assert any("leads" in one and one.endswith("within noise.") for one in close)
    assert "30 of 30 outputs loop, which makes drafting easy." in close
    assert any("mtp leads lookup" in one for one in clear)
    assert not any("within noise" in one or "loop" in one for one in clear)


def test_misses_are_counted_where_they_fell():
    diagnosis = Diagnosis()
    pieces = ["A", " cat", "s", ",", "7", " cat", "s", ",", "<end>"]
    diagnosis.add(output([1, 2, 0, 1], depth=2, pieces=pieces, stop="end", confidence=[0.4] * 6 + [1.0] * 3))

    def counts(group):
        return next(iter(diagnosis.drafts(group).values()), None)

    assert diagnosis.misses == 2
    assert [counts(kind) for kind in ("word start", "rest of a word", "punctuation", "number")] == [
        *[(1, 1), (0, 2), (2, 2), (1, 1)]
    ]
    assert [counts(group) for group in ("30-50%", "99-100%", "repeats the context")] == [(3, 4), (1, 2), (1, 1)]


def test_text_stays_text(tmp_path):
    run = make_run("run", {"_" + HOSTILE: 0.5}, category=HOSTILE, prompt=HOSTILE, pieces=[HOSTILE], model=HOSTILE[:14])
    folder = write_report(run, size="slide")
    for path in folder.glob("figures/*.svg"):
        ElementTree.parse(path)
    assert "_=1+1" in (folder / "figures/round_lengths.svg").read_text(encoding="utf-8")
    cells = [cell for path in tmp_path.rglob("*.csv") for row in rows_of(path) for cell in row.values()]
    assert "'" + HOSTILE.replace("\x00", "\\x00") in cells
    assert not any(cell.startswith("=") for cell in cells)
    assert "<img src=x" not in (folder / "report.html").read_text(encoding="utf-8")
    for path in folder.glob("tables/*.md"):
        lines = path.read_text(encoding="utf-8").splitlines()[:-2]
        assert len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1
        assert "<img" not in "".join(lines)
    latex = (folder / "tables/table_categories.tex").read_text(encoding="utf-8")
    assert r"=1+1 \$\textbackslash{}bad\{\$ \textless{}img" in latex
    assert r"a\textbar{}b \& 50\% \#\_\textasciicircum{}\textasciitilde{}{[}x{]}" in latex
    if shutil.which("pdflatex"):
        tables = "".join(rf"\input{{tables/{path.name}}}\clearpage" for path in folder.glob("tables/*.tex"))
        (folder / "paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{tables}\end{{document}}")
        subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], cwd=folder, check=True)


def test_a_report_replaces_its_own_files_and_no_others(tmp_path, monkeypatch):
    folder = tmp_path / "paper"
    destination.write_files(folder, {"a.png": b"1", "b.png": b"1", "c.png": b"1"})
    (folder / "main.tex").write_text("mine")
    (folder / "c.png").write_text("edited")
    before = snapshot(folder)
    for name in ("main.tex", "c.png"):
        with pytest.raises(MtpsimError, match=f"{name} was edited"):
            destination.write_files(folder, {"a.png": b"2", name: b"2"})
    assert snapshot(folder) == before
    kill_at(monkeypatch, destination, "write_bytes", call=2)
    with pytest.raises(Killed):
        destination.write_files(folder, {"a.png": b"2", "d.png": b"2"})
    destination.write_files(folder, {"a.png": b"3"})
    assert {path.name: path.read_bytes() for path in folder.glob("*.*[gx]")} == {
        **{"a.png": b"3", "c.png": b"edited", "main.tex": b"mine"}
    }


def test_a_report_is_sorted_into_folders(drawn):
    folder = drawn[1]
    assert {path.name: {file.suffix for file in path.glob("*")} for path in folder.glob("[!.]*")} == {
        "figures": {".png", ".svg", ".pdf"},
        "captions": {".txt"},
        "data": {".csv"},
        "tables": {".md", ".tex"},
        **{name: set() for name in ("report.html", "report.json", "vllm_synthetic_acceptance.json")},
    }


def test_a_rerun_into_a_flat_report_leaves_only_current_files_and_the_users(caplog):
    folder = Path("paper")
    destination.write_files(
        folder, dict.fromkeys(["report.html", "speedup.png", "rounds.png", "table_misses.md"], b"1")
    )
    manifest = json.loads((folder / "report.json").read_text())
    manifest["files"]["../outside.png"] = manifest["files"]["speedup.png"]
    (folder / "report.json").write_text(json.dumps(manifest | {"format": 1}))
    (folder / "figures").mkdir()
    for name, text in {"rounds.png": "edited", "figures/mine.png": "mine", "../outside.png": "1"}.items():
        (folder / name).write_text(text)

    run = make_run("run", prompts=2)
    write_report(run, folder, figures="speedup", formats="png")
    assert "are kept, and not current: rounds.png." in caplog.text
    assert {path.name for path in folder.glob("*.*[gd]")} == {"rounds.png"}
    assert {path.name for path in folder.glob("figures/*")} == {"mine.png", "speedup.png"}
    write_report(run, folder, figures=[])
    assert {path.name for path in folder.glob("figures/*")} == {"mine.png"}
    assert (Path("outside.png").exists(), (folder / "captions").exists()) == (True, False)

    (folder / "data").write_text("mine")
    before = snapshot(folder)
    with pytest.raises(MtpsimError, match="data is not a folder"):
        write_report(run, folder, figures="speedup", formats="png")
    assert snapshot(folder) == before


def test_published_curves_predictions_and_the_ideal_each_have_their_own_look(drawn):
    canvas = Canvas("column", ["mtp", "lookup"])
    panels = acceptance_length(canvas, Overlay([drawn[0]]), published=True, theory=True).figure.axes
    curves = [[line for line in axes.lines if line.get_marker() == "None"] for axes in panels]
    assert [[line.get_linestyle() for line in own] for own in curves] == [[*"----", "--"], [":", ":", "--"]]


def test_the_two_small_files_are_enough_for_most_figures(caplog):
    run = make_run("run")
    for name in ("outputs.jsonl", "rounds.jsonl"):
        (run.folder / name).unlink()
    drawn = {path.stem for path in write_report("run", formats="svg").glob("figures/*.svg")}
    assert drawn == set(FIGURES) - {"temperature", "context_length", "confidence", "rounds"}
    assert "leaves out" in caplog.text


def edit(name, change):
    path = Path("run", name)
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def cut(name, keep):
    path = Path("run", name)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:keep]))


@pytest.mark.parametrize(
    ("arguments", "damage", "cause"),
    [
        (["nowhere"], None, "does not exist"),
        (["."], None, "give one inside it"),
        (["run", "run"], None, "given twice"),
        (["run", "--labels", "a,b"], None, "--labels"),
        (["run", "--depth", 9], None, "choose from 1, 2, 3"),
        (["run", "--temperature", 1], None, "choose from 0"),
        (["run", "--formats", "gif"], None, "choose from png"),
        (["run", "--drafters", "eagle"], None, "choose from plain, mtp, lookup"),
        (["run", "--rename", "mtp"], None, "its new name"),
        (["run", "--rename", "mtp=lookup"], None, "two drafters"),
        (["run", "--figures", "pie"], None, "choose from training, headline"),
        (["run", "--figures", "temperature"], None, "needs several temperatures"),
        (["run", "--prompt", 3], None, "from 1 to 2"),
        (["run", "--style", "none.mplstyle"], None, "No such file"),
        (["run", "--style", "s"], lambda: Path("s").write_text("font.sizes: 3"), "Bad key font.sizes"),
        (["run", "--style", "s"], lambda: Path("s").write_text("font.size: big"), "font.size"),
        (["run", "--size", "poster"], None, "choose from column"),
        (["run", "--out", "run/run.json"], None, "not a folder"),
        (["run"], lambda: Path("run/summary.json").unlink(), "unfinished"),
        (["run"], lambda: edit("summary.json", lambda own: own.update(format=99)), "upgrade"),
        (
            ["run"],
            lambda: edit("summary.json", lambda own: own["results"][1].pop("depth")),
            "field `depth` - at `$.results[1]`",
        ),
        (["run"], lambda: edit("summary.json", lambda own: own["results"][1].update(depth=2)), "do not fit"),
        (["run"], lambda: edit("run.json", lambda own: own.update(machine=[])), "at `$.machine`"),
        (["run"], lambda: cut("rounds.jsonl", -1), "does not match"),
        (["run"], lambda: cut("outputs.jsonl", -1), "does not match"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, damage, cause):
    make_run("run", prompts=2)
    if damage:
        damage()
    status, out, err = cli("report", *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err
    assert not Path("run/report").exists()


@pytest.mark.parametrize("size", ["column", "slide"])
@pytest.mark.parametrize(
    "names", [["mtp", "eagle", "lookup", "greedy", "temperature 1"], [f"WWW {n} " * 4 for n in range(15)]]
)
def test_a_legend_stays_inside_the_figure_and_clear_of_its_texts(size, names):
    canvas = Canvas(size, names)
    with canvas.in_style():
        (axes,) = canvas.axes()
        key = canvas.key(Series(name, 0, "") for name in names)
        figure = canvas.finish(axes, "name", "Title", "", ["Some long settings " * 6] * 4, [], key).figure
        figure.draw_without_rendering()
        box = figure.legends[0].get_window_extent()
        assert all(figure.bbox.contains(*corner) for corner in box.corners())
        assert not any(box.overlaps(other.get_window_extent()) for other in (axes, *figure.texts))
    assert len({(line.get_color(), line.get_marker()) for line in key.values()}) == len(names)
    if size == "slide" and len(names) == 5:
        assert figure.get_figwidth() / figure.get_figheight() == 16 / 9
