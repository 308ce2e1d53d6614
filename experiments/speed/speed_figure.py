"""The chart of measured speedups, from what `mtpsim bench --json` printed.

python -m experiments.speed.speed_figure experiments/speed/results/bench.json \\
    experiments/speed/results/measured_speedup.png
"""

import json
from pathlib import Path
from typing import Any

import typer
from matplotlib.patches import Patch

from mtpsim.files import write_bytes
from mtpsim.report.canvas import FAINT, LOOKS, Canvas
from mtpsim.results.schema import Row
from mtpsim.settings import PLAIN

WIDTH = 0.38


def draw(canvas: Canvas, bench: dict[str, Any], modes: dict[str, list[Row]]) -> bytes:
    """A drafter's first row is at depth 5. If its fastest mode is another, that is its last."""
    (axes,) = canvas.axes()
    for place, (name, rows) in enumerate(modes.items()):
        colour = LOOKS[name].colour
        for x, row, fill in ((place - WIDTH / 2, rows[0], "white"), (place + WIDTH / 2, rows[-1], colour)):
            low, high = row["speedup_ci95"]
            axes.bar(x, row["speedup"], 0.9 * WIDTH, facecolor=fill, edgecolor=colour)
            axes.vlines(x, low, high, color=canvas.ink, lw=0.9)
            axes.text(x, high + 0.02, f"{row['speedup']:.2f}", ha="center", va="bottom", fontsize="x-small")
    axes.axhline(1, **canvas.guide())
    axes.set_xticks(range(len(modes)), [name.replace("+", "\n+") for name in modes])
    axes.set_ylabel("Speedup over plain decoding")
    key = {"depth 5": Patch(facecolor="white", edgecolor=FAINT), "--fastest": Patch(color=FAINT)}
    machine = bench["machine"]
    settings = [
        f"{Path(bench['model']['name']).name}, greedy, {bench['prompts']} prompts, "
        f"up to {bench['max_new_tokens']} new tokens. Whiskers are 95% intervals",
        f"{machine['processor']}, {machine['vector_instructions']}, {machine['threads']} threads",
    ]
    return canvas.finish(axes, "measured_speedup", "Measured speedup", "", settings, [], key).render("png")


def main(bench_json: Path, out: Path) -> None:
    bench = json.loads(bench_json.read_bytes())
    modes = dict[str, list[Row]]()
    for row in bench["decoding"]:
        if row["drafter"] != PLAIN:
            modes.setdefault(row["drafter"], []).append(row)
    canvas = Canvas("screen", modes)
    with canvas.in_style():
        write_bytes(out, draw(canvas, bench, modes))


if __name__ == "__main__":
    typer.run(main)
