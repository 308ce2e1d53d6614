"""Decode every method for real."""

from collections.abc import Iterator, Sequence

from mtpsim.engine.decoder import Decoder, Listener
from mtpsim.progress import progress_bar
from mtpsim.results.records import IMPOSSIBLE_SPEEDUP, MOST_CONTENTION, Output
from mtpsim.running.plan import Plan
from mtpsim.timing.load import LoadMeter

ATTEMPTS = 3
LEAST_SECONDS_TO_JUDGE = 0.1


def decode_prompts(
    plan: Plan, indices: Sequence[int], progress: bool, listener: Listener | None = None
) -> Iterator[list[Output]]:
    _warm_up(plan)
    with progress_bar("Decoding", len(plan.prompts), "prompts", progress, len(plan.prompts) - len(indices)) as bar:
        for index in indices:
            decoder = Decoder(plan.target, plan.tokens[index], plan.settings.max_new_tokens, plan.prompts[index].stop)
            for _ in range(ATTEMPTS):
                if not _was_disturbed(outputs := _decode(plan, index, decoder, listener or (lambda _: None))):
                    break
            yield outputs
            bar.update()


def _warm_up(plan: Plan) -> None:
    """Load weights and compile kernels before any clock runs."""
    decoder = Decoder(plan.target, plan.tokens[0][:8], max_new_tokens=min(4, plan.settings.max_new_tokens))
    for method in {(method.name, method.policy.mode): method for method in plan.methods}.values():
        decoder.decode(*method)


def _decode(plan: Plan, index: int, decoder: Decoder, listener: Listener) -> list[Output]:
    """Every method on one prompt. The order rotates from prompt to prompt, so that no method is always first."""
    count, timed = len(plan.methods), {}
    for turn in ((index + offset) % count for offset in range(count)):
        meter = LoadMeter()
        timed[turn] = decoder.decode(*plan.methods[turn], listener, plan.repeats[index]), meter.contention()
    decoded, contention = zip(*(timed[turn] for turn in range(count)), strict=True)
    return plan.outputs(index, decoded, contention)


def _was_disturbed(outputs: list[Output]) -> bool:
    """Whether the load changed from one method to the next, or a method was faster than it can be."""
    judged = [output for output in outputs if output.seconds > LEAST_SECONDS_TO_JUDGE]
    loads = [output.contention or 0 for output in judged]
    steps = {output.temperature: output.seconds / len(output.rounds) for output in judged if not output.depth}
    too_fast = any(
        IMPOSSIBLE_SPEEDUP * output.seconds < len(output.rounds) * steps.get(output.temperature, 0)
        for output in outputs
    )
    return too_fast or (bool(loads) and max(loads) - min(loads) > 2 * MOST_CONTENTION)
