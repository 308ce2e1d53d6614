"""`mtpsim compare`"""

import json
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Option

import mtpsim
from mtpsim.cli import options
from mtpsim.report.table import describe_hardware, describe_settings, results_table
from mtpsim.settings import COMPARE_TOKENS, DEFAULT_DEPTH, DEFAULT_MODEL, DRAFTERS


def compare(
    drafters: Annotated[
        str | None, Option(help="Names or heads' folders, separated by commas.", show_default=",".join(DRAFTERS))
    ] = None,
    prompts: options.PromptFile = None,
    limit: Annotated[
        int | None, Option(help="Take the first N prompts.", show_default="all of a file; 12 of the 60 built in")
    ] = None,
    model: options.ModelName = DEFAULT_MODEL,
    draft_model: options.DraftModel = None,
    device: options.Device = "cpu",
    runner: options.Runner = "auto",
    depth: options.Depth = DEFAULT_DEPTH,
    max_new_tokens: options.MaxNewTokens = COMPARE_TOKENS,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    greedy_drafts: options.GreedyDrafts = False,
    seed: options.Seed = 0,
    raw: options.Raw = False,
    out: Annotated[
        Path | None,
        Option(help="The run folder.", show_default="a new one under runs/", rich_help_panel=options.OUTPUT),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Decode prompts plainly and with each drafter; tabulate and chart acceptance and speed."""
    run = mtpsim.compare(
        drafters,
        prompts,
        model=mtpsim.Model(model, device=device, runner=runner),
        draft_model=draft_model,
        limit=limit,
        out=out,
        progress=True,
        depth=depth,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        greedy_drafts=greedy_drafts,
        seed=seed,
        raw=raw,
    )
    if as_json:
        print(json.dumps(run.summary))
        return
    print(f"\n{describe_settings(run)}\n{describe_hardware(run)}\n")
    Console().print(results_table(run))
    print(f"\nCharts and records: {run.folder}")
