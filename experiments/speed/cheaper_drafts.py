"""Two ways to make drafts cheaper: 4-bit weights, and a head that drafts for the draft model. Keep the machine idle.

    python -m experiments.speed.cheaper_drafts FOLDER > experiments/speed/results/cheaper_drafts.json

No kernel here reads 4-bit weights. So their acceptance is measured, and their speed is a bound: the drafter's time is
taken to fall as its bytes do. It would fall less, since 4-bit weights take more work to widen. The prompts are built-in
ones. Both ideas gained little for a head, so neither is in the product.
"""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import typer
from safetensors.torch import load_file, save_file
from torch import Tensor

import mtpsim
from mtpsim.drafters.choice import choose_drafters, stored_head
from mtpsim.drafters.draft_model import Int8Model
from mtpsim.engine.drafter import BaseDrafter, Chain, Context, DraftRequest
from mtpsim.engine.sampling import Draft, Sampler
from mtpsim.heads.store import save_head
from mtpsim.machine import describe_machine
from mtpsim.policy import MAX_DEPTH, DraftBudget, DraftPolicy
from mtpsim.results.schema import Row
from mtpsim.settings import DEFAULT_DRAFT_MODEL
from mtpsim.targets.base import Feed

# Each group has a 16-bit scale.
GROUP = 32
SHARE_OF_BYTES = 4.5 / 8
REPLAYED_PROMPTS = 30
LIVE_PROMPTS = 12


def in_four_bits(matrix: Tensor) -> Tensor:
    """Each group gets the scale, of a few, that leaves the least error."""
    groups = matrix.float().reshape(-1, GROUP)
    extreme = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    scales = [torch.where(extreme == 0, 1, extreme / -levels) for levels in (7, 7.5, 8, 8.5, 9)]
    tried = torch.stack([(groups / scale).round().clamp(-8, 7) * scale for scale in scales])
    best = (tried - groups).square().sum(2).argmin(0)
    return tried[best, torch.arange(len(groups))].view_as(matrix)


def rounded_copies(folder: Path) -> tuple[Path, Path]:
    stored = stored_head("mtp")
    head = folder / "four-bits"
    model = folder / "model"
    module = stored.module()
    for weight in (weight for weight in module.parameters() if weight.ndim == 2):
        weight.data = in_four_bits(weight.data)
    head.mkdir(parents=True, exist_ok=True)
    save_head(head, module, {"target": stored.record["target"]})
    shutil.copytree(mtpsim.Model(DEFAULT_DRAFT_MODEL).checkpoint.whole_folder, model, dirs_exist_ok=True)
    weights = load_file(model / "model.safetensors")
    rounded = {name: in_four_bits(weight).to(weight) for name, weight in weights.items() if "_proj." in name}
    save_file(
        {name: weight.clone() for name, weight in (weights | rounded).items()},
        model / "model.safetensors",
        {"format": "pt"},
    )
    return head, model


def four_bits(folder: Path, model: mtpsim.Model) -> dict[str, Any]:
    head, small = rounded_copies(folder)
    drafters = (
        choose_drafters(["mtp", head, "draft-int8"], model)[1] + choose_drafters(["draft-int8"], model, str(small))[1]
    )
    shares = {"mtp": 1, "mtp, 4 bits": SHARE_OF_BYTES, "draft-int8": 1, "draft, 4 bits": SHARE_OF_BYTES}
    for drafter, name in zip(drafters, shares, strict=True):
        drafter.name = name
    rows = mtpsim.sweep(drafters, model=model, limit=REPLAYED_PROMPTS, depths="1-6", out=folder / "replayed").results

    def speedup(row: Row) -> float:
        drafting = row["draft_seconds_per_round"]
        verifying = row["verify_seconds_per_round"]
        return float(row["speedup"] * (drafting + verifying) / (shares[row["drafter"]] * drafting + verifying))

    return {
        name: {
            "acceptance_length_at_depth_5": next(row for row in own if row["depth"] == 5)["acceptance_length"],
            "on_new_text": next(row for row in own if row["depth"] == 5)["acceptance_length_new_text"],
            "best_speedup": max(map(speedup, own)),
        }
        for name in shares
        if (own := [row for row in rows if row["drafter"] == name])
    }


class Cascade(BaseDrafter):
    """Greedy only. The draft model's first pass of a round verifies a head's drafts, so it takes fewer passes."""

    def __init__(self, head: BaseDrafter, model: Int8Model, ahead: int) -> None:
        self.name = f"cascade-{ahead}"
        self.head = head
        self.model = model
        self.ahead = ahead

    def new_state(self, context: Context) -> "_CascadeState":
        return _CascadeState(self, context)

    def chains(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> list[Chain]:
        return [state.chain(context, depth, sampler) for state, context, depth, sampler in requests]


class _CascadeState:
    def __init__(self, cascade: Cascade, context: Context) -> None:
        self._model = cascade.model
        self._ahead = cascade.ahead
        self._head = cascade.head
        self._head_state = cascade.head.new_state(context)
        self._cache = self._model.model.runner.new_cache(context.capacity + MAX_DEPTH)
        self._vocabulary = self._model.vocabulary.copy()
        self._fed = list(context.tokens[:-1])
        self._model.draft_states([Feed(self._fed, self._cache, 0)])
        self._vocabulary.add(self._fed)

    def chain(self, context: Context, depth: int, sampler: Sampler) -> Chain:
        self._vocabulary.add(context.tokens[-MAX_DEPTH:])
        request = DraftRequest(self._head_state, context, min(self._ahead, depth - 1), sampler)
        offered = self._head.propose([request], DraftPolicy())[0].tokens
        steps = 0
        text = list(context.tokens)
        end = len(context.tokens) + depth
        while len(text) < end:
            steps += 1
            kept = min(len(self._fed), len(text) - 1)
            kept = next((at for at in range(max(0, kept - 2 * MAX_DEPTH), kept) if self._fed[at] != text[at]), kept)
            self._cache.truncate(kept)
            self._fed = text + offered
            logits = self._vocabulary.logits(
                self._model.draft_states([Feed(self._fed[kept:], self._cache, len(offered) + 1)])
            )
            for row, guess in zip(logits, [*offered, None], strict=True):
                text.append(sampler.draft(row, self._vocabulary.tokens).token)
                if text[-1] != guess:
                    break
            offered = []
        return Chain([Draft(token) for token in text[len(context.tokens) :]], steps)


def cascades(folder: Path, model: mtpsim.Model) -> list[Row]:
    head, small = choose_drafters(["mtp", "draft-int8"], model)[1]
    drafters = [small, *(Cascade(head, vars(small)["head"], ahead) for ahead in (1, 2))]
    run = mtpsim.sweep(drafters, model=model, limit=LIVE_PROMPTS, depths="3,5", live=True, out=folder / "live")
    fields = "drafter", "depth", "acceptance_length", "draft_seconds_per_round", "speedup", "speedup_ci95"
    return [{field: row[field] for field in fields} for row in run.results if row["depth"]]


def main(folder: Path) -> None:
    model = mtpsim.Model()
    found = {"four_bits": four_bits(folder, model), "cascade": cascades(folder, model)}
    print(json.dumps({"format": 1, "machine": describe_machine(model.device), **found}, indent=2))


if __name__ == "__main__":
    typer.run(main)
