"""`compare`: every drafter beside plain decoding, live."""

from collections.abc import Iterable, Sequence
from typing import Any

from mtpsim.drafters.choice import Choice, choose_drafters
from mtpsim.drafters.user import DrafterOptions
from mtpsim.prompts.encoding import fit_to_template
from mtpsim.prompts.sources import Prompts, describe_source, gather_prompts
from mtpsim.results.folder import require_room
from mtpsim.results.run import Run
from mtpsim.running.extending import extend_run, require_extendable
from mtpsim.running.plan import Plan, encode_for
from mtpsim.running.single import as_asked, checked_settings, tuned_methods
from mtpsim.running.turns import with_turns
from mtpsim.running.writing import Folder, write_run
from mtpsim.settings import COMPARE_TOKENS, DEFAULT_MODEL, TURNS, batch_list, one_of
from mtpsim.targets.model import Model


def compare(
    drafters: Sequence[Choice] | None = None,
    prompts: Prompts | None = None,
    *,
    model: str | Model = DEFAULT_MODEL,
    draft_model: str | Model | None = None,
    drafter_options: DrafterOptions | None = None,
    limit: int | None = None,
    every: int = 1,
    prompt_field: str | None = None,
    turns: str = "first",
    out: Folder | None = None,
    extend: bool = False,
    progress: bool = False,
    fastest: bool = False,
    batch: str | int | Iterable[int] = 1,
    **settings: Any,
) -> Run:
    """Decode each prompt plainly and with each drafter, and write a run folder.

    `drafters` are names, heads' folders or your own objects. `prompts` is a file's path, a public set's name or a
    list. `settings` are as for `generate`. With the same `out`, the same call goes on after a kill.
    """
    checked = checked_settings(COMPARE_TOKENS, settings, fastest)
    batches = batch_list(batch)
    chosen, turns = gather_prompts(prompts, limit, every, prompt_field), one_of("--turns", turns, TURNS)
    require_room(out)
    if extend:
        require_extendable(out)
    target, built = choose_drafters(drafters, model, draft_model, drafter_options)
    checked = fit_to_template(checked, target)
    encode_for(target, built, chosen, checked, quiet=True)  # a prompt that is too long is named before any timing
    methods = tuned_methods(target, built, checked, fastest, out, batches)
    plan = Plan(target, with_turns(target, chosen, methods, progress) if turns == "all" else chosen, methods)
    asked, write = as_asked(checked, methods, fastest), extend_run if extend else write_run
    return write(plan, asked, describe_source(prompts), out, replayed=False, progress=progress)
