"""report.html: one file that loads nothing from elsewhere."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from mtpsim import __version__
from mtpsim.report.canvas import Chart
from mtpsim.report.captions import describe
from mtpsim.report.descriptions import drafter_lines
from mtpsim.report.diagnosis import Diagnosis
from mtpsim.report.findings import findings, reasons
from mtpsim.report.markup import Table
from mtpsim.report.opening import key_findings
from mtpsim.report.overlay import Overlay
from mtpsim.report.series import Result
from mtpsim.report.words import TENTH, describe_temperatures, model_name
from mtpsim.results.records import Output


class Viewer:
    """Every output, in the compact form that viewer.js draws. Methods that gave the same answer share it."""

    def __init__(self) -> None:
        self._prompts: dict[tuple[str, str | None], int] = {}
        self._answers: dict[tuple[tuple[str, ...], tuple[int, ...], bool, str], int] = {}
        self._outputs: dict[Result, list[Any]] = {}

    def add(self, result: Result, output: Output) -> None:
        prompt = self._prompts.setdefault((output.prompt, output.category), len(self._prompts))
        share = output.copied_share or 0
        copied = f"{share:.0%} copied" if share > TENTH else ""
        text = tuple(output.pieces), tuple(round(100 * prob) for prob in output.confidence), output.loops, copied
        lengths = [len(round_.tokens) for round_ in output.rounds]
        entry = [prompt, self._answers.setdefault(text, len(self._answers)), lengths, output.rejected, output.forgiven]
        self._outputs.setdefault(result, []).append(entry)

    def data(self, overlay: Overlay) -> dict[str, Any] | None:
        if not (shown := [result for result in overlay.results if result in self._outputs]):
            return None
        methods = [
            {
                "name": ", ".join(
                    [
                        result.series.name,
                        *([] if result.own_depth else [f"depth {result.depth}"]),
                        describe_temperatures([result.temperature]) + result.at_batch,
                    ]
                ),
                "outputs": self._outputs[result],
            }
            for result in shown
        ]
        first = next((index for index, result in enumerate(shown) if result in overlay.focused), 0)
        return {"prompts": list(self._prompts), "answers": list(self._answers), "methods": methods, "first": first}


def render_page(
    overlay: Overlay,
    charts: Sequence[Chart],
    drawings: Mapping[str, bytes],
    tables: Sequence[Table],
    diagnosis_tables: Sequence[Table],
    diagnoses: Mapping[Result, Diagnosis],
    viewer: Viewer,
    margin: float,
) -> bytes:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.get_template("report.html").render(
        models=", ".join(dict.fromkeys(map(model_name, overlay.runs))),
        settings=describe(overlay.results, timed=True),
        key_findings=key_findings(overlay),
        drafters=drafter_lines(overlay),
        findings=findings(overlay, margin=margin),
        has_lossy_rule=any(result.row.lossy_rule for result in overlay.results),
        charts=charts,
        rates={result.series.name: result.rounded_positions for result in overlay.focused if result.rounded_positions},
        drawings={name: base64.b64encode(svg).decode() for name, svg in drawings.items()},
        tables=tables,
        reasons=reasons(diagnoses),
        diagnosis_tables=diagnosis_tables,
        viewer=viewer.data(overlay),
        version=__version__,
    )
    return page.encode(errors="replace")
