"""`sweep`: every drafter, depth and temperature."""

from collections.abc import Iterable, Sequence
from typing import Any

from mtpsim.drafters.choice import Choice, choose_drafters
from mtpsim.drafters.user import DrafterOptions
from mtpsim.engine.verifier import verifier_named
from mtpsim.errors import MtpsimError
from mtpsim.policy import AUTO
from mtpsim.prompts.encoding import fit_to_template
from mtpsim.prompts.sources import Prompts, describe_source, gather_prompts
from mtpsim.replay.trace import replayable_verifier
from mtpsim.results.folder import earlier_request, require_room
from mtpsim.results.run import Run
from mtpsim.running.extending import extend_run, require_extendable
from mtpsim.running.fastest import Tuner
from mtpsim.running.plan import Plan, batch_flags, encode_for, methods_for
from mtpsim.running.turns import with_turns
from mtpsim.running.writing import Folder, write_run
from mtpsim.settings import (
    COMPARE_TOKENS,
    DEFAULT_DEPTHS,
    DEFAULT_MODEL,
    TURNS,
    Settings,
    batch_list,
    one_of,
    policy_list,
    temperature_list,
)
from mtpsim.targets.model import Model


def sweep(
    drafters: Sequence[Choice] | None = None,
    prompts: Prompts | None = None,
    *,
    depths: str | int | Iterable[int | str] = DEFAULT_DEPTHS,
    tree: str | int | Iterable[int] = 0,
    temperatures: str | float | Iterable[float] = 0.0,
    batch: str | int | Iterable[int] = 1,
    live: bool = False,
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
    **settings: Any,
) -> Run:
    """`compare` for every drafter, depth and temperature, replayed from one record of the target unless `live`."""
    for name in settings.keys() & {"depth", "temperature"}:
        raise MtpsimError(f"a sweep has no single {name}; give {name}s")
    checked = Settings(**{"max_new_tokens": COMPARE_TOKENS, **settings})
    policies, swept = policy_list(depths, tree), temperature_list(temperatures)
    batches = batch_list(batch)
    if not live and (any(swept) or not verifier_named(checked.verify).is_lossless):
        replayable_verifier(checked.verify)
    chosen, turns = gather_prompts(prompts, limit, every, prompt_field), one_of("--turns", turns, TURNS)
    require_room(out)
    if extend:
        require_extendable(out)
    target, built = choose_drafters(drafters, model, draft_model, drafter_options)
    if not live and (remembering := [drafter.name for drafter in built if drafter.remembers_requests]):
        raise MtpsimError(f"drafter {remembering[0]} remembers other requests, so it cannot be replayed; use --live")
    checked = fit_to_template(checked, target)
    encode_for(target, built, chosen, checked, quiet=True)  # a prompt that is too long is named before any timing
    methods = Tuner(target, earlier_request(out)).fit(methods_for(built, checked, policies, swept, batches))
    plan = Plan(target, with_turns(target, chosen, methods, progress) if turns == "all" else chosen, methods)

    named_depths = list(dict.fromkeys(AUTO if policy.adaptive else policy.depth for policy in policies))
    flags = {"depths": named_depths, "temperatures": swept, **batch_flags(methods)}
    flags |= {name: value for name, value in checked.flags.items() if name not in ("depth", "temperature")}
    if any(sizes := sorted({policy.tree for policy in policies})):
        flags["tree"] = sizes
    write = extend_run if extend else write_run
    return write(plan, {"settings": flags}, describe_source(prompts), out, replayed=not live, progress=progress)
