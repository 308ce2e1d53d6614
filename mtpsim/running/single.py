"""The methods of a run at one policy and temperature, as `generate` and `compare` make it."""

from collections.abc import Sequence
from typing import Any

from mtpsim.engine.drafter import BaseDrafter
from mtpsim.errors import MtpsimError
from mtpsim.policy import FASTEST
from mtpsim.results.folder import earlier_request
from mtpsim.running.fastest import Tuner
from mtpsim.running.plan import Method, batch_flags, methods_for
from mtpsim.running.writing import Folder
from mtpsim.settings import Settings
from mtpsim.targets.model import Model


def checked_settings(max_new_tokens: int, given: dict[str, Any], fastest: bool) -> Settings:
    if fastest and (name := next((name for name in ("depth", "tree") if name in given), None)):
        raise MtpsimError(f"--fastest chooses the depth and the tree itself; leave out it or --{name}")
    return Settings.of(**{"max_new_tokens": max_new_tokens, **given})


def tuned_methods(
    target: Model,
    drafters: Sequence[BaseDrafter],
    settings: Settings,
    fastest: bool,
    out: Folder | None,
    batches: Sequence[int] = (1,),
) -> list[Method]:
    """Plain decoding, then each drafter, at each batch size."""
    tuner = Tuner(target, earlier_request(out))
    methods = methods_for(drafters, settings, [settings.policy], [settings.temperature], batches)
    return list(map(tuner.fastest, methods)) if fastest else tuner.fit(methods)


def as_asked(settings: Settings, methods: Sequence[Method], fastest: bool) -> dict[str, Any]:
    """With what `fastest` chose, so that a killed run goes on under the same policies."""
    flags = settings.flags | batch_flags(methods)
    if not fastest:
        return {"settings": flags}
    chosen = {method.tuning_key: [method.policy.depth, method.policy.mode] for method in methods}
    policies = {method.tuning_key: method.policy.fields for method in methods}
    return {"settings": flags | {"depth": FASTEST, "chosen": chosen}, "policies": policies}
