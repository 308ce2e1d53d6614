"""A head's held-out acceptance along its training, by kind of text."""

from itertools import cycle
from typing import Any

from matplotlib.ticker import EngFormatter

from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.report.canvas import DASHES, INK, LOOKS, SPARE_COLOURS, Canvas
from mtpsim.results.spreadsheet import as_csv

ALL = "all"
COLOURS = [colour for colour in (*(look.colour for look in LOOKS.values()), *SPARE_COLOURS) if colour != "#000000"]


def curve_files(kind: str, record: dict[str, Any]) -> dict[str, bytes]:
    points = list(record["training"]["curve"])
    if parent := record["continued_from"]:
        start = {"acceptance_length": parent["held_out_acceptance_length"], "by_kind": parent["held_out_by_kind"]}
        points.insert(0, {"tokens": 0, **start})
    rows = [
        {"tokens": point["tokens"], "kind": name, "acceptance_length": length}
        for point in points
        for name, length in {ALL: point["acceptance_length"], **point["by_kind"]}.items()
    ]
    last = {row["kind"]: row["acceptance_length"] or 0 for row in rows}
    canvas = Canvas("screen", [])
    key = {}
    with canvas.in_style():
        (axes,) = canvas.axes()
        looks = dict(zip(sorted(last), zip(cycle(COLOURS), cycle(DASHES[:3])), strict=False))
        for name in sorted(last, key=lambda name: -last[name]):
            own = [(row["tokens"], row["acceptance_length"]) for row in rows if row["kind"] == name]
            colour, dashes, width = (INK, "-", 2.4) if name == ALL else (*looks[name], 1.2)
            (key[name],) = axes.plot(
                *zip(*own, strict=True), color=colour, ls=dashes, lw=width, marker="o", ms=2 * width
            )
        axes.set(xlabel="Tokens trained", ylabel="Acceptance length", xlim=(0, None), ylim=(1, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        prompts = f"{record['data']['held_out_prompts']} held-out prompts, greedy, depth {DEFAULT_DEPTH}"
        chart = canvas.finish(axes, "curve", f"Training {kind}", "", [record["target"]["name"], prompts], rows, key)
        return {"curve.png": chart.render("png"), "curve.csv": as_csv(rows)}
