"""A block at once against step by step: `dspark` and `mtp` at equal budgets on a small target, for docs/findings.md.

python -m experiments.findings.claims_blocks FOLDER           # trains and counts; goes on after a kill
python -m experiments.findings.claims_blocks FOLDER --time    # then decodes live, on an idle machine
python -m experiments.findings.claims_blocks                  # only redraws, from results/claims/blocks.json
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import msgspec
import typer
from matplotlib.axes import Axes

import mtpsim
from experiments.findings.claims_figures import MEASURED
from experiments.findings.claims_variants import EPOCHS, SMALL_MODEL
from mtpsim.files import write_bytes
from mtpsim.heads.store import StoredHead
from mtpsim.machine import describe_machine, keep_freed_memory
from mtpsim.prompts.sources import describe_source, gather_prompts
from mtpsim.report.canvas import LOOKS, SPARE_COLOURS, Canvas
from mtpsim.results.intervals import Sums, by_prompt, interval, paired_interval, pooled
from mtpsim.results.records import Output
from mtpsim.results.schema import Row
from mtpsim.results.spreadsheet import as_csv
from mtpsim.training.corpus import Corpus
from mtpsim.training.held_out import held_out_scores

RESULTS = MEASURED.with_name("blocks.json")
TOKENS = 200_000
TRIAL_TOKENS = 60_000
TRIAL_PROMPTS = 40  # of the corpus's own held-out ones, which are in no evaluation set
RATES = (0.0005, 0.001, 0.002)
NEW_TOKENS = 128
DEPTHS = (1, 2, 3, 5, 7)
TIMED_DEPTHS = (2, 7)
TIMED_EVERY = 12  # of the prompts that are counted
COLOURS = {"mtp": LOOKS["mtp"].colour, "dspark": SPARE_COLOURS[1]}


class Counts(msgspec.Struct):
    """Of one method, with an entry for each prompt. All but `all_text` are of the rounds that start in new text."""

    drafter: str
    depth: int
    temperature: float
    tokens: list[int] = []
    rounds: list[int] = []
    draft_microseconds: list[int] = []
    microseconds: list[int] = []
    all_text: list[tuple[int, int]] = []  # tokens and rounds


class Measured(msgspec.Struct, kw_only=True):
    format: int = 1
    model: str = SMALL_MODEL
    prompt_source: str | None
    trials: dict[str, float | None]  # the held-out acceptance length of `dspark`, by its loss and rate
    heads: dict[str, Row]  # by their folders
    replayed: list[Counts]
    live: list[Counts] = []
    machine: Row = {}
    contention: float | None = None


def trial(folder: Path, target: mtpsim.Model, loss: str, rate: float) -> float | None:
    out = folder / "trials" / f"{loss}-{rate}"
    mtpsim.train("dspark", out, model=target, tokens=TRIAL_TOKENS, epochs=1, loss=loss, learning_rate=rate)
    (score,) = held_out_scores([StoredHead(out).module()], target, Corpus(target).held_out(TRIAL_PROMPTS))
    print(f"{loss} at {rate}: held-out acceptance length {score.acceptance_length}", flush=True)
    return score.acceptance_length


def train(folder: Path, target: mtpsim.Model) -> tuple[dict[str, float | None], dict[str, Row]]:
    """The recipe was tuned for `mtp`, so `dspark` first gets a short trial of its rate, and then of its paper's loss.

    A short trial can favour a low rate, so the whole training is also done at the highest, and the better head stays.
    """
    trials = {("kl", rate): trial(folder, target, "kl", rate) for rate in RATES}
    _, rate = max(trials, key=lambda tried: trials[tried] or 0)
    trials["l1", rate] = trial(folder, target, "l1", rate)
    loss, rate = max(trials, key=lambda tried: trials[tried] or 0)
    lengths = {f"{loss} at {rate}": length for (loss, rate), length in trials.items()}

    budget: dict[str, Any] = {"model": target, "tokens": TOKENS, "epochs": EPOCHS}
    whole = {
        f"dspark-{each}": mtpsim.train("dspark", folder / f"dspark-{each}", **budget, loss=loss, learning_rate=each)
        for each in sorted({rate, max(RATES)})
    }
    lengths |= {name: record["held_out_acceptance_length"] for name, record in whole.items()}
    best = max(whole, key=lambda name: lengths[name] or 0)
    records = {"mtp": mtpsim.train("mtp", folder / "mtp", **budget), best: whole[best]}
    heads: dict[str, Row] = {
        name: {
            "parameters": record["parameters"],
            "text": record["data"]["text"],
            "tokens": record["data"]["tokens"],
            "loss": record["recipe"]["loss"],
            "learning_rate": record["recipe"]["learning_rate"],
            "curve": [(point["tokens"], point["acceptance_length"]) for point in record["training"]["curve"]],
        }
        for name, record in records.items()
    }
    return lengths, heads


def counted(outputs: list[Output]) -> list[Counts]:
    methods: dict[tuple[str, int, float], Counts] = {}
    for output in sorted(outputs, key=lambda output: output.prompt_index):
        method = output.drafter.partition(":")[0], output.depth, output.temperature
        counts = methods.setdefault(method, Counts(*method))
        rounds = output.new_text_rounds
        counts.tokens.append(sum(len(round_.tokens) for round_ in rounds))
        counts.rounds.append(len(rounds))
        counts.all_text.append((len(output.token_ids) - 1, len(output.rounds)))
        if not output.replayed:
            drafting = sum(round_.draft_seconds for round_ in rounds)
            counts.draft_microseconds.append(round(1e6 * drafting))
            counts.microseconds.append(round(1e6 * (drafting + sum(round_.verify_seconds for round_ in rounds))))
    return list(methods.values())


def sums(tops: Sequence[float], bottoms: Sequence[int]) -> Sums:
    pairs = enumerate(zip(tops, bottoms, strict=True))
    return by_prompt((str(prompt), top, bottom) for prompt, (top, bottom) in pairs)


def rows_of(figure: str, values: list[tuple[Counts, Sums]]) -> list[Row]:
    """Each method's figure, and its paired difference from that of `mtp` at the same depth."""
    of_mtp = {(counts.depth, counts.temperature): own for counts, own in values if counts.drafter == "mtp"}
    rows = []
    for counts, own in values:
        other = of_mtp[counts.depth, counts.temperature]
        numbers = [pooled(own), *(interval(own) or ()), (pooled(own) or 0) - (pooled(other) or 0)]
        numbers += paired_interval(own, other) or ()
        names = "value", "low", "high", "difference", "difference_low", "difference_high"
        about = {"drafter": counts.drafter, "depth": counts.depth, "temperature": counts.temperature}
        rounded = {name: round(number or 0, 3) for name, number in zip(names, numbers, strict=True)}
        rows.append({"figure": figure, **about, "prompts": len(own), **rounded})
    return rows


def all_rows(measured: Measured) -> list[Row]:
    replayed = [counts for counts in measured.replayed if counts.depth]
    rows = rows_of("length", [(counts, sums(counts.tokens, counts.rounds)) for counts in replayed])
    all_text = [(counts, sums(*zip(*counts.all_text, strict=True))) for counts in replayed]
    rows += rows_of("length over all text", all_text)
    if live := [counts for counts in measured.live if counts.depth]:
        (plain,) = (counts for counts in measured.live if not counts.depth)
        steps = [total / max(1, tokens) for total, tokens in zip(plain.microseconds, plain.tokens, strict=True)]

        def plainly(tokens: list[int]) -> list[float]:
            return [count * step for count, step in zip(tokens, steps, strict=True)]

        rows += rows_of("speedup", [(counts, sums(plainly(counts.tokens), counts.microseconds)) for counts in live])
        drafting = [(each, sums(each.draft_microseconds, list(map(round, plainly(each.rounds))))) for each in live]
        rows += rows_of("drafting", drafting)
    return rows


def plot(axes: Axes, rows: list[Row], label: str) -> dict[str, object]:
    key: dict[str, object] = {}
    for (name, colour), marker in zip(COLOURS.items(), "os", strict=True):
        own = [row for row in rows if row["drafter"] == name]
        depths = [row["depth"] for row in own]
        axes.vlines(depths, [row["low"] for row in own], [row["high"] for row in own], color=colour)
        key[name] = axes.plot(depths, [row["value"] for row in own], color=colour, marker=marker)[0]
    axes.set(xlabel="Depth", ylabel=label, xticks=sorted({row["depth"] for row in rows}))
    return key


def draw(measured: Measured) -> None:
    rows = all_rows(measured)
    panels = {"length": "Acceptance length", "drafting": "Drafting, in plain steps", "speedup": "Speedup"}
    greedy = {name: [row for row in rows if row["figure"] == name and not row["temperature"]] for name in panels}
    canvas = Canvas("screen", [])
    with canvas.in_style():
        every = canvas.axes(len(panels), shared=False)
        keys = [plot(axes, greedy[name], label) for axes, (name, label) in zip(every, panels.items(), strict=True)]
        counts = [max((row["prompts"] for row in greedy[name]), default=0) for name in ("length", "speedup")]
        note = (
            f"{measured.model.split('/')[-1]}, greedy, on new text. {counts[0]} prompts of {measured.prompt_source}, "
            f"of which {counts[1]} were timed live on {measured.machine.get('processor')}. "
            "Bars are 95% intervals over prompts"
        )
        chart = canvas.finish(every[0], "blocks", "A block at once against step by step", "", [note], rows, keys[0])
        write_bytes(RESULTS.with_suffix(".png"), chart.render("png"))
    write_bytes(RESULTS.with_suffix(".csv"), as_csv(rows))


def main(
    folder: Annotated[Path | None, typer.Argument()] = None,
    prompts: str = "spec-bench",
    every: int = 4,
    time: Annotated[bool, typer.Option("--time")] = False,
) -> None:
    if folder is not None:
        keep_freed_memory()
        target = mtpsim.Model(SMALL_MODEL)
        chosen = gather_prompts(prompts, every=every)
        if time:
            measured = msgspec.json.decode(RESULTS.read_bytes(), type=Measured)
            heads = [folder / name for name in measured.heads]
            timed = chosen[::TIMED_EVERY]
            run = mtpsim.sweep(
                heads,
                timed,
                model=target,
                depths=TIMED_DEPTHS,
                max_new_tokens=NEW_TOKENS,
                live=True,
                out=folder / "live",
            )
            measured.live = counted(run.outputs)
            measured.machine = describe_machine(target.device)
            measured.contention = round(fmean(output.contention or 0 for output in run.outputs), 3)
        else:
            trials, about = train(folder, target)
            heads = [folder / name for name in about]
            run = mtpsim.sweep(
                heads, chosen, model=target, depths=DEPTHS, max_new_tokens=NEW_TOKENS, out=folder / "replayed"
            )
            replayed = counted(run.outputs)
            measured = Measured(prompt_source=describe_source(prompts), trials=trials, heads=about, replayed=replayed)
        write_bytes(RESULTS, msgspec.json.encode(measured))
    draw(msgspec.json.decode(RESULTS.read_bytes(), type=Measured))


if __name__ == "__main__":
    typer.run(main)
