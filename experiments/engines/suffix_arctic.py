"""`suffix` against Arctic Inference's own simulator, round by round, on the answers of a finished run.

    python -m experiments.engines.suffix_arctic RUN > experiments/engines/results/suffix_arctic.json

It needs the package arctic_inference, built from its source. The simulator is held to two things that any engine does:
the first token comes from the prefill, and a round leaves room for its bonus token within the limit on new tokens.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import typer
from arctic_inference.suffix_decoding import SuffixDecodingCache, SuffixDecodingDraft
from arctic_inference.suffix_decoding.simulator import suffix_decode

import mtpsim

DEPTHS = (1, 3, 8, 16)
USUAL = {"max_tree_depth": 64, "max_spec_factor": 1.0, "min_token_prob": 0.1}
SETTINGS = (USUAL, {"max_tree_depth": 24, "max_spec_factor": 4.0, "min_token_prob": 0.02})


class AsInAnEngine(SuffixDecodingCache):  # type: ignore[misc]
    prompt_length = 0
    capacity = 0

    def speculate(self, request: int, context: np.ndarray, max_spec_tokens: int, **options: Any) -> Any:
        if len(context) == self.prompt_length:
            return SuffixDecodingDraft()
        return super().speculate(request, context, min(max_spec_tokens, self.capacity - len(context) - 1), **options)


def agreement(outputs: list[mtpsim.Output], model: mtpsim.Model, limit: int, options: dict[str, Any]) -> dict[str, Any]:
    cache = AsInAnEngine(options["max_tree_depth"])
    same = 0
    for index, output in enumerate(outputs):
        prompt = np.array(model.tokenizer.encode(output.rendered_prompt or output.prompt), np.int32)
        cache.prompt_length = len(prompt)
        cache.capacity = len(prompt) + limit
        rule = options["max_spec_factor"], options["min_token_prob"]
        _, *steps = suffix_decode(
            cache, index, prompt, np.array(output.token_ids, np.int32), output.depth, *rule, False, True
        )
        theirs = [(step["num_spec_toks"], step["num_out_toks"]) for step in steps]
        same += theirs == [(round_.verified, len(round_.tokens)) for round_ in output.rounds]
    rounds = sum(len(output.rounds) for output in outputs)
    return {**options, "depth": outputs[0].depth, "answers": len(outputs), "rounds": rounds, "same_answers": same}


def main(folder: Path) -> None:
    request = mtpsim.load_run(folder).about["request"]
    model = mtpsim.Model(request["model"]["name"])
    limit = request["settings"]["max_new_tokens"]
    results = []
    for options in SETTINGS:
        own = {**options, "repeats": True}
        run = mtpsim.score(folder, ["suffix"], model=model, depths=DEPTHS, drafter_options=own, timing=False)
        for depth in DEPTHS:
            results.append(agreement([one for one in run.outputs if one.depth == depth], model, limit, options))
    json.dump({"format": 1, "model": model.name, "results": results}, sys.stdout, indent=2)


if __name__ == "__main__":
    typer.run(main)
