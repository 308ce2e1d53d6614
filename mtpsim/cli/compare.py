"""`mtpsim compare`"""

import mtpsim
from mtpsim.cli import options
from mtpsim.cli.summary import print_summary
from mtpsim.settings import COMPARE_TOKENS, DEFAULT_MODEL, DEFAULT_VERIFIER


def compare(
    drafters: options.Drafters = None,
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
    depth: options.DepthOrAuto = None,
    tree: options.Tree = None,
    fastest: options.Fastest = False,
    batch: options.Batch = "1",
    max_new_tokens: options.MaxNewTokens = COMPARE_TOKENS,
    temperature: options.Temperature = 0.0,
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
    """Decode prompts plainly and with each drafter; tabulate and chart acceptance and speed."""
    run = mtpsim.compare(
        drafters,
        prompts,
        model=mtpsim.Model(model, device=device, runner=runner, dtype=dtype, device_map=device_map),
        draft_model=draft_model,
        limit=limit,
        every=every,
        prompt_field=prompt_field,
        turns=turns,
        out=out,
        extend=extend,
        progress=True,
        fastest=fastest,
        batch=batch,
        **options.given(depth=depth, tree=tree),
        max_new_tokens=max_new_tokens,
        temperature=temperature,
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
