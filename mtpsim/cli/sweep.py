"""`mtpsim sweep`"""

from typing import Annotated

from typer import Option

import mtpsim
from mtpsim.cli import options
from mtpsim.cli.summary import print_summary
from mtpsim.policy import MAX_DEPTH
from mtpsim.settings import COMPARE_TOKENS, DEFAULT_DEPTHS, DEFAULT_MODEL, DEFAULT_VERIFIER


def sweep(
    drafters: options.Drafters = None,
    depths: Annotated[
        str, Option("--depths", "--depth", help=f"Such as 1-5, 1,3,8 or 1-3,auto; up to {MAX_DEPTH}.")
    ] = DEFAULT_DEPTHS,
    tree: Annotated[str, Option("--tree", help="Sizes of trees, such as 0,5,11; 0 is a chain.")] = "0",
    temperatures: Annotated[str, Option("--temperatures", "--temperature", help="Such as 0,0.7,1; 0 is greedy.")] = "0",
    batch: options.Batch = "1",
    live: Annotated[bool, Option("--live", help="Decode every combination for real, and measure its speed.")] = False,
    prompts: options.PromptSource = None,
    limit: options.Limit = None,
    every: options.Every = 1,
    prompt_field: options.PromptField = None,
    turns: options.Turns = "first",
    model: options.ModelName = DEFAULT_MODEL,
    draft_model: options.DraftModel = None,
    device: options.Device = "auto",
    runner: options.Runner = "auto",
    dtype: options.Dtype = "auto",
    device_map: options.DeviceMap = None,
    max_new_tokens: options.MaxNewTokens = COMPARE_TOKENS,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    greedy_drafts: options.GreedyDrafts = False,
    verify: options.Verify = DEFAULT_VERIFIER,
    seed: options.Seed = 0,
    raw: options.Raw = False,
    system: options.System = None,
    template_kwargs: options.TemplateKwargs = None,
    drafter_options: options.DrafterOption = None,
    out: options.RunFolder = None,
    extend: options.Extend = False,
    as_json: options.Json = False,
) -> None:
    """Run the target once, then replay every drafter and depth against its answers."""
    run = mtpsim.sweep(
        drafters,
        prompts,
        depths=depths,
        tree=tree,
        temperatures=temperatures,
        batch=batch,
        live=live,
        model=mtpsim.Model(model, device=device, runner=runner, dtype=dtype, device_map=device_map),
        draft_model=draft_model,
        limit=limit,
        every=every,
        prompt_field=prompt_field,
        turns=turns,
        out=out,
        extend=extend,
        progress=True,
        max_new_tokens=max_new_tokens,
        top_p=top_p,
        top_k=top_k,
        greedy_drafts=greedy_drafts,
        seed=seed,
        verify=verify,
        raw=raw,
        system=system,
        template_kwargs=template_kwargs,
        drafter_options=drafter_options,
    )
    print_summary(run, as_json)
