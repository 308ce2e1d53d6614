"""The charts that every run folder gets."""

from mtpsim.files import write_bytes
from mtpsim.report.canvas import Canvas
from mtpsim.report.figures.breakdowns import position_acceptance
from mtpsim.report.figures.damage import gain_against_damage
from mtpsim.report.figures.depth import acceptance_length, speedup
from mtpsim.report.figures.load import speedup_against_batch, throughput
from mtpsim.report.figures.memory import memory
from mtpsim.report.overlay import Overlay
from mtpsim.results.run import Run

CHARTS = (
    acceptance_length,
    position_acceptance,
    speedup,
    speedup_against_batch,
    throughput,
    memory,
    gain_against_damage,
)


def draw_quick_charts(run: Run) -> None:
    overlay = Overlay([run])
    canvas = Canvas("screen", (row.drafter for row in run.rows))
    with canvas.in_style():
        for draw in CHARTS:
            if chart := draw(canvas, overlay):
                write_bytes(run.folder / f"{chart.name}.png", chart.render("png"))
