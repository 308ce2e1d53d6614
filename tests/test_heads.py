import json
import shutil

import numpy as np
import pytest
import torch
from tiny import make_model

from mtpsim import Context, Draft, MtpsimError, generate
from mtpsim.drafters.choice import build_drafters
from mtpsim.drafters.head import HeadDrafter
from mtpsim.heads.store import SHIPPED, StoredHead, quantise
from mtpsim.heads.unroll import Recorded, Unrolling

TEXTS = [np.random.default_rng(seed).integers(0, 45, length).tolist() for seed, length in ((0, 30), (1, 75))]
STEPS = 4


class Forcing:
    """A sampler that drafts the recorded text, and keeps the logits that it was shown."""

    def __init__(self, coming):
        self.coming, self.shown = list(coming), []

    def draft(self, logits, tokens):
        self.shown.append((logits.copy(), tokens.copy()))
        return Draft(self.coming.pop(0))


def record(runner, layers):
    columns = []
    for text in TEXTS:
        cache = runner.new_cache(len(text))
        states = runner.forward(text, cache, scored=0).states
        cached = [torch.cat([cache.read(layer)[part] for layer in layers]).transpose(0, 1) for part in (0, 1)]
        columns.append([runner.embed(text), states, *cached])
    return Recorded([len(text) for text in TEXTS], *map(torch.cat, zip(*columns, strict=True)))


@pytest.mark.parametrize("kind", ["mtp", "eagle"])
def test_training_and_live_drafting_give_the_same_logits_at_every_step(either_runner, heads, kind):
    runner, stored = either_runner.runner, StoredHead(heads[kind])
    rounds = [(0, 0), (0, 1), (0, 7), (0, 25), (1, 40), (1, 45), (1, 46), (1, 63), (1, 68)]  # text, start
    starts = torch.tensor([start + len(TEXTS[0]) * text for text, start in rounds])
    # A round that is dropped on the way must not disturb the others.
    unrolling = Unrolling(stored.module(), record(runner, (0, 2)), torch.cat([starts, starts[-1:] + 1]))
    guesses = [unrolling.step(), unrolling.step()]
    unrolling.keep(torch.arange(len(rounds) + 1) < len(rounds))
    guesses += [unrolling.step() for _ in range(STEPS - 2)]

    drafter, last_text = HeadDrafter(kind, stored, either_runner), None
    for row, (text, start) in enumerate(rounds):
        tokens, cache = TEXTS[text], runner.new_cache(80)
        context = Context(tokens[: start + 2], runner.forward(tokens[: start + 1], cache, 0).states, cache, 80)
        if text != last_text:
            drafter.start(context)
        sampler, last_text = Forcing([*tokens[start + 2 :], 0]), text
        drafter.propose(context, STEPS, sampler)
        assert len(sampler.shown) == STEPS
        for step, (logits, vocabulary) in enumerate(sampler.shown):
            assert sorted(vocabulary) == sorted({*stored.tensors["vocabulary"].tolist(), *context.tokens})
            rows, scales = quantise(runner.output_rows(vocabulary.tolist()))
            np.testing.assert_allclose(logits, (rows * scales[:, None]) @ guesses[step][row], atol=5e-4)


def test_mtp_reads_the_chosen_layers_of_the_targets_cache_and_writes_to_none(model, heads):
    runner, drafter = model.runner, HeadDrafter("mtp", StoredHead(heads["mtp"]), model)
    cache = runner.new_cache(80)
    context = Context(TEXTS[0], runner.forward(TEXTS[0][:-1], cache, 0).states, cache, 80)

    def first_logits():
        sampler, before = Forcing([3, 4]), cache.panels.data.copy()
        drafter.start(context)
        drafter.propose(context, 2, sampler)
        assert np.array_equal(cache.panels.data, before)
        return sampler.shown[0][0]

    changes = []
    for layer in range(3):
        before = first_logits()
        cache.panels.data[2 * layer : 2 * layer + 2] *= 2
        changes.append(not np.array_equal(before, first_logits()))
    assert changes == [True, False, True]


def test_a_head_for_other_weights_of_the_same_shapes_is_refused(model, heads, tmp_path):
    with pytest.raises(MtpsimError, match=f"trained for {model.name}.*mtpsim train --drafter mtp"):
        generate("a", heads["mtp"], model=make_model(tmp_path / "other", seed=9))


def test_heads_in_folders_of_one_name_get_labels_of_their_own(model, heads, tmp_path):
    for place in ("a/head", "b/head"):
        shutil.copytree(heads["mtp"], tmp_path / place)
    drafters = build_drafters(["a/head", "b/head", heads["eagle"]], model, None)
    assert [drafter.name for drafter in drafters] == ["mtp:a/head", "mtp:b/head", "eagle:eagle"]


def edit_record(change):
    def edit(folder):
        record = json.loads((folder / "head.json").read_text())
        change(record)
        (folder / "head.json").write_text(json.dumps(record))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "head.json").unlink(), "has no head.json"),
        (lambda folder: (folder / "head.json").write_text("{"), "cannot read"),
        (lambda folder: (folder / "head.safetensors").unlink(), "damaged"),
        (lambda folder: (folder / "head.safetensors").write_bytes(b"short"), "damaged"),
        (edit_record(lambda record: record.update(format=2)), "upgrade mtpsim"),
        (edit_record(lambda record: record.pop("target")), "'target' is missing"),
        (edit_record(lambda record: record["design"].update(ffn_size=51)), "shapes"),
        (edit_record(lambda record: record["design"].update(layers=[0, 3])), "does not suit"),
        (edit_record(lambda record: record["design"].update(layers=[2])), "does not suit"),
    ],
)
def test_a_damaged_head_is_refused(model, heads, tmp_path, damage, message):
    damage(shutil.copytree(heads["mtp"], tmp_path / "copy"))
    with pytest.raises(MtpsimError, match=message):
        generate("a", tmp_path / "copy", model=model)


def test_the_shipped_heads_had_the_same_data_and_budget_and_are_small():
    mtp, eagle = (StoredHead(SHIPPED / kind).record for kind in ("mtp", "eagle"))
    assert all(mtp[part] == eagle[part] for part in ("target", "data", "recipe"))
    assert all(mtp["training"][part] == eagle["training"][part] for part in ("steps", "tokens"))
    assert mtp["parameters"] == pytest.approx(eagle["parameters"], rel=0.01)
    assert sum(path.stat().st_size for path in SHIPPED.glob("*/*")) <= 40e6
