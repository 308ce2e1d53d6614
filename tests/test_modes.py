"""Trees, `--depth auto` and `--fastest`: lossless, replayed exactly, and never taken for a chain."""

import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_replay import PROMPTS, assert_same_rounds
from test_sampling import CUT, WARM, p_value
from tiny import (
    DESIGNS,
    Killed,
    Scripted,
    build_drafters,
    kill_at,
    make_model,
    naive_greedy,
    propose,
    random_logits,
    rounds_of,
    stock,
)

from mtpsim import Context, Model, MtpsimError, Sampler, compare, generate, project, sweep
from mtpsim.checking.oracle import RecordingDrafter
from mtpsim.drafters.compiled import likeliest as likeliest_tokens
from mtpsim.engine import trees
from mtpsim.policy import CostModel, DraftBudget, DraftPolicy
from mtpsim.results.folder import RunFolder
from mtpsim.running import fastest
from mtpsim.settings import Settings
from mtpsim.timing.costs import Costs, Timing

PROMPT = "the cat sat on the mat"
COST_MODEL = CostModel((1.6, 1.65, 1.75, 1.85, 2.0, 2.2, 2.6), 0.05)
parent_lists = st.lists(st.integers(0, 99), min_size=1, max_size=32).map(
    lambda own: [x % (i + 1) for i, x in enumerate(own)]
)


@pytest.fixture
def made_up_costs(monkeypatch):
    """No test depends on a clock. A row costs 3% of a step, and so does a draft step."""

    def timer(target, drafters, *_, **__):
        drafting = {drafter.name: {"greedy": [0.03, 0.24]} for drafter in drafters}
        branching = {drafter.name: 0.03 for drafter in drafters}
        costs = Costs(256, [1 + 0.03 * rows for rows in range(13)], {"greedy": 0.0}, drafting, branching, 8)
        return SimpleNamespace(finish=lambda: Timing(costs, [costs]))

    monkeypatch.setattr(fastest, "CostTimer", timer)


def path_to(row, parents):
    return [*path_to(parents[row - 1], parents), row] if row else [0]


@given(parent_lists, st.integers(1, 70), st.integers(0, 99))
def test_a_trees_rows_are_those_of_their_own_chains_and_one_path_can_be_kept(either_runner, parents, length, pick):
    either_runner.hidden_layers.add(1)
    runner, chance = either_runner.runner, np.random.default_rng(pick)
    text, tokens = chance.integers(0, 45, length).tolist(), chance.integers(0, 45, len(parents) + 1).tolist()
    cache, plain = runner.new_cache(110), runner.new_cache(110)
    for own in (cache, plain):
        runner.forward(text, own, 0)
    logits, path = runner.forward(tokens, cache, len(tokens), parents).logits, path_to(pick % len(tokens), parents)
    close = {"atol": 0 if either_runner.is_tuned else 1e-3, "rtol": 0}
    np.testing.assert_allclose(
        logits[path], runner.forward([tokens[row] for row in path], plain, len(path)).logits, **close
    )
    cache.keep_path(length, path)
    np.testing.assert_allclose(*(runner.forward([7], own, 1).logits for own in (cache, plain)), **close)
    np.testing.assert_allclose(cache.hidden_states(1), plain.hidden_states(1), **close)


@pytest.mark.parametrize("runner", ["tuned", "transformers"])
@pytest.mark.parametrize(
    "config",
    [
        {"layout": "mistral", "sliding_window": 3},
        {"layout": "qwen2", "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    ],
)
def test_a_window_slides_along_each_path_of_a_tree(tmp_path, runner, config):
    model = Model(make_model(tmp_path / "m", **config), runner=runner)
    parents = [0, 0, 1, 2, 3, 4, 6]
    tokens = range(9, 17)
    model.runner.forward([3, 4, 5, 6], cache := model.runner.new_cache(20), 0)
    logits = model.runner.forward(tokens, cache, len(tokens), parents).logits
    for row in range(8):
        text = [3, 4, 5, 6, *(tokens[at] for at in path_to(row, parents))]
        np.testing.assert_allclose(logits[row], stock(model)(torch.tensor([text])).logits[0, -1], atol=1e-3)


def test_a_model_that_ignores_our_positions_is_refused_a_tree(model_folder, heads):
    model = Model(model_folder, runner="transformers")
    model.runner.module.register_forward_pre_hook(
        lambda _, args, options: (args, {**options, "position_ids": None}), with_kwargs=True
    )
    with pytest.raises(MtpsimError, match=r"cannot verify a tree.*leave out --tree"):
        generate(PROMPT, heads["mtp"], model=model, tree=4)


@given(st.integers(0, 999), st.integers(1, 5), st.integers(1, 4))
def test_a_tree_holds_the_likeliest_paths(seed, size, depth):
    def probs(path):
        weights = np.exp(random_logits([seed, len(path), *path], 4).astype(float) / 2)
        return weights / weights.sum()

    def path_of(node):
        return (*path_of(node.parent), node.token) if node.parent else ()

    (tree,) = trees.grow(lambda level: [enumerate(probs(path_of(node))) for node in level], size, [depth], None)
    every = [path for length in range(depth) for path in itertools.product(range(4), repeat=length + 1)]
    likeliest = sorted(every, key=lambda path: -np.prod([probs(path[:at])[token] for at, token in enumerate(path)]))
    paths = [tuple(tree.tokens[at - 1] for at in path_to(row + 1, tree.parents)[1:]) for row in range(len(tree.tokens))]
    assert paths == likeliest[:size]


@pytest.mark.parametrize(("top", "nodes", "steps"), [(0.99, 5, 6), (0.5, 2, 2), (0.04, 0, 1)])
def test_an_auto_tree_is_as_large_as_pays(top, nodes, steps):
    probs = np.array([top, *[(1 - top) / 99] * 99])
    cost_model = CostModel((1.6, 1.65, 1.75, 1.9, 2.1, 2.4, 3.4), 0.05)
    (tree,) = trees.grow(lambda level: [list(enumerate(probs.tolist()))] * len(level), 6, [8], cost_model)
    assert (len(tree.tokens), tree.steps <= steps) == (nodes, True)


@pytest.mark.parametrize(("second", "widths"), [(0.4, [1, 2]), (0.18, [1, 1])])
def test_an_auto_tree_extends_only_the_nodes_that_pay(second, widths):
    levels = []

    def extend(level):
        levels.append(level)
        return [[(0, 0.6), (1, second)]] * len(level)

    (tree,) = trees.grow(extend, 6, [2], CostModel((1.6, 1.7), 0.05))
    assert [len(level) for level in levels] == widths
    assert tree.parents.count(0) == 2


@given(st.integers(0, 999), st.integers(1, 300), st.sampled_from([0.0, 0.01, 0.7, 3.0]), st.integers(1, 32))
def test_a_nodes_children_are_the_samplers_likeliest(seed, size, temperature, count):
    logits, vocabulary = np.round(random_logits(seed, size), 1), np.arange(size)[::-1] + 7  # with ties
    sampler = Sampler(Settings(max_new_tokens=1, temperature=temperature), size, np.random.default_rng(0))
    probs = np.exp((logits - logits.max()) / sampler.draft_temperature)
    probs /= probs.sum()
    assert sampler.draft_confidence(logits) == pytest.approx(probs.max())
    wanted = [at for at in np.argsort(-probs, kind="stable")[:count] if probs[at] >= 1e-3 * probs.max()]
    tokens, found = zip(*likeliest_tokens(logits, vocabulary, sampler.draft_temperature, count), strict=True)
    assert list(tokens) == vocabulary[wanted].tolist()
    np.testing.assert_allclose(found, probs[wanted], rtol=1e-4)


@pytest.mark.parametrize(("confidence", "drafts", "steps"), [(1.0, 9, 9), (0.5, 2, 2), (0.2, 1, 1), (0.04, 0, 1)])
def test_an_auto_chain_stops_once_the_chance_no_longer_pays(confidence, drafts, steps):
    budget = DraftBudget(replace(COST_MODEL, step=0.06), 1)
    made = taken = 0
    while made < 9 and budget.worth_a_step([0]):
        taken += 1
        if not budget.worth_a_row({0: confidence}):
            break
        made += 1
    assert (made, taken) == (drafts, steps)


def test_a_cost_model_never_pays_for_a_wider_pass():
    cost_model = Costs(9, [10.0, 12.0, 11.0, 15.0], {}, {"mtp": {"greedy": [1.0, 2.0]}}).cost_model("mtp")
    rate = (1 + 0.6 + 0.36) / (11.5 + 2 * 0.5)  # at its best depth, which is 2
    assert cost_model.passes == pytest.approx([rate * seconds for seconds in (10, 11.5, 11.5, 15)], abs=1e-3)
    assert cost_model.step == pytest.approx(rate * 0.5, abs=1e-3)


@pytest.mark.parametrize("kind", DESIGNS)
def test_a_head_gives_each_node_the_logits_of_its_own_chain(any_drafting, heads, kind, monkeypatch):
    (drafter,), runner = build_drafters([f"{heads[kind]}+lookup"], any_drafting, None), any_drafting.runner
    text, shown, weigh = any_drafting.tokenizer.encode(PROMPT), {}, drafter.process_logits
    monkeypatch.setattr(
        drafter,
        "process_logits",
        lambda logits, vocabulary, path: shown.setdefault(path, weigh(logits, vocabulary, path)),
    )
    context = Context(text, runner.forward(text[:-1], cache := runner.new_cache(50), 0).states, cache, 50, any_drafting)
    state = drafter.new_state(context)
    sampler = Sampler(Settings(max_new_tokens=1, temperature=0.7), 45, np.random.default_rng(0))
    propose(drafter, state, context, 4, sampler, tree=32)
    in_tree = dict(shown)
    assert len(in_tree) > 1 + len({len(path) for path in in_tree}) >= 4
    for path, logits in in_tree.items():
        shown.clear()
        coming = iter([*map(ord, path[len(text) :]), 0])
        monkeypatch.setattr(sampler, "draft", lambda *_, coming=coming: type("Drafted", (), {"token": next(coming)}))
        propose(drafter, state, context, len(path) - len(text) + 1, sampler)
        np.testing.assert_allclose(shown[path], logits, atol=1e-3)


@pytest.mark.parametrize(
    "mode", [{"tree": 1}, {"tree": 32, "depth": 16}, {"depth": "auto"}, {"tree": 8, "depth": "auto"}]
)
@pytest.mark.parametrize("drafter", ["mtp", "eagle", "medusa", "mtp+lookup"])
def test_greedy_output_is_the_naive_output(either_runner, heads, made_up_costs, drafter, mode):
    head = f"{heads[drafter.removesuffix('+lookup')]}{'+lookup' * ('+' in drafter)}"
    output = generate(PROMPT, head, model=either_runner, max_new_tokens=40, **mode)
    assert output.token_ids == naive_greedy(either_runner, PROMPT, 40)
    assert 0 < max(one.proposed for one in output.rounds) <= mode.get("tree", 8)
    assert mode.get("tree") != 32 or output.acceptance_length > 1.2


@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        ("mtp", {**WARM, "policy": DraftPolicy(tree=5)}),
        ("eagle", {**CUT, "policy": DraftPolicy(5, 6, True, COST_MODEL)}),
        ("mtp+lookup", {**WARM, "policy": DraftPolicy(5, 0, True, COST_MODEL)}),
        ("mtp", {**WARM, "verify": "block", "policy": DraftPolicy(5, 0, True, COST_MODEL)}),
        ("medusa", {**WARM, "policy": DraftPolicy(tree=5)}),
        ("draft", {**CUT, "policy": DraftPolicy(5, 0, True, CostModel((1.6, 1.7, 1.75), 0.16))}),
    ],
)
def test_sampled_output_follows_the_targets_distribution(parts, drafter, options):
    assert p_value(parts[0], parts[1][drafter], **options) > 1e-3


def test_stopping_by_the_drawn_token_fails_the_same_test(parts):
    class Peeking(RecordingDrafter):
        def propose(self, *arguments):
            (chain,) = super().propose(*arguments)
            likely = itertools.takewhile(lambda draft: draft.probs[draft.token] >= 0.25, chain.drafts)
            return [chain._replace(drafts=list(likely))]

    assert p_value(parts[0], Peeking(parts[1]["mtp"]), **WARM, policy=DraftPolicy(5, 0, True, COST_MODEL)) < 1e-5


def test_a_tree_samples_the_very_text_that_plain_decoding_does_and_replays_it(parts):
    target, drafters = parts
    prompts = ["".join(np.random.default_rng(seed).choice(list("abc"), 9)) for seed in range(8)]
    options = {"model": target, "tree": 6, "depths": 3, "temperatures": "0,1", "max_new_tokens": 20}
    run = assert_same_rounds([drafters[name] for name in ("mtp", "eagle", "mtp+lookup")], prompts, **options)
    assert len({(one.prompt_index, one.temperature, tuple(one.token_ids)) for one in run.outputs}) == 16
    assert any(one.stop == "end" for one in run.outputs)
    assert all(row["acceptance_length"] > 1.4 for row in run.results if row["depth"] and row["temperature"])


def test_replay_gives_the_live_rounds_in_every_mode(either_runner, heads, small_folder, made_up_costs, caplog):
    options = {"model": either_runner, "draft_model": small_folder, "max_new_tokens": 24}
    drafters = [heads["mtp"], heads["eagle"], "draft", "lookup"]
    run = assert_same_rounds(drafters, PROMPTS[::2], depths="2,auto", tree="0,7", **options)
    modes = [(row["mode"], row["depth"]) for row in run.results]
    chains = [("chain", 2), ("auto", 8)]
    assert modes[1:] == [*chains, ("tree 7", 2), ("tree 7 auto", 8)] * 3 + chains
    assert "and draft chains: lookup" in caplog.text
    for row in run.summary["differences"]:
        assert row["mode"] in ("chain", "auto") or "lookup" not in (row["drafter"], row["against"])


def test_a_report_keeps_trees_and_chains_apart(cli, model, heads, made_up_costs):
    run = sweep([heads["mtp"]], PROMPTS, model=model, depths="1,2,auto", tree="0,4", max_new_tokens=16, out="run")
    assert cli("report", "run", "--formats", "svg")[0] == 0
    table = (run.folder / "report/tables/table_results.md").read_text(encoding="utf-8").splitlines()[3:9]
    assert [[cell.strip() for cell in line.split("|")[1:3]] for line in table] == [
        *(["mtp:mtp", "1"], ["mtp:mtp", "2"], ["mtp:mtp, depth auto", "auto"]),
        *(["mtp:mtp, tree 4", "1"], ["mtp:mtp, tree 4", "2"], ["mtp:mtp, tree 4 depth auto", "auto"]),
    ]
    (rates,) = (run.folder / "report").glob("*synthetic*")
    assert {row["mode"] for row in json.loads(rates.read_text())["results"]} == {"chain"}
    assert project(run, batch=1, depths=2)["results"][0]["acceptance_length"] == pytest.approx(
        run.results[2]["acceptance_length"], abs=1e-3
    )
    with pytest.raises(MtpsimError, match="no chains"):
        project(compare([heads["mtp"]], PROMPTS, model=model, tree=4, max_new_tokens=8))


def test_fastest_goes_by_the_costs_and_keeps_its_choice(cli, model, model_folder, heads, made_up_costs, monkeypatch):
    """A model that drafts for itself is always right, so at these costs the deepest chain wins."""
    options = {"model": model, "draft_model": model, "fastest": True, "max_new_tokens": 20}
    run = compare(["draft", heads["mtp"], "lookup"], [PROMPT], out="run", **options)
    assert (run.results[1]["depth"], run.results[1]["mode"]) == (8, "chain")
    assert run.results[2]["mode"].startswith("tree")
    assert run.about["request"]["settings"]["chosen"]["draft"] == [8, "chain"]
    assert all(row["same_as_plain"] == 1 for row in run.results)
    assert cli("report", "run", "--formats", "svg")[0] == 0
    assert "draft, depth 8" in (run.folder / "report/tables/table_positions.md").read_text(encoding="utf-8")
    for name in ("CostTimer", "replay_at_batch"):
        monkeypatch.setattr(fastest, name, lambda *_, **__: pytest.fail("it measured again"))
    status, out, _ = cli("generate", "a", "--model", model_folder, "--drafter", heads["mtp"], "--fastest", "--json")
    assert (status, json.loads(out)["mode"]) == (0, run.results[2]["mode"])


@pytest.mark.parametrize("damage", ["{", "[]", '{"format": 1}', '{"format": 1, "costs": {"passes": 3}}'])
def test_damaged_costs_are_timed_again(model, made_up_costs, tmp_path, damage):
    first = generate(PROMPT, "lookup", model=model, depth="auto", max_new_tokens=20)
    (path,) = (tmp_path / "cache/costs").glob("[!.]*")
    path.write_text(damage)
    again = generate(PROMPT, "lookup", model=model, depth="auto", max_new_tokens=20)
    assert [one.drafts for one in again.rounds] == [one.drafts for one in first.rounds]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "a", "--depth", "deep"], "from 0 to 16, or auto"),
        (["generate", "a", "--tree", 33], "from 0 to 32"),
        (["generate", "a", "--drafter", "lookup", "--tree", 4], "drafts a --tree"),
        (["compare", "--fastest", "--depth", 3], "leave out it or --depth"),
        (["sweep", "--tree", "4,big"], "--tree is 'big'"),
        (["sweep", "--depths", "auto,"], "--depths is"),
        (["bench", "--context", 9999, "--drafters", "lookup"], "lower it"),
    ],
)
def test_a_mode_that_cannot_be_is_refused(cli, model_folder, no_long_work, arguments, message):
    status, _, err = cli(*arguments, "--model", model_folder)
    assert (status, message in err, err.count("\n")) == (1, True, 1)


def test_a_drafter_with_no_confidence_is_refused_auto(model):
    with pytest.raises(MtpsimError, match="scripted gives no confidence"):
        generate(PROMPT, Scripted([]), model=model, depth="auto")


@pytest.mark.parametrize("mode", [{"depth": "auto"}, {"fastest": True}])
def test_a_killed_run_goes_on_by_its_own_costs_after_the_cache_is_lost(model, heads, made_up_costs, monkeypatch, mode):
    options = {"drafters": [heads["mtp"]], "prompts": PROMPTS, "model": model, "max_new_tokens": 12, **mode}
    whole = compare(**options)
    kill_at(monkeypatch, RunFolder, "save_prompt", call=2)
    with pytest.raises(Killed):
        compare(out="run", **options)
    monkeypatch.setenv("MTPSIM_CACHE", "empty")
    monkeypatch.setattr(fastest, "CostTimer", lambda *_: pytest.fail("it measured again"))
    assert list(map(rounds_of, compare(out="run", **options).outputs)) == list(map(rounds_of, whole.outputs))
