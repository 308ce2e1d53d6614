"""`suffix`: its rule against naive counting, and what its memory holds when each request comes."""

import json
from collections import Counter
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import Killed, kill_at, rounds_of

import mtpsim
from mtpsim import MtpsimError, compare, sweep
from mtpsim.drafters.memory import Memory, PastAnswer
from mtpsim.drafters.suffix import SuffixDrafter, SuffixOptions
from mtpsim.drafters.suffix_rule import _first_among_equals
from mtpsim.engine.drafter import Context, DraftRequest
from mtpsim.policy import DraftPolicy
from mtpsim.results.folder import RunFolder
from mtpsim.results.intervals import by_prompt, interval
from mtpsim.results.metrics import summarise
from mtpsim.results.records import Round
from mtpsim.settings import Settings

pytestmark = pytest.mark.usefixtures("no_charts")

PROMPTS = [f"{word} {number}" for word in ("the cat sat", "abc abc", "why, then") for number in range(3)]
TOKENS = 24
TEXT = st.lists(st.integers(0, 2), min_size=1, max_size=25)


def drafts_after(earlier, prompt, answer, depth, **options):
    memory = Memory([PastAnswer((), np.array(tokens, np.int32)) for tokens in earlier])
    drafter = SuffixDrafter(SuffixOptions(**options)).recalling(memory.recall(len(earlier), 10**6))
    state = drafter.new_state(Context([*prompt, answer[0]], None, None, 999))
    request = DraftRequest(state, Context(prompt + answer, None, None, 999), depth, None)
    return drafter.propose([request], DraftPolicy(depth))[0].tokens


def naive_candidates(texts, context, depth, longest, offset):
    """For each length of match, the score and the drafts, by counting strings anew at every step."""

    def following(string):
        ends = ((text, end) for text in texts for end in range(len(string), len(text) + 1))
        return [text[end] if end < len(text) else -1 for text, end in ends if text[end - len(string) : end] == string]

    for length in range(1, min(longest, len(context))):
        drafts = []
        prob = Fraction(1)
        score = Fraction(0)
        while len(drafts) < min(depth, length + offset, longest - length):
            tokens = following(context[-length:] + drafts)
            if not set(tokens) - {-1}:
                break
            token = _first_among_equals(tokens)
            assert tokens.count(token) == max(Counter(filter((-1).__ne__, tokens)).values())
            prob *= Fraction(tokens.count(token), len(tokens))
            if prob < 0.101:
                break
            drafts.append(token)
            score += prob
        yield score, drafts


@settings(max_examples=300)
@given(st.lists(TEXT, max_size=4), TEXT, TEXT, st.integers(1, 8), st.sampled_from([3, 6, 64]), st.integers(0, 2))
def test_its_drafts_have_the_best_score_of_any_match(earlier, prompt, answer, depth, longest, offset):
    context = prompt + answer
    candidates = [
        (0, []),
        *naive_candidates([context], context, depth, longest, offset),
        *naive_candidates([*earlier, answer], context, depth, longest, offset),
    ]
    best = max(score for score, _ in candidates)
    options = {"max_tree_depth": longest, "max_spec_offset": offset, "min_token_prob": 0.101}  # no exact tie with it
    drafts = drafts_after(earlier, prompt, answer, depth, **options)
    assert drafts in [drafts for score, drafts in candidates if score == best]


@pytest.mark.parametrize(
    ("following", "drafted"), [([1, 2], 1), ([1, 2, 2, 1], 1), ([1, 2, 1, 2], 2), ([1, 2, 3, 3, 2], 3)]
)
def test_a_tie_falls_as_in_arctics_tree(following, drafted):
    """experiments/engines/suffix_arctic.py sets the whole rule against Arctic's code."""
    assert drafts_after([[7, token] for token in following], [8], [7], 1) == [drafted]


def of_suffix(run, **fields):
    wanted = {"drafter": "suffix", **fields}
    return [output for output in run.outputs if wanted.items() <= vars(output).items()]


@pytest.mark.parametrize("batch", [1, 3])
def test_each_request_sees_the_answers_that_were_finished_before_it(model, batch):
    asked = {"model": model, "max_new_tokens": TOKENS, "batch": batch, "depths": 4}
    live = of_suffix(sweep(["suffix"], PROMPTS, live=True, **asked))
    assert list(map(rounds_of, live)) == list(map(rounds_of, of_suffix(sweep(["suffix"], PROMPTS, **asked))))
    gained = 0
    for index, output in enumerate(live):
        earlier = [before.token_ids for before in live[: max(0, index + 1 - batch)]]
        assert output.remembered_tokens == sum(map(len, earlier))
        prompt = model.tokenizer.encode(output.rendered_prompt)
        for round_, start in zip(output.rounds, output.round_starts, strict=True):
            depth = min(4, TOKENS - start - 1)
            assert round_.drafts == drafts_after(earlier, prompt, output.token_ids[:start], depth)
            gained += round_.drafts != drafts_after([], prompt, output.token_ids[:start], depth)
    assert gained


def test_no_other_depth_retry_or_resumed_run_changes_its_rounds(model, monkeypatch):
    asked = {"model": model, "max_new_tokens": TOKENS}
    swept = sweep(["suffix"], PROMPTS, depths="1-8", **asked)
    monkeypatch.setattr("mtpsim.running.live._was_disturbed", lambda _: True)
    for depth in (1, 3, 8):
        with monkeypatch.context() as patch:
            kill_at(patch, RunFolder, "save_prompt", 5)
            with pytest.raises(Killed):
                compare(["suffix"], PROMPTS, depth=depth, out=f"run{depth}", **asked)
        alone = compare(["suffix"], PROMPTS, depth=depth, out=f"run{depth}", **asked)
        assert list(map(rounds_of, of_suffix(alone))) == list(map(rounds_of, of_suffix(swept, depth=depth)))


def test_an_answer_to_the_same_prompt_is_hidden_in_the_run_and_in_the_log(model, caplog):
    asked = {"model": model, "max_new_tokens": TOKENS, "depths": 4}
    first, again = of_suffix(sweep(["suffix"], PROMPTS[:1] * 2, **asked))
    assert rounds_of(first) == rounds_of(again)
    assert "1 of the prompts were answered before" in caplog.text
    _, seen = of_suffix(sweep(["suffix"], PROMPTS[:1] * 2, drafter_options={"repeats": True}, **asked))
    assert len(seen.rounds) < len(first.rounds) / 2

    logged = sweep(["lookup"], PROMPTS[:1], system="another", **asked)
    with_ids = [{"prompt_token_ids": model.tokenizer.encode(first.rendered_prompt), "token_ids": first.token_ids}]
    templated = [{"prompt": logged.outputs[0].rendered_prompt, "completion": first.text}]
    asking = {"role": "user", "content": PROMPTS[0]}
    request = {"messages": [asking, {"role": "assistant", "content": "x"}], "continue_final_message": True}
    begun = [{"request": request, "response": first.text}]
    for log in (logged.folder, with_ids, templated, begun):
        (output,) = of_suffix(sweep(["suffix"], PROMPTS[:1], drafter_options={"log": log}, **asked))
        assert (output.remembered_tokens, rounds_of(output)) == (0, rounds_of(first))


def test_a_log_counts_as_earlier_requests_and_score_gives_a_sweeps_rounds(model, cli, tmp_path):
    asked = {"model": model, "max_new_tokens": TOKENS, "depths": 4}
    whole = sweep(["suffix"], PROMPTS, **asked)
    wanted = list(map(rounds_of, of_suffix(whole)))
    scored = mtpsim.score(whole, ["suffix"], model=model, depths=4, timing=False)
    assert list(map(rounds_of, of_suffix(scored))) == wanted

    rows = [{"prompt": one.prompt, "response": one.text, "token_ids": one.token_ids} for one in of_suffix(whole)[:5]]
    (tmp_path / "old.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "new.txt").write_text("\n".join(PROMPTS[5:]))
    flags = ["--model", model.name, "--max-new-tokens", TOKENS, "--depths", 4, "--prompts", "new.txt", "--out", "run"]
    status, out, _ = cli("sweep", "--drafters", "suffix", "--drafter-option", "log=old.jsonl", *flags)
    assert (status, "in this order, after 5 answers of old," in " ".join(out.split())) == (0, True)
    assert list(map(rounds_of, of_suffix(mtpsim.load_run("run")))) == wanted[5:]


def test_a_full_memory_forgets_its_oldest_answers(model):
    run = sweep(["suffix"], PROMPTS, model=model, max_new_tokens=10, depths=2, drafter_options={"memory_tokens": 25})
    assert [output.remembered_tokens for output in of_suffix(run)] == [0, 10, *[20] * 7]


def test_intervals_are_over_stretches_of_the_run(model):
    """A hundred requests come in ten bursts, each with its own acceptance length."""
    (like,) = of_suffix(sweep(["suffix"], PROMPTS[:1], model=model, max_new_tokens=2, depths=3))
    lengths = [1 + 3 * (index // 10 % 2) for index in range(100)]

    def output(index, length, **fields):
        rounds = [Round([5] * (length - 1), [5] * length, length - 1, 0.0, 0.0)]
        tokens = {"token_ids": [5] * (length + 1), "pieces": ["c"] * (length + 1), "rounds": rounds}
        return replace(like, prompt=str(index), prompt_index=index, **tokens, **fields)

    outputs = [output(index, length, stretch=index // 10) for index, length in enumerate(lengths)]
    outputs += [output(index, 2, drafter="lookup", stretch=None, remembered_tokens=None) for index in range(100)]
    summary = summarise(outputs, Settings(max_new_tokens=2))
    low, high = summary.results[0].acceptance_length_ci95
    naive_low, naive_high = interval(by_prompt((str(index), length, 1) for index, length in enumerate(lengths)))
    assert naive_low > 2
    assert high - low > 2.5 * (naive_high - naive_low)
    assert summary.differences[0].within_noise
    assert [row.acceptance_length for row in summary.by_order] == [1, 4] * 5 + [2] * 10


def test_the_figure_shows_every_drafter_on_the_same_stretches(model):
    run = sweep(["suffix", "lookup"], [*PROMPTS, "x", "y", "z"], model=model, max_new_tokens=64, depths=1)
    assert [output.stretch for output in of_suffix(run)] == [0, 0, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9]
    lines = mtpsim.plot(run, "memory", legend=False).lines[:2]
    assert [list(line.get_xdata()) for line in lines] == [[2, 3, 4, 5, 6, 8, 9, 10, 11, 12]] * 2
    assert lines[0].get_ydata()[-1] == of_suffix(run)[-1].acceptance_length


def test_it_runs_under_a_lossy_rule(model):
    run = compare(["suffix"], PROMPTS[:3], model=model, max_new_tokens=TOKENS, verify="relaxed")
    assert [row.lossy_rule for row in run.figures.by_order] == [None] * 3 + ["relaxed"] * 3


def test_a_run_takes_more_depths_but_no_other_prompts_or_order(model):
    asked = {"model": model, "max_new_tokens": 8, "out": "run"}
    sweep(["suffix"], PROMPTS[:4], depths=2, **asked)
    for prompts in (PROMPTS[:5], PROMPTS[3::-1]):
        with pytest.raises(MtpsimError, match="depend on all the prompts and their order"):
            sweep(["suffix"], prompts, depths="2,3", extend=True, **asked)
    extended = sweep(["suffix"], PROMPTS[:4], depths="2,3", extend=True, **asked)
    assert [output.remembered_tokens for output in of_suffix(extended, depth=3)] == [0, 8, 16, 24]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("min_token_prob=2", "min_token_prob is 2; expected float <= 1"),
        ("repeats=yes", "expected bool"),
        ("log=old.jsonl", "old.jsonl"),
    ],
)
def test_a_bad_option_is_named_before_any_weights_load(model_folder, no_long_work, option, message):
    with pytest.raises(MtpsimError, match=message):
        sweep(["suffix"], PROMPTS, model=model_folder, drafter_options=[option])
