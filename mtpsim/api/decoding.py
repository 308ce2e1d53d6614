"""`generate`, `compare` and `sweep`: from a request to its plan, and from that to a run."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from mtpsim.api.logs import read_log
from mtpsim.api.requests import CompareRequest, Folder, GenerateRequest, Models, RunRequest, SweepRequest, takes
from mtpsim.drafters.choice import Choice, choose_drafters
from mtpsim.engine.drafter import BaseDrafter
from mtpsim.engine.verifier import verifier_named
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
from mtpsim.running.turns import with_turns
from mtpsim.running.writing import write_run
from mtpsim.settings import TURNS, Settings, batch_list, one_of, policy_list, temperature_list
from mtpsim.targets.model import Model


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
    target, drafters, settings = _set_up(request, [request.drafter] if settings.policy.depth else [], prompts, settings)
    methods = methods_for(drafters, settings, [settings.policy], [settings.temperature])
    plan = Plan(target, prompts, _tuned(target, prompts, methods, request.fastest, request.out)[-1:])
    if request.out is None:
        return next(decode_prompts(plan, [0], False, request.on_tokens))[0]
    asked = as_asked(settings.flags, plan.methods, request.fastest)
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
    target, drafters, settings = _set_up(request, request.drafters, prompts, settings)
    methods = methods_for(drafters, settings, [settings.policy], [settings.temperature], batches)
    methods = _tuned(target, prompts, methods, request.fastest, request.out)
    asked = as_asked(settings.flags, methods, request.fastest)
    return _run(request, target, prompts, methods, asked, replayed=False)


@takes(SweepRequest)
def sweep(request: SweepRequest) -> Run:
    """`compare` for every drafter, depth and temperature, replayed from one record of the target unless `live`."""
    settings = request.settings
    policies = policy_list(request.depths, request.tree)
    temperatures = temperature_list(request.temperatures)
    batches = batch_list(request.batch)
    if not request.live and (any(temperatures) or not verifier_named(settings.verify).is_lossless):
        replayable_verifier(settings.verify)
    prompts = _checked_prompts(request)
    target, drafters, settings = _set_up(request, request.drafters, prompts, settings)
    methods = methods_for(drafters, settings, policies, temperatures, batches)
    methods = _tuned(target, prompts, methods, fastest=False, out=request.out)
    flags = swept_flags(settings, policies, temperatures)
    return _run(request, target, prompts, methods, as_asked(flags, methods), not request.live)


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
    request: Models, choices: Sequence[Choice] | None, prompts: list[Prompt], settings: Settings
) -> tuple[Model, list[BaseDrafter], Settings]:
    target, drafters = choose_drafters(choices, request.model, request.draft_model, request.drafter_options)
    settings = fit_to_template(settings, target)
    read_log(drafters, target, settings)
    encode_for(target, drafters, prompts, settings, quiet=True)  # a prompt that is too long is named before any timing
    return target, drafters, settings


def _tuned(
    target: Model, prompts: list[Prompt], methods: list[Method], fastest: bool, out: Folder | None
) -> list[Method]:
    settings = methods[0].settings
    lengths = [len(tokens) for _, tokens in encode_for(target, [], prompts, settings, quiet=True)]
    tuner = Tuner(target, earlier_request(out), context=fmean(lengths) + settings.max_new_tokens / 2)
    return list(map(tuner.fastest, methods)) if fastest else tuner.fit(methods)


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
    if one_of("--turns", request.turns, TURNS) == "all":
        prompts = with_turns(target, prompts, methods, request.progress)
    write = extend_run if request.extend else write_run
    plan = Plan(target, prompts, methods)
    source = describe_source(request.prompts)
    return write(plan, asked, source, request.out, replayed=replayed, progress=request.progress)
