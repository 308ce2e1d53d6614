"""`generate`: one answer."""

from typing import Any

from mtpsim.drafters.choice import Choice, choose_drafters
from mtpsim.drafters.user import DrafterOptions
from mtpsim.engine.answer import Listener
from mtpsim.prompts.encoding import fit_to_template
from mtpsim.prompts.prompt import Prompt
from mtpsim.prompts.sources import PromptRow, gather_prompts
from mtpsim.results.folder import require_room
from mtpsim.results.records import Output
from mtpsim.running.live import decode_prompts
from mtpsim.running.plan import Plan, encode_for
from mtpsim.running.single import as_asked, checked_settings, tuned_methods
from mtpsim.running.writing import Folder, write_run
from mtpsim.settings import DEFAULT_MODEL, GENERATE_TOKENS
from mtpsim.targets.model import Model


def generate(
    prompt: PromptRow,
    drafter: Choice = "mtp",
    *,
    model: str | Model = DEFAULT_MODEL,
    draft_model: str | Model | None = None,
    drafter_options: DrafterOptions | None = None,
    out: Folder | None = None,
    on_tokens: Listener | None = None,
    fastest: bool = False,
    **settings: Any,
) -> Output:
    """Answer one prompt with one drafter. It writes a run folder only if `out` is given.

    `prompt` is text, or any row that `compare` takes. `settings` are depth, tree and the fields of Settings.
    `on_tokens` gets each round's tokens as they come; all but the last are accepted drafts.
    """
    checked = checked_settings(GENERATE_TOKENS, settings, fastest)
    prompts = gather_prompts([Prompt(prompt, origin="the prompt") if isinstance(prompt, str) else prompt])
    if out is not None:
        require_room(out)
    target, drafters = choose_drafters([drafter] if checked.policy.depth else [], model, draft_model, drafter_options)
    checked = fit_to_template(checked, target)
    encode_for(target, drafters, prompts, checked, quiet=True)  # a prompt that is too long is named before any timing
    plan = Plan(target, prompts, tuned_methods(target, drafters, checked, fastest, out)[-1:])
    if out is None:
        return next(decode_prompts(plan, [0], False, on_tokens))[0]
    return write_run(plan, as_asked(checked, plan.methods, fastest), None, out, listener=on_tokens).outputs[0]
