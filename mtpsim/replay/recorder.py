"""The target answers many prompts at once. Each answer is the one that plain decoding gives."""

from collections.abc import Iterator, Sequence

from mtpsim.engine.answer import Answer, Prefill, Request
from mtpsim.engine.drafter import Needs
from mtpsim.engine.scheduler import Scheduler, memory_budget
from mtpsim.replay.trace import Trace, kept_tensors
from mtpsim.targets.model import Model

# Past about a dozen rows a pass costs in proportion, so a wider batch would only take memory.
WIDEST_BATCH = 24
CACHE_BYTES = 400 * 2**20
WIDEST_ON_A_GPU = 64


def record(target: Model, by_prompt: Sequence[Sequence[Request]], kept: Needs) -> Iterator[list[Trace]]:
    """Each prompt's answers, as they end. The requests of one prompt share a pass over it."""
    asked: dict[Answer, tuple[int, Request]] = {}

    def answers() -> Iterator[Answer]:
        for index, requests in enumerate(by_prompt):
            prefill = Prefill(target, requests[0].prompt, requests[0].settings.max_new_tokens, requests[0].stop)
            for request in requests:
                answer = Answer(prefill, None, request.settings, repeat=request.repeat)
                asked[answer] = index, request
                yield answer

    traces: dict[int, list[Trace]] = {}
    widest = WIDEST_ON_A_GPU if target.device.type == "cuda" else WIDEST_BATCH
    for answer in Scheduler(target, answers(), widest, most_bytes=memory_budget(target, on_cpu=CACHE_BYTES)):
        index, request = asked.pop(answer)
        tensors = {"states": answer.states.clone(), **kept_tensors(answer.cache, kept.kv_heads, kept.hidden_layers)}
        decoded = answer.close()
        trace = Trace(target, request, decoded.token_ids, decoded.confidence, decoded.stop, tensors)
        traces.setdefault(index, []).append(trace)
        if len(traces[index]) == len(by_prompt[index]):
            yield traces.pop(index)
