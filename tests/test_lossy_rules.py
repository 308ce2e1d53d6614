"""Each lossy rule on made-up logits, against a naive form of its engine's kernel and by exact enumeration."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_verifiers import Branching

from mtpsim import Draft, DraftChain, Sampler
from mtpsim.engine.lossy import LossyRule, ThinkingTokens
from mtpsim.engine.lossy_rules import Fly, Relaxed, Threshold
from mtpsim.engine.sampling import log_likelihood
from mtpsim.engine.token_verifier import TokenVerifier
from mtpsim.engine.verifier import Withheld
from mtpsim.settings import Settings

SIZE = 6
SEEDS = st.integers(0, 9999)
NEUTRAL = [Relaxed(delta=0), Relaxed(top_k=1), Threshold(1, 1), Fly(threshold=2), Fly(top_k=1)]
OPEN, CLOSE = MARKS = ThinkingTokens(4, 5)


def sampler_for(depth, seed=0, **settings):
    return Sampler(Settings.of(depth, max_new_tokens=9, **settings), SIZE, np.random.default_rng(seed))


def verify(rule, logits, drafts, sampler, withheld=None, prompt=(0,), answer=()):
    chain = DraftChain([*prompt, *answer], len(prompt), drafts, withheld, logits, sampler, MARKS)
    return LossyRule(rule, "rule", "rule", {}).verify(chain)


def greedy_rounds(seed, depth):
    """With a drafter that is mostly right."""
    rng = np.random.default_rng(seed)
    for _ in range(20):
        logits = rng.normal(scale=2, size=(depth + 1, SIZE))
        yield logits, [int(row.argmax()) if rng.random() < 0.7 else int(rng.integers(SIZE)) for row in logits[:-1]]


def softmax(row):
    return np.exp(row) / np.exp(row).sum()


def outcomes(rule, probs, drafts):
    """The probability of each list of emitted tokens, at temperature 1."""
    found = {}
    scripts = [[]]
    while scripts:
        sampler = Branching(len(probs[0]), scripts.pop())
        with np.errstate(divide="ignore"):
            emitted, _ = verify(rule, np.log(probs), drafts, sampler)
        found[tuple(emitted)] = found.get(tuple(emitted), 0) + sampler.prob
        scripts += sampler.others
    return found


@pytest.mark.parametrize("rule", NEUTRAL, ids=repr)
@given(SEEDS, st.sampled_from([0, 0.7]), st.booleans(), st.none() | st.integers(0, 4))
def test_a_neutral_setting_draws_what_the_token_rule_draws(rule, seed, temperature, greedy_drafts, place):
    settings = {"temperature": temperature, "top_k": 4, "greedy_drafts": greedy_drafts}
    drafting, ours, theirs = (sampler_for(4, seed + offset, **settings) for offset in (1, 0, 0))
    rng = np.random.default_rng(seed)
    for _ in range(10):
        logits = rng.normal(size=(5, SIZE))
        *drafts, last = [drafting.draft(row + rng.normal(size=SIZE) / 3) for row in logits]
        withheld = None
        if place is not None and last.probs is not None:
            withheld = Withheld(place, [*drafts, last][place])
            drafts[place:] = [Draft(int(row.argmax())) for row in logits[place:-1]]
        expected = TokenVerifier().verify_chain(logits, drafts, withheld, theirs)
        assert verify(rule, logits, drafts, ours, withheld) == (expected, ())


@given(SEEDS, st.integers(1, 4), st.floats(0.01, 1))
def test_relaxed_accepts_the_candidates_of_tensorrt_llm(seed, top_k, delta):
    for logits, drafts in greedy_rounds(seed, 4):
        expected = []
        for row, draft in zip(logits, [*drafts, None], strict=True):
            probs = softmax(row)
            ranked = np.argsort(-probs)[:top_k]
            if draft not in [token for token in ranked if probs[token] >= probs[ranked[0]] - delta]:
                expected.append(ranked[0])
                break
            expected.append(draft)
        emitted, forgiven = verify(Relaxed(top_k, delta), logits, list(map(Draft, drafts)), sampler_for(4))
        assert emitted == expected
        assert list(forgiven) == [at for at, token in enumerate(emitted) if token != logits[at].argmax()]


@pytest.mark.parametrize(
    ("prompt", "answer", "is_relaxed"),
    [
        ([0], [1], False),
        ([0], [OPEN, 1], True),
        ([OPEN, 0], [1], True),
        ([OPEN, CLOSE], [1], True),  # TensorRT-LLM looks for no closer in the prompt
        ([OPEN], [1, CLOSE, 1], False),
        ([0], [OPEN, CLOSE, OPEN], True),
    ],
)
def test_relaxed_acts_only_while_thinking(prompt, answer, is_relaxed):
    logits = np.log([[0.4, 0.3, 0.1, 0.1, 0.05, 0.05]] * 2)
    rule = Relaxed().completed(can_think=True)
    emitted, _ = verify(rule, logits, [Draft(1)], sampler_for(1), prompt=prompt, answer=answer)
    assert emitted == ([1, 0] if is_relaxed else [0])


@given(SEEDS, st.integers(2, 9), st.none() | st.integers(1, 3), st.sampled_from([0, 0.3, 0.8]))
def test_fly_defers_a_rejection_as_vllm_does(seed, depth, window, threshold):
    width = window or min(6, depth - 1)
    for logits, drafts in greedy_rounds(seed, depth):
        length = 0
        pending = None
        for at, draft in enumerate(drafts):
            shares = softmax(np.sort(logits[at])[-3:])
            if draft == logits[at].argmax():
                if pending is None or at - pending == width:
                    length = at + 1
                    pending = None
            elif pending is None and at + width < depth and -(shares @ np.log(shares)) / np.log(3) >= threshold:
                pending = at
            else:
                break
        emitted, _ = verify(Fly(window, threshold), logits, list(map(Draft, drafts)), sampler_for(depth))
        assert emitted == [*drafts[:length], logits[length].argmax()]


def test_sampled_fly_keeps_a_refused_draft_if_the_next_one_passes():
    probs = np.array([[0.5, 0.3, 0.2], [0.6, 0.4, 0.0], [1.0, 0.0, 0.0]])
    assert outcomes(Fly(window=1), probs, [Draft(1), Draft(0)]) == pytest.approx(
        {(1, 0, 0): 0.6, (1, 1): 0.3 * 0.4, (0,): 0.5 * 0.4, (2,): 0.2 * 0.4}
    )


@pytest.mark.parametrize(
    ("single", "acc", "chance"), [(1, 1, 0.3), (1, 0.5, 0.6), (1, 0.2, 1), (0.29, 1, 1), (0.31, 0.75, 0.4)]
)
def test_the_thresholds_accept_with_sglangs_chance(single, acc, chance):
    found = outcomes(Threshold(single, acc), np.array([[0.5, 0.3, 0.2], [1.0, 0.0, 0.0]]), [Draft(1)])
    expected = {(1, 0): chance, (0,): (1 - chance) * 5 / 7, (2,): (1 - chance) * 2 / 7}
    assert found == pytest.approx({emitted: prob for emitted, prob in expected.items() if prob})


def test_a_threshold_that_is_left_out_is_sglangs_own():
    assert Threshold(single=0.5).completed(False) == Threshold(0.5, 1)
    assert Threshold(acc=1).completed(False) == Threshold(1, 1)


@pytest.mark.parametrize("rule", [Relaxed(), Threshold(0.3, 0.5), Fly(1)], ids=repr)
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_on_a_device_give_the_same_rounds(rule, temperature):
    ours, theirs = (sampler_for(4, temperature=temperature) for _ in range(2))
    for logits, tokens in greedy_rounds(0, 4):
        drafts = list(map(Draft, tokens))
        on_device = torch.tensor(logits)
        assert verify(rule, on_device, drafts, ours) == verify(rule, logits, drafts, theirs)
        assert log_likelihood(on_device[:4], tokens, SIZE) == pytest.approx(log_likelihood(logits[:4], tokens, SIZE))


class Always:
    def accepts(self, chain, at):
        return True


@pytest.mark.parametrize("settings", [{}, {"temperature": 1, "top_k": 2}, {"temperature": 1, "top_p": 0.6}])
def test_no_rule_keeps_a_token_that_the_target_cannot_draw(settings):
    logits = np.array([[3, 3, 0 if settings else -np.inf, 0, 0, 0]] * 2)
    emitted, forgiven = verify(Always(), logits, [Draft(2)], sampler_for(1, **settings))
    assert (emitted in ([0], [1]), forgiven) == (True, ())
