"""Batches: the same text and rounds as alone, one budget of rows, and speeds on a made-up clock."""

import numpy as np
import pytest
from test_timing import machine  # noqa: F401 - a fixture
from tiny import Killed, kill_at, make_model, rounds_of

from mtpsim import Draft, Model, MtpsimError, compare, load_run, sweep
from mtpsim.engine import scheduler
from mtpsim.engine.answer import Answer, Prefill
from mtpsim.engine.scheduler import Scheduler
from mtpsim.engine.trees import grow
from mtpsim.policy import CostModel, DraftBudget, DraftPolicy
from mtpsim.results.folder import RunFolder
from mtpsim.settings import Settings
from mtpsim.targets.base import Feed

PROMPTS = ["abc abc abc", "the cat sat on the mat", "1, 2", "z", "to be or not to be", "abab", "1, 2"]


def by_batch(run):
    found = {}
    for output in run.outputs:
        found.setdefault(output.batch, []).append((output.drafter, output.token_ids, rounds_of(output)))
    return found


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("tree", [0, 6])
def test_a_batch_gives_the_text_and_rounds_of_one_request_at_a_time(
    either_runner, heads, small_folder, tree, temperature
):
    drafters = [heads["mtp"], f"{heads['eagle']}+lookup", heads["medusa"], "draft", "draft-int8", "lookup"]
    options = {"model": either_runner, "draft_model": small_folder, "max_new_tokens": 10, "depth": 3}
    found = by_batch(compare(drafters, PROMPTS[:4], batch="1,3", tree=tree, temperature=temperature, **options))
    assert found[3] == found[1]


@pytest.mark.parametrize(
    "config", [{}, {"layout": "mistral", "sliding_window": 3}, {"layout": "gpt2"}], ids=["llama", "window", "gpt2"]
)
@pytest.mark.parametrize("with_tree", [False, True])
def test_one_pass_takes_a_prompt_a_step_a_chain_and_a_tree(tmp_path, config, with_tree):
    model = Model(make_model(tmp_path / "model", **config), runner="auto" if not config else "transformers")
    rng = np.random.default_rng(0)
    shapes = [(0, 9, ()), (12, 1, ()), (3, 5, ()), (7, 4, (0, 0, 2) if with_tree else ())]
    feeds = []
    for cached, rows, parents in shapes:
        cache = model.runner.new_cache(30)
        if cached:
            model.runner.forward(rng.integers(3, 45, cached).tolist(), cache, 0)
        feeds.append(Feed(rng.integers(3, 45, rows).tolist(), cache, max(1, rows - 1), parents))
    alone = [feed._replace(cache=feed.cache.copy()) for feed in feeds]
    close = {"atol": 0 if model.is_tuned else 1e-4, "rtol": 0}
    for feed, batched, own in zip(feeds, model.runner.forward_batch(feeds), alone, strict=True):
        wanted = model.runner.forward(*own)
        np.testing.assert_allclose(batched.logits, wanted.logits, **close)
        np.testing.assert_allclose(batched.states, wanted.states, **close)
        np.testing.assert_allclose(feed.cache.read(1)[1], own.cache.read(1)[1], **close)


def test_a_waiting_request_takes_the_place_of_one_that_ends(model):
    answers = [Answer(Prefill(model, [5, 6], limit), None, Settings(max_new_tokens=limit)) for limit in (2, 9, 1, 3, 4)]
    running = Scheduler(model, answers, batch=2)
    assert [answers.index(answer) for answer in running] == [0, 2, 3, 4, 1]
    assert [latest.work.emitted for latest in answers[1].close().rounds] == [2] * 6 + [1] * 2


@pytest.mark.parametrize("prompts", [1, 7])
def test_every_timed_step_has_a_full_batch(model, monkeypatch, prompts):
    sizes, real = [], scheduler.step
    monkeypatch.setattr(scheduler, "step", lambda *given: sizes.append(len(given[1])) or real(*given))
    run = compare(["lookup"], PROMPTS[:prompts], model=model, batch=4, max_new_tokens=12)
    assert set(sizes) == {4}
    assert [row["prompts"] for row in run.results] == [prompts] * 2


def test_answers_that_end_with_their_first_token_fill_no_batch(model, monkeypatch):
    monkeypatch.setattr(Answer, "ends_after", lambda self, drafts: len(self._prefill.prompt) < 9)
    run = compare(["lookup"], ["the cat sat on the mat", "a", "b"], model=model, batch=2, max_new_tokens=6)
    assert [len(output.token_ids) for output in run.outputs] == [6, 6, 1, 1, 1, 1]


@pytest.mark.parametrize("live", [True, False])
def test_a_batchs_speedup_is_over_plain_decoding_at_that_batch(model, machine, live):  # noqa: F811
    """A pass costs 10, and 1 for each row. The drafter is always right, and takes no time."""
    text = compare(["lookup"], PROMPTS[:1], model=model, max_new_tokens=13).outputs[0]

    class Oracle:
        name = "oracle"

        def start(self, context):
            pass

        def propose(self, context, depth, sampler):
            return list(map(Draft, text.token_ids[len(context.tokens) - text.prompt_tokens :][:depth]))

    run = sweep([Oracle()], PROMPTS[:1] * 8, model=model, depths=3, batch="1,4", max_new_tokens=13, live=live)
    figures = [(row["batch"], row["tokens_per_second"], row["speedup"]) for row in run.results]
    wanted = [(1, 1 / 11, 1), (1, 4 / 14, 44 / 14), (4, 1 / 14, 1), (4, 4 / 26, 56 / 26)]
    np.testing.assert_allclose(figures, wanted, rtol=1e-5)


def test_an_estimate_at_a_batch_equals_the_measurement_on_a_steady_machine(model, heads, machine):  # noqa: F811
    options = {"model": model, "depths": "1,3,auto", "batch": 3, "max_new_tokens": 24}
    estimated, measured = (
        [row["speedup"] for row in sweep([heads["mtp"], "lookup"], PROMPTS, live=live, **options).results]
        for live in (False, True)
    )
    # The last requests of a replay are filled up with other answers than in live decoding.
    assert estimated == pytest.approx(measured, rel=0.03)


def test_auto_drafts_nothing_where_every_row_costs_a_step(model, machine):  # noqa: F811
    machine.cost = lambda rows: max(10, rows * 5)
    run = compare(["lookup"], PROMPTS[:1] * 4, model=model, depth="auto", batch="1,4", max_new_tokens=30)
    alone, together = (row for row in run.results if row["depth"])
    assert alone["proposed"] > 0
    assert (together["proposed"], together["speedup"]) == (0, pytest.approx(1))


def test_the_budget_gives_the_cheap_rows_to_the_likeliest_drafts():
    budget = DraftBudget(CostModel((4.0, 4.0, 4.0, 4.0, 4.8, 5.6), step=0.05), 3)
    assert budget.worth_a_row({0: 0.3, 1: 0.95, 2: 0.5}) == [0, 1, 2]
    assert budget.worth_a_step([0, 1, 2]) == []
    assert budget.worth_a_row({0: 1.0, 1: 0.9, 2: 1.0}) == [1]


def test_trees_share_one_budget():
    sure = {0: 0.9, 1: 0.3}
    costs = CostModel((2.0, 2.0, 2.0, 2.0, 2.0, 3.0, 4.0), step=0.01)
    trees = grow(lambda level: [[(7, sure[node.sequence])] for node in level], 3, [8, 8], costs)
    assert [len(tree.tokens) for tree in trees] == [3, 1]


def test_sampling_stays_exact_under_a_shared_budget(parts):
    """Each second token is counted against the target's own distribution after that first token."""
    target, drafters = parts
    costs = CostModel((1.0, 1.0, 1.1, 1.3, 1.6, 2.2, 3.0), step=0.01)
    settings = Settings(max_new_tokens=4, temperature=1, policy=DraftPolicy(3, adaptive=True, cost_model=costs))
    prefill = Prefill(target, [3, 4, 5], 4)
    answers = (Answer(prefill, drafters["draft"], settings, repeat=repeat) for repeat in range(3000))
    done = [answer.close() for answer in Scheduler(target, answers, 4, drafters["draft"], settings.policy)]
    assert len({answer.rounds[0].proposed for answer in done if answer.rounds}) > 1
    for first in (3, 4, 5):
        counts = np.bincount([answer.token_ids[1] for answer in done if answer.token_ids[0] == first], minlength=6)
        logits = Prefill(target, [3, 4, 5, first], 1).logits[0, :6]
        expected = counts.sum() * np.exp(logits) / np.exp(logits).sum()
        assert (np.abs(counts - expected) < 4 * np.sqrt(expected + 1)).all()


class Echo:
    """It keeps its text in a list that `start` clears in place, which two sequences could not share."""

    name = "echo"

    def __init__(self):
        self.prompt = []

    def start(self, context):
        self.prompt[:] = context.tokens

    def propose(self, context, depth, sampler):
        assert list(context.tokens[: len(self.prompt)]) == self.prompt
        return [Draft(self.prompt[len(context.tokens) % len(self.prompt)])]


def test_each_sequence_has_its_own_copy_of_a_users_drafter(model, monkeypatch):
    starts, real = [], Echo.start
    monkeypatch.setattr(Echo, "start", lambda *given: starts.append(1) or real(*given))
    found = by_batch(compare([Echo()], PROMPTS, model=model, batch="1,3", max_new_tokens=20))
    assert found[3] == found[1]
    assert len(starts) < 3 * len(PROMPTS) + 10  # once an answer, of the run or the trial, and not once a round


class ReadsThroughAClosure(Echo):
    def __init__(self):
        self.prompt = []
        self.last = lambda: len(self.prompt) % 7

    def propose(self, context, depth, sampler):
        return [Draft(self.last())]


class SharesThroughItsClass:
    name = "shared"
    length = 0

    def start(self, context):
        type(self).length = len(context.tokens)

    def propose(self, context, depth, sampler):
        return [Draft((len(context.tokens) - self.length) % 7)]


class Remembers:
    name = "remembers"

    def __init__(self):
        self.after = {}

    def start(self, context):
        pass

    def propose(self, context, depth, sampler):
        *before, last = context.tokens
        self.after[tuple(before)] = last
        return [Draft(self.after.get(tuple(context.tokens), 0))]


@pytest.mark.parametrize("drafter", [ReadsThroughAClosure, SharesThroughItsClass, Remembers])
def test_a_drafter_whose_copies_are_not_separate_is_refused_a_batch(model, drafter):
    with pytest.raises(MtpsimError, match="other drafts in a batch than alone"):
        compare([drafter()], PROMPTS, model=model, batch=2, max_new_tokens=8)


def test_a_live_batchs_interval_covers_the_scatter_of_its_steps(model, monkeypatch):
    """All the prompts share every step, and a drafter that drafts nothing is truly as fast as plain decoding."""

    class Silent(Echo):
        def propose(self, context, depth, sampler):
            return []

    rng, now = np.random.default_rng(0), [0.0]

    def clock(_):
        now[0] += rng.exponential()
        return now[0]

    monkeypatch.setattr(Model, "clock", clock)
    monkeypatch.setattr("mtpsim.report.quick.draw_quick_charts", lambda _: None)
    intervals = [
        compare([Silent()], PROMPTS, model=model, batch=7, max_new_tokens=30).rows[1].speedup_ci95 for _ in range(8)
    ]
    assert sum(low < 1 < high for low, high in intervals) >= 6
    # 29 steps that each vary by 70% leave a ratio uncertain by 19%, and six prompts widen that 2.8 times either way.
    assert 1.8 < np.median([high / low for low, high in intervals]) < 4


def test_a_killed_run_of_batches_goes_on_and_can_be_extended(model, monkeypatch):
    options = {"drafters": ["lookup"], "prompts": PROMPTS, "model": model, "max_new_tokens": 8, "out": "run"}
    kill_at(monkeypatch, RunFolder, "save_prompt", call=6)
    with pytest.raises(Killed):
        compare(batch="1,4", **options)
    compare(batch="1,4", **options)
    compare(batch=2, extend=True, **options)
    found = by_batch(load_run("run"))
    assert found[1] == found[2] == found[4]
    assert load_run("run").about["request"]["settings"]["batches"] == [1, 2, 4]


@pytest.mark.parametrize("batch", ["0", "1,,2", "2.5", "999", "many", ""])
def test_a_batch_size_that_cannot_be_is_refused(cli, no_long_work, batch):
    status, _, err = cli("compare", "--batch", batch)
    assert (status, "--batch is" in err, err.count("\n")) == (1, True, 1)


def test_batches_that_do_not_fit_in_memory_are_refused(model, monkeypatch):
    monkeypatch.setattr("mtpsim.running.live.CACHE_SHARE", 1e-9)
    with pytest.raises(MtpsimError, match="GB of KV cache"):
        compare(["lookup"], PROMPTS, model=model, batch=4)


def test_a_batch_drafts_nothing_unless_its_first_step_pays_for_its_start():
    """Each of four sequences expects 0.28 tokens more than its row costs."""
    passes = tuple(4 + 0.35 * drafts for drafts in range(9))
    for start, drafting in ((0.0, [0, 1, 2, 3]), (1.0, [0, 1, 2, 3]), (1.2, [])):
        budget = DraftBudget(CostModel(passes, step=0.0, start=start), 4)
        assert budget.worth_a_step(range(4)) == drafting
        assert budget.worth_a_step(range(4)) == [0, 1, 2, 3]  # a later step has no start to pay for
