"""`generate`, `compare` and `sweep`: from a request to its plan, and from that to a run."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from mtpsim.api.logs import read_log
from mtpsim.api.requests import CompareRequest, Folder, GenerateRequest, RunRequest, SweepRequest, takes
from mtpsim.drafters.choice import Choice, choose_drafters
from mtpsim.engine.drafter import BaseDrafter
from mtpsim.engine.lossy import LossyRule
from mtpsim.errors import MtpsimError
from mtpsim.policy import AUTO, FASTEST, DraftPolicy
from mtpsim.prompts.encoding import fit_to_template
from mtpsim.prompts.prompt import Prompt
from mtpsim.prompts.sources import describe_source, gather_prompts
from mtpsim.replay.trace import replayable_verifier
from mtpsim.results.folder import earlier_request, require_room
from mtpsim.results.records import Output
from mtpsim.results.run import Run
from mtpsim.running.extending import extend_run, require_extendable
from mtpsim.running.fastest import Tuner
from mtpsim.running.live import decode_prompts
from mtpsim.running.plan import Method, Plan, encode_for, methods_for
from mtpsim.running.rules import choose_rules, with_rules
from mtpsim.running.turns import with_turns
from mtpsim.running.writing import write_run
from mtpsim.settings import TURNS, Settings, batch_list, one_of, policy_list, temperature_list
from mtpsim.targets.model import Model


class _Parts(NamedTuple):
    """What a request names, opened and checked. No weights are loaded yet."""

    target: Model
    drafters: list[BaseDrafter]
    rules: list[LossyRule]
    settings: Settings
    context: float  # of the run's mean token


@takes(GenerateRequest)
def generate(request: GenerateRequest) -> Output:
    """Answer one prompt with one drafter. It writes a run folder only if `out` is given.

    `prompt` is text, or any row that `compare` takes. `on_tokens` gets each round's tokens as they come; all but the
    last are accepted drafts.
    """
    settings = request.settings
    row = Prompt(request.prompt, origin="the prompt") if isinstance(request.prompt, str) else request.prompt
    prompts = gather_prompts([row])
    if request.out is not None:
        require_room(request.out)
    parts = _set_up(request, [request.drafter] if settings.policy.depth else [], prompts, settings)
    if len(parts.rules) > 1:
        raise MtpsimError("generate takes one value for each --verify-option; `mtpsim compare` runs several")
    methods = _methods(parts, [settings.policy], [settings.temperature], [1], request.out, request.fastest)
    plan = Plan(parts.target, prompts, methods[-1:])
    if request.out is None:
        return next(decode_prompts(plan, [0], False, request.on_tokens))[0]
    asked = as_asked(parts.settings.flags, plan.methods, request.fastest)
    return write_run(plan, asked, None, request.out, listener=request.on_tokens).outputs[0]


@takes(CompareRequest)
def compare(request: CompareRequest) -> Run:
    """Decode each prompt plainly and with each drafter, and write a run folder.

    `drafters` are names, heads' folders or your own objects. `prompts` is a file's path, a public set's name or a
    list. With the same `out`, the same call goes on after a kill.
    """
    settings = request.settings
    batches = batch_list(request.batch)
    prompts = _checked_prompts(request)
    parts = _set_up(request, request.drafters, prompts, settings)
    methods = _methods(parts, [settings.policy], [settings.temperature], batches, request.out, request.fastest)
    asked = as_asked(parts.settings.flags, methods, request.fastest)
    return _run(request, parts.target, prompts, methods, asked, replayed=False)


@takes(SweepRequest)
def sweep(request: SweepRequest) -> Run:
    """`compare` for every drafter, depth and temperature, replayed from one record of the target.

    With `live`, or under a lossy rule, each is decoded.
    """
    settings = request.settings
    policies = policy_list(request.depths, request.tree)
    temperatures = temperature_list(request.temperatures)
    batches = batch_list(request.batch)
    is_replayed = not request.live and request.lossy_rule is None
    if is_replayed and any(temperatures):
        replayable_verifier(settings.verify)
    prompts = _checked_prompts(request)
    parts = _set_up(request, request.drafters, prompts, settings)
    methods = _methods(parts, policies, temperatures, batches, request.out)
    asked = as_asked(swept_flags(parts.settings, policies, temperatures), methods)
    return _run(request, parts.target, prompts, methods, asked, is_replayed)


def swept_flags(settings: Settings, policies: Sequence[DraftPolicy], temperatures: list[float]) -> dict[str, Any]:
    """As run.json records them."""
    depths = list(dict.fromkeys(AUTO if policy.adaptive else policy.depth for policy in policies))
    flags: dict[str, Any] = {"depths": depths, "temperatures": temperatures}
    flags |= {name: value for name, value in settings.flags.items() if name not in ("depth", "temperature")}
    if any(sizes := sorted({policy.tree for policy in policies})):
        flags["tree"] = sizes
    return flags


def _checked_prompts(request: RunRequest) -> list[Prompt]:
    """All that can be refused before a model is opened."""
    prompts = gather_prompts(request.prompts, request.limit, request.every, request.prompt_field)
    one_of("--turns", request.turns, TURNS)
    require_room(request.out)
    if request.extend:
        require_extendable(request.out)
    return prompts


def _set_up(
    request: GenerateRequest | CompareRequest | SweepRequest,
    choices: Sequence[Choice] | None,
    prompts: list[Prompt],
    settings: Settings,
) -> _Parts:
    """A prompt that is too long is named here, before any timing."""
    target, drafters = choose_drafters(choices, request.model, request.draft_model, request.drafter_options)
    rules = choose_rules(request.lossy_rule, request.verify_options, target)
    settings = fit_to_template(settings, target)
    read_log(drafters, target, settings)
    lengths = [len(tokens) for _, tokens in encode_for(target, drafters, prompts, settings, quiet=True)]
    return _Parts(target, drafters, rules, settings, context=fmean(lengths) + settings.max_new_tokens / 2)


def _methods(
    parts: _Parts,
    policies: Sequence[DraftPolicy],
    temperatures: Sequence[float],
    batches: Sequence[int],
    out: Folder | None,
    fastest: bool = False,
) -> list[Method]:
    if parts.rules and any(policy.tree for policy in policies):
        raise MtpsimError(f"--verify {parts.rules[0].name} is a rule for chains; leave out it or --tree")
    methods = methods_for(parts.drafters, parts.settings, policies, temperatures, batches)
    tuner = Tuner(parts.target, earlier_request(out), parts.context)
    return with_rules(list(map(tuner.fastest, methods)) if fastest else tuner.fit(methods), parts.rules)


def as_asked(flags: dict[str, Any], methods: Sequence[Method], fastest: bool = False) -> dict[str, Any]:
    """For run.json. It has what `fastest` chose, so that a killed run goes on under the same policies."""
    if (batches := sorted({method.batch for method in methods})) != [1]:
        flags = flags | {"batches": batches}
    if not fastest:
        return {"settings": flags}
    chosen = {method.tuning_key: [method.policy.depth, method.policy.mode] for method in methods}
    policies = {method.tuning_key: method.policy.fields for method in methods}
    return {"settings": flags | {"depth": FASTEST, "chosen": chosen}, "policies": policies}


def _run(
    request: RunRequest,
    target: Model,
    prompts: list[Prompt],
    methods: list[Method],
    asked: dict[str, Any],
    replayed: bool,
) -> Run:
    if request.turns.lower() == "all":
        prompts = with_turns(target, prompts, methods, request.progress)
    write = extend_run if request.extend else write_run
    plan = Plan(target, prompts, methods)
    source = describe_source(request.prompts)
    return write(plan, asked, source, request.out, replayed=replayed, progress=request.progress)
