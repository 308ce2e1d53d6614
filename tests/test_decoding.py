import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import LETTERS, Scripted, make_model, naive_greedy, propose

from mtpsim import Context, Draft, Model, MtpsimError, compare, generate, sweep
from mtpsim.drafters.lookup import LookupDrafter
from mtpsim.prompts.encoding import encode_text
from mtpsim.results.metrics import row_of
from mtpsim.results.tally import Tally

PROMPT = "the cat sat on the mat"


@pytest.fixture(scope="module")
def answer(model):
    return naive_greedy(model, PROMPT, 60)


@pytest.mark.parametrize("depth", [0, 1, 5, 16])
@pytest.mark.parametrize("drafter", ["mtp", "eagle", "medusa", "draft", "lookup"])
def test_greedy_output_is_the_naive_output(either_runner, heads, small_folder, answer, drafter, depth):
    options = {"model": either_runner, "draft_model": small_folder, "depth": depth, "max_new_tokens": 60}
    output = generate(PROMPT, heads.get(drafter, drafter), **options)
    assert output.token_ids == answer
    assert [token for one in output.rounds for token in one.tokens] == answer[1:]
    assert max(len(one.drafts) for one in output.rounds) == min(depth, 5 if drafter == "medusa" else 16)
    assert all(token < either_runner.tokenizer.size for one in output.rounds for token in one.drafts)


@given(st.lists(st.integers(0, 16), min_size=1, max_size=6), st.integers(1, 16), st.integers(1, 60))
def test_each_round_accepts_just_the_right_drafts_and_stops_at_the_limit(model, answer, right, depth, limit):
    output = generate(PROMPT, Scripted(answer, right), model=model, depth=depth, max_new_tokens=limit)
    assert (output.token_ids, output.stop) == (answer[:limit], "limit")
    left = limit - 1
    for index, one in enumerate(output.rounds):
        assert len(one.drafts) == min(depth, left - 1)
        assert one.accepted == min(right[index % len(right)], depth, left - 1)
        left -= one.accepted + 1
    assert left == 0


@pytest.mark.parametrize("limit", [1, 2, 7])
def test_the_limit_is_met_exactly(model, answer, limit):
    assert generate(PROMPT, Scripted(answer), model=model, max_new_tokens=limit).token_ids == answer[:limit]


def test_figures_of_a_worked_example(model, answer):
    output = generate(PROMPT, Scripted(answer, [3, 0, 1, 2]), model=model, depth=3, max_new_tokens=30)
    figures = row_of(output.combination, [Tally.of(replace(output, rounds=output.rounds[:4]))])
    assert (figures.rounds, figures.tokens) == (4, 10)
    assert (figures.acceptance_length, figures.acceptance_rate) == (2.5, 0.5)
    assert figures.position_acceptance == [0.75, 0.5, 0.25]
    assert figures.conditional_acceptance == [0.75, 2 / 3, 0.5]
    assert figures.round_length_histogram == [1, 1, 1, 1]


def test_a_round_without_drafts_still_counts(model, answer):
    class EverySecondRound(Scripted):
        def propose(self, context, depth, sampler):
            drafts = super().propose(context, depth, sampler)
            return drafts if self.round % 2 else []

    output = generate(PROMPT, EverySecondRound(answer), model=model, depth=2, max_new_tokens=9)
    figures = row_of(output.combination, [Tally.of(output)])
    assert (figures.rounds, figures.acceptance_length, figures.acceptance_rate) == (4, 2, 1)


def test_with_no_rounds_every_figure_is_null(model):
    row = compare(["lookup"], [PROMPT], model=model, max_new_tokens=1).results[1]
    names = ["acceptance_length", "acceptance_rate", "position_acceptance", "tokens_per_second", "speedup"]
    assert (row["rounds"], [row[name] for name in names]) == (0, [None] * 5)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("position", [0, 2, 6])
def test_nothing_past_an_end_token_is_emitted_or_counted(tmp_path, answer, file, position):
    assert answer[position] not in answer[:position]
    path = Path(make_model(tmp_path / "model"), file)
    path.write_text(json.dumps({**json.loads(path.read_text()), "eos_token_id": [1, answer[position]]}))
    output = generate(PROMPT, Scripted(answer), model=str(path.parent))
    assert (output.token_ids, output.stop) == (answer[: position + 1], "end")
    assert [(len(one.drafts), one.accepted) for one in output.rounds] == [(position - 1, position - 1)] * bool(position)


@pytest.mark.parametrize("layout", ["llama", "gpt2"])
def test_depth_shrinks_at_the_edge_of_the_window(tmp_path, caplog, layout):
    model = Model(make_model(tmp_path / "model", layout=layout, max_position_embeddings=37))
    output = generate(PROMPT, "draft", model=model, draft_model=model)
    assert (output.token_ids, output.stop) == (naive_greedy(model, PROMPT, 9), "window")
    assert [len(one.drafts) for one in output.rounds] == [5, 1]
    assert "context window" in caplog.text


@pytest.mark.parametrize("window", [10, 47])
def test_a_draft_model_that_could_not_draft_to_the_end_is_refused(model, answer, tmp_path, window):
    short = make_model(tmp_path / "short", layout="gpt2", max_position_embeddings=window)
    with pytest.raises(MtpsimError, match=f"takes 48 tokens, and the draft model's window is {window}"):
        generate(PROMPT, "draft", model=model, draft_model=short, max_new_tokens=20)
    if window == 47:
        run = sweep(["draft"], [PROMPT], model=model, draft_model=short, max_new_tokens=19)
        assert run.outputs[-1].token_ids == answer[:19]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.8, "top_k": 9}])
def test_a_model_that_drafts_for_itself_is_always_right(model, sampling):
    output = generate(PROMPT, "draft", model=model, draft_model=model, max_new_tokens=60, seed=1, **sampling)
    assert len(output.rounds) > 2
    assert row_of(output.combination, [Tally.of(output)]).acceptance_rate == 1


def test_a_draft_model_forgets_its_rejected_drafts(model, small_folder):
    small, output = Model(small_folder), generate(PROMPT, "draft", model=model, draft_model=small_folder, depth=3)
    tokens = encode_text(model, PROMPT) + output.token_ids[:1]
    assert {one.accepted for one in output.rounds} >= {0, 1}
    for one in output.rounds[:-1]:
        fresh = small.runner.forward(tokens + one.drafts[:-1], small.runner.new_cache(512), len(one.drafts)).logits
        assert fresh[:, : len(LETTERS) + 3].argmax(1).tolist() == one.drafts
        tokens += one.tokens


def test_padding_ids_are_never_emitted(small_folder):
    output = generate(PROMPT, "lookup", model=small_folder, temperature=2.0)
    assert max(output.token_ids) < len(LETTERS) + 3


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_no_state_leaks_between_prompts_or_drafters(model, heads, small_folder, temperature):
    def rounds(drafters, prompts):
        run = compare(drafters, prompts, model=model, draft_model=small_folder, temperature=temperature)
        return {(o.drafter, o.prompt): [(one.drafts, one.tokens) for one in o.rounds] for o in run.outputs}

    drafters, prompts = [heads["mtp"], heads["eagle"], "draft", "lookup"], [PROMPT, "z", "0123456789, why?"]
    assert rounds(drafters, prompts) == rounds(drafters[::-1], prompts[::-1])


def test_chance_differs_between_seeds_and_between_copies_of_a_prompt(model):
    runs = [compare([], [PROMPT] * 2, model=model, temperature=1.0, seed=seed) for seed in (0, 1)]
    assert len({output.text for run in runs for output in run.outputs}) == 4


@given(st.lists(st.integers(0, 3), min_size=2, max_size=40), st.integers(1, 8))
def test_lookup_copies_from_the_latest_of_the_longest_matches(tokens, depth):
    matches = [
        (size, end)
        for end in range(1, len(tokens))
        for size in range(1, min(6, end) + 1)
        if tokens[end - size : end] == tokens[-size:]
    ]
    extended = list(tokens)
    for step in range(depth if matches else 0):
        extended.append(extended[max(matches)[1] + step])
    drafts = propose(LookupDrafter(), None, Context(tokens, None, None, 99), depth, None).drafts
    assert [draft.token for draft in drafts] == extended[len(tokens) :]


@pytest.mark.parametrize(
    ("drafts", "fault"),
    [
        ([Draft(3)] * 6, "depth"),
        ([3], "in place of a Draft"),
        (None, "in place of a list"),
        ([Draft(45)], "not in the vocabulary"),
        ([Draft(-1)], "not in the vocabulary"),
        ([Draft(3, np.eye(45)[4])], "probs"),
        ([Draft(3, np.ones(45))], "probs"),
    ],
)
def test_a_faulty_drafter_is_named(model, drafts, fault):
    drafter = Scripted([])
    drafter.propose = lambda context, depth, sampler: drafts
    with pytest.raises(MtpsimError, match=f"scripted proposed.*{fault}"):
        generate(PROMPT, drafter, model=model)
