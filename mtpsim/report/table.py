"""A run in words and as a table."""

from rich import box
from rich.table import Table
from rich.text import Text

from mtpsim.results.folder import Run


def figure(value: float | None, template: str = "{:.2f}") -> str:
    return "-" if value is None else template.format(value)


def describe_settings(run: Run) -> str:
    request = run.about["request"]
    settings, count = request["settings"], request["prompts"]["count"]
    sampling = ["greedy"]
    if settings["temperature"]:
        sampling = [f"temperature {settings['temperature']:g}"]
        sampling += [f"top-p {settings['top_p']:g}"] * (settings["top_p"] < 1)
        sampling += [f"top-k {settings['top_k']}"] * (settings["top_k"] > 0)
        sampling += ["greedy drafts" if settings["greedy_drafts"] else "sampled drafts"]
    model = request["model"]["name"].rstrip("/").split("/")[-1]
    amount = f"{count} prompt{'s' * (count > 1)}, up to {settings['max_new_tokens']} new tokens"
    return ", ".join([model, *sampling, f"depth {settings['depth']}", amount])


def describe_hardware(run: Run) -> str:
    machine, runner = run.about["machine"], run.about["request"]["runner"]
    instructions = f" ({machine['vector_instructions']})" if runner == "tuned" else ""
    hardware = machine["accelerator"] or f"{machine['processor']}, {machine['threads']} threads"
    return f"{hardware}, {runner} runner{instructions}"


def results_table(run: Run) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("drafter", overflow="fold")
    for heading in ("acceptance\nlength", "acceptance\nrate", "tokens/s", "speedup", "first\ntoken", "same as\nplain"):
        table.add_column(heading, justify="right")
    for row in run.results:
        table.add_row(
            Text(row["drafter"]),
            figure(row["acceptance_length"]),
            figure(row["acceptance_rate"], "{:.1%}"),
            figure(row["tokens_per_second"], "{:.1f}"),
            figure(row["speedup"], "{:.2f}x"),
            figure(row["first_token_seconds"], "{:.2f} s"),
            figure(row["same_as_plain"], f"{{}}/{row['prompts']}"),
        )
    return table
