"""A measured server's throughput against concurrency."""

from typing import Any

from matplotlib.ticker import NullLocator

from mtpsim.report.canvas import Canvas, Chart
from mtpsim.report.overlay import Overlay, describe


def throughput(canvas: Canvas, overlay: Overlay) -> Chart | None:
    served = [result for result in overlay.focused or overlay.plain if result.run.served]
    if not (results := [result for result in served if len(result.run.summary["load"]) > 1]):
        return None
    (axes,), key = canvas.axes(), canvas.key(result.series for result in results)
    rows = [{**result.key, **row} for result in results for row in result.run.summary["load"]]
    for result in results:
        load = result.run.summary["load"]
        levels = [row["concurrency"] for row in load]
        canvas.line(axes, result.series, levels, [row["tokens_per_second"] for row in load])
        if load[0]["baseline_tokens_per_second"]:
            look: dict[str, Any] = {**canvas.line_style(result.series), "ls": ":", "mfc": "white"}
            name = "without drafting" if len(results) == 1 else f"baseline of {result.series.name}"
            (key[name],) = axes.plot(levels, [row["baseline_tokens_per_second"] for row in load], **look)
    axes.set(xscale="log", xlabel="Requests at once", ylabel="Tokens per second, in total", ylim=(0, None))
    axes.set_xticks(ticks := sorted({row["concurrency"] for row in rows}), map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    settings = describe(results, every_load=True)
    return canvas.finish(
        axes, "throughput", "Throughput against concurrency", "Prompt passes are included.", settings, rows, key
    )
