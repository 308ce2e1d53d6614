import json
import shutil

import numpy as np
import pytest
import torch
from tiny import DESIGNS, build_drafters, make_head, make_model, propose, stock

from mtpsim import Context, Draft, MtpsimError, generate, sweep
from mtpsim.heads.attention import top_positions
from mtpsim.heads.base import Sequences
from mtpsim.heads.rounds import Rounds
from mtpsim.heads.store import SHIPPED, StoredHead
from mtpsim.targets.base import Feed, quantise, read_hidden_states

TEXTS = [np.random.default_rng(seed).integers(0, 45, length).tolist() for seed, length in ((0, 30), (1, 75))]
STEPS = 4


class Forcing:
    """A sampler that drafts the recorded text, and keeps the logits that it was shown."""

    def __init__(self, coming):
        self.coming, self.shown = list(coming), []

    def draft(self, logits, tokens):
        self.shown.append((logits.copy(), tokens.copy()))
        return Draft(self.coming.pop(0))


def record(runner, design):
    columns = []
    for text in TEXTS:
        cache = runner.new_cache(len(text))
        states = runner.forward(text, cache, scored=0).states
        cached = [[cache.read(layer)[part][head] for layer, head in design.reads] for part in (0, 1)]
        keys, values = (torch.stack(own, 1) if own else None for own in cached)
        columns.append(
            [runner.embed([*text[1:], 0]), states, keys, values, None, read_hidden_states(cache, design.inputs)]
        )
    joined = (None if parts[0] is None else torch.cat(parts) for parts in zip(*columns, strict=True))
    return Sequences([len(text) for text in TEXTS], *joined)


@pytest.mark.parametrize("kind", DESIGNS)
def test_training_and_live_drafting_give_the_same_logits_at_every_step(any_drafting, heads, kind, monkeypatch):
    monkeypatch.setattr("mtpsim.heads.caches.ROWS_AT_ONCE", 3)
    runner, stored = any_drafting.runner, StoredHead(heads[kind])
    (drafter,), last_text = build_drafters([heads[kind]], any_drafting), None
    rounds = [(0, 0), (0, 1), (0, 7), (0, 25), (1, 40), (1, 45), (1, 46), (1, 63), (1, 68)]  # text, start
    starts = torch.tensor([start + len(TEXTS[0]) * text for text, start in rounds])
    # A round that is dropped on the way must not disturb the others.
    unrolling = Rounds(stored.module(), record(runner, stored.design), torch.cat([starts, starts[-1:] + 1]))
    draft_states = [unrolling.step(), unrolling.step()]
    unrolling.keep(torch.arange(len(rounds) + 1) < len(rounds))
    draft_states += [unrolling.step() for _ in range(STEPS - 2)]

    for row, (text, start) in enumerate(rounds):
        tokens, cache = TEXTS[text], runner.new_cache(80)
        context = Context(
            tokens[: start + 2], runner.forward(tokens[: start + 1], cache, 0).states, cache, 80, any_drafting
        )
        if text != last_text:
            state = drafter.new_state(context)
        sampler, last_text = Forcing([*tokens[start + 2 :], 0]), text
        propose(drafter, state, context, STEPS, sampler)
        assert len(sampler.shown) == STEPS
        for step, (logits, vocabulary) in enumerate(sampler.shown):
            assert sorted(vocabulary) == sorted({*stored.tensors["vocabulary"].tolist(), *context.tokens})
            rows, scales = quantise(runner.output_rows(vocabulary.tolist()))
            np.testing.assert_allclose(logits, (rows * scales[:, None]) @ draft_states[step][row], atol=5e-4)


def test_mtp_reads_the_chosen_heads_of_the_targets_cache_and_writes_to_none(model, heads):
    runner = model.runner
    (drafter,) = build_drafters([heads["mtp"]], model)
    cache = runner.new_cache(80)
    context = Context(TEXTS[0], runner.forward(TEXTS[0][:-1], cache, 0).states, cache, 80, model)

    def first_logits():
        sampler, before = Forcing([3, 4]), cache.panels.data.copy()
        propose(drafter, drafter.new_state(context), context, 2, sampler)
        assert np.array_equal(cache.panels.data, before)
        return sampler.shown[0][0]

    changes = []
    for slot in range(6):
        before = first_logits()
        cache.panels.data[slot] *= 2
        changes.append(not np.array_equal(before, first_logits()))
    assert changes == [True, False, False, False, True, True]


def later_steps(model, stored, change):
    """Which of three steps' draft_states move when `change` alters the text or the head."""
    model.hidden_layers.update(stored.design.inputs)

    def draft_states(altered):
        head, text = stored.module(), record(model.runner, stored.design)
        if altered:
            change(head, text)
        rounds, own = Rounds(head, text, torch.tensor([20])), []
        for _ in range(3):
            own.append(rounds.step())
            rounds._carried = torch.ones(1, 72)  # so that nothing reaches a step through the one before
        return own

    return [not torch.equal(a, b) for a, b in zip(draft_states(False), draft_states(True), strict=True)]


@pytest.mark.parametrize(
    ("kind", "change", "moved"),
    [
        ("growing", lambda head, text: text.embeddings[21].neg_(), [False, True, True]),
        ("frozen", lambda head, text: text.embeddings[21].neg_(), [False, True, False]),
        ("mtp", lambda head, text: text.embeddings[20].neg_(), [True, False, False]),
        ("anew", lambda head, text: text.embeddings[20].neg_(), [True, False, False]),
        ("once", lambda head, text: text.embeddings[20].neg_(), [True, True, True]),
        ("blocks", lambda head, text: head.blocks[1].ffn_out.weight.neg_(), [False, True, False]),
        ("blocks", lambda head, text: text.hidden[20].neg_(), [True, False, False]),
    ],
)
def test_each_design_depends_on_what_it_says(model, heads, kind, change, moved):
    assert later_steps(model, StoredHead(heads[kind]), change) == moved


def test_sparse_attention_takes_the_positions_with_the_most_attention():
    generator = torch.Generator().manual_seed(0)
    queries, keys = torch.randn(9, 6, 4, generator=generator), torch.randn(9, 2, 4, generator=generator)
    chosen = top_positions(queries, keys, torch.ones(9, 9, dtype=torch.bool).tril(), 4)
    for row in range(9):
        mass = sum((keys[: row + 1, head // 3] @ queries[row, head] / 2).softmax(0) for head in range(6))
        assert chosen[row].tolist() == [*mass.argsort(descending=True).tolist(), -1, -1, -1][:4]


def test_both_runners_keep_the_stream_that_enters_a_layer(either_runner):
    either_runner.hidden_layers.update((0, 2))
    runner, text = either_runner.runner, TEXTS[0]
    cache, other = runner.new_cache(40), runner.new_cache(40)
    runner.forward([*text[:20], 4, 5], cache, 0)
    cache.truncate(20)
    runner.forward([7], other, 0)
    for token in text[20:]:
        runner.forward_batch([Feed([7], other), Feed([token], cache)])
    expected = stock(either_runner)(torch.tensor([text]), output_hidden_states=True).hidden_states
    for layer in (0, 2):
        np.testing.assert_allclose(cache.hidden_states(layer), expected[layer][0], atol=1e-3)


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
        (edit_record(lambda record: record.update(format=4)), "upgrade mtpsim"),
        (edit_record(lambda record: record.pop("target")), "'target' is missing"),
        (edit_record(lambda record: record["design"].update(ffn_size=51)), "shapes"),
        (edit_record(lambda record: record["design"].update(reads=[[0, 0], [2, 1], [3, 0]])), "does not suit"),
        (edit_record(lambda record: record["design"].update(reads=[[0, 0], [2, 1], [2, 2]])), "does not suit"),
        (edit_record(lambda record: record["design"].update(reads=[[0, 0], [2, 1], [2, -1]])), "does not suit"),
        (edit_record(lambda record: record["design"].update(reads=[[0, 0]])), "do not go together"),
        (edit_record(lambda record: record["design"].update(reads=[0, 1, 2])), "damaged"),
        (edit_record(lambda record: record["design"].update(cache="other")), "do not go together"),
        (edit_record(lambda record: record["design"].update(attention_top_k=-1)), "do not go together"),
        (edit_record(lambda record: record["design"].update(blocks=10**9)), "do not go together"),
        (edit_record(lambda record: record["design"].update(blocks=2)), "is missing"),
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


def test_misses_outside_the_vocabulary_are_counted(tmp_path, model):
    head = make_head(tmp_path / "head", "mtp", model, vocabulary=4)
    common = set(StoredHead(head).tensors["vocabulary"].tolist())
    (one,) = (
        each for each in sweep([head], ["the cat"], model=model, depths=2, max_new_tokens=24).outputs if each.depth
    )
    prompt, tokens = model.tokenizer.encode(one.rendered_prompt), one.token_ids
    outside = [at for at in one.misses if tokens[at] not in {*common, *prompt, *tokens[:at]}]
    assert one.misses_outside_vocabulary == len(outside) > 0
