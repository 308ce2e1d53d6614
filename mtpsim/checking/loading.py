"""Is the model that mtpsim runs the one that transformers loads from the same files?"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import psutil
import torch

from mtpsim.checking.greedy import Case, fresh_logits
from mtpsim.checking.outcome import FAILED, PASSED, SKIPPED, TOLERANCE, Outcome, tolerance, within_rounding
from mtpsim.checking.precision import check_precision
from mtpsim.targets.blame import blaming
from mtpsim.targets.hf.modules import load_module
from mtpsim.targets.logits import on_host
from mtpsim.targets.support import total_memory

NAME = "the model equals transformers' own loading of it"
SPARE_MEMORY = 1.3  # times the weights, for activations and loading


def check_loading(cases: Sequence[Case]) -> Iterator[Outcome]:
    """Rounding would hide a small fault, so a rounded model is tested without it, and then against that."""
    target = cases[0].target
    if target.precision == "exact":
        yield _against_transformers(cases)
        return
    unrounded = target.in_precision("exact")
    outcome = _against_transformers(
        [Case(unrounded, case.origin, case.request.prompt, case.settings, case.request.stop) for case in cases]
    )
    yield outcome._replace(detail=f"in float32, {outcome.detail}")
    if outcome.status == PASSED:
        yield check_precision(cases, unrounded)


@torch.no_grad()
def _against_transformers(cases: Sequence[Case]) -> Outcome:
    """By the logits of every case, and by the greedy text of the first, which also shows the generation config."""
    target = cases[0].target
    checkpoint = cases[0].target.checkpoint
    needed = SPARE_MEMORY * target.dtype.itemsize * checkpoint.parameters
    # Another device rounds in its own way, which in 16 bits takes up much of the tolerance.
    fits_beside = target.device.type == "cuda" and needed < torch.cuda.mem_get_info(target.device)[0]
    if not fits_beside and needed > min(
        psutil.virtual_memory().available,
        total_memory(torch.device("cpu")) - target.weight_bytes * (target.device.type == "cpu"),
    ):
        return Outcome(NAME, None, SKIPPED, f"a second copy needs {needed / 1e9:.1f} GB of free memory")
    answers = [case.plain for case in cases]
    with blaming(target.name, "weights"):
        module = load_module(checkpoint, dtype=target.dtype, device_map=target.device if fits_beside else None)
    tensor = partial(torch.tensor, device=module.device)
    # Past an indexer's top k, transformers breaks ties in its own way.
    reach = getattr(checkpoint.config, "index_topk", None)
    size = target.tokenizer.size
    worst = 0.0
    for case, answer in zip(cases, answers, strict=True):
        text = [*case.request.prompt, *answer][:-1][:reach]
        scored = min(len(text), len(answer))
        ours = on_host(target.runner.forward(text, target.runner.new_cache(len(text)), scored).logits)[:, :size]
        theirs = on_host(module(tensor([text]), use_cache=False).logits[0, -scored:, :size].float())
        worst = max(worst, error := float(np.abs(ours - theirs).max()))
        if not error <= max(10 * TOLERANCE, tolerance(target.dtype)) * max(1.0, np.abs(theirs).max()):
            return Outcome(NAME, None, FAILED, f"{case.origin}: a logit differs by {error:.2g}", margin=error)

    case = cases[0]
    detail = f"logits differ by at most {worst:.1g}"
    if reach or target.generation.left_out:
        return Outcome(NAME, None, PASSED, detail)
    prompt = tensor([case.request.prompt])
    padding = list(range(size, checkpoint.config.vocab_size))
    banned = {"suppress_tokens": padding + target.generation.record.get("suppress_tokens", [])} if padding else {}
    ending = {"max_new_tokens": len(case.plain), "eos_token_id": sorted(target.generation.end_tokens) or None}
    written = module.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        tokenizer=target.tokenizer.inner,
        **ending,
        **banned,
    )[0, prompt.shape[1] :].tolist()
    for at, (token, wanted) in enumerate(zip(case.plain, [*written, None], strict=False)):
        if token != wanted:
            logits = fresh_logits(target, case.request.prompt, case.plain)[at]
            if wanted is not None and within_rounding(logits[token], logits[wanted], target.dtype):
                break
            return Outcome(NAME, None, FAILED, f"{case.origin}, position {at}: its `generate` writes another text", at)
    return Outcome(NAME, None, PASSED, f"{detail}, and its `generate` writes the same text")
