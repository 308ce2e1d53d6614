"""The whole loop must give the target's distribution, and the test must notice when it does not."""

import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from tiny import END, random_logits, stock
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from mtpsim import Draft, Sampler
from mtpsim.engine import sampling, token_verifier
from mtpsim.engine.answer import Prefill
from mtpsim.engine.verifier import accept_ratio, residual, verifier_named
from mtpsim.settings import Settings

SAMPLES, LENGTH = 3000, 4  # the first token, then a round with two drafts
PROMPT = [0, 3, 4, 5, 3, 3, 5, 4, 2]
WARM, CUT = {"temperature": 1.3}, {"temperature": 0.8, "top_k": 4, "top_p": 0.9}


def stock_distribution(logits, settings):
    scores = TemperatureLogitsWarper(settings.temperature)(None, logits.double())
    if settings.top_k:
        scores = TopKLogitsWarper(settings.top_k)(None, scores)
    return TopPLogitsWarper(settings.top_p)(None, scores).softmax(-1)


def exact_probs(target, settings):
    """The chance of every possible output, from transformers alone."""
    texts = torch.tensor(list(itertools.product(range(6), repeat=LENGTH)))
    logits = stock(target)(torch.cat([torch.tensor(PROMPT).expand(len(texts), -1), texts], 1)).logits
    probs = stock_distribution(logits[:, -LENGTH - 1 : -1].flatten(0, 1), settings).view(len(texts), LENGTH, -1)
    outputs = Counter()
    for text, chance in zip(texts.tolist(), probs.gather(2, texts[..., None]).prod(1)[:, 0].tolist(), strict=True):
        outputs[tuple(text[: text.index(END) + 1] if END in text else text)] += chance
    return +outputs


def p_value(target, drafter, **options):
    settings = Settings(max_new_tokens=LENGTH, **options)
    probs = exact_probs(target, settings)
    decoder = Prefill(target, PROMPT, LENGTH)
    seen = Counter(tuple(decoder.decode(drafter, settings, repeat=n).token_ids) for n in range(SAMPLES))
    if seen.keys() - probs.keys():
        return 0.0
    cells = np.array([(seen[text], SAMPLES * chance) for text, chance in probs.items()])
    rare = cells[:, 1] < 5
    cells = np.vstack([cells[~rare], cells[rare].sum(0)]) if rare.any() else cells
    return chisquare(*cells.T, sum_check=False).pvalue


@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        (None, CUT),
        ("draft", WARM),
        ("draft", CUT),
        ("draft", {**WARM, "greedy_drafts": True}),
        ("mtp", CUT),
        ("mtp", {**CUT, "greedy_drafts": True}),
        ("eagle", WARM),
        ("lookup", WARM),
        ("mtp+lookup", WARM),
        ("medusa", WARM),
        ("draft", {**WARM, "verify": "block"}),
        ("mtp", {**CUT, "verify": "block"}),
        ("lookup", {**WARM, "verify": "block"}),
    ],
)
def test_output_follows_the_targets_distribution(parts, drafter, options):
    assert p_value(parts[0], parts[1].get(drafter), **options) > 1e-3


@pytest.mark.parametrize(
    ("rule", "broken", "options"),
    [
        ("accept_ratio", lambda p, draft: 1.0, WARM),
        ("accept_ratio", lambda p, draft: p[draft.token], WARM),
        ("accept_ratio", lambda p, draft: 1.4 * p[draft.token] / draft.probs[draft.token], WARM),
        ("accept_ratio", lambda p, draft: p.argmax() == draft.token, {**WARM, "greedy_drafts": True}),
        ("residual", lambda p, draft: p, WARM),
        ("residual", lambda p, draft: p, {**WARM, "greedy_drafts": True}),
    ],
    ids=["always", "ignores-q", "lenient", "ignores-temperature", "no-residual", "no-residual-greedy"],
)
def test_a_broken_rule_fails_the_same_test(parts, monkeypatch, rule, broken, options):
    monkeypatch.setattr(token_verifier, rule, broken)
    assert p_value(parts[0], parts[1]["draft"], **options) < 1e-5


settings = st.builds(
    Settings,
    max_new_tokens=st.just(1),
    temperature=st.floats(0.05, 5),
    top_p=st.one_of(st.just(1.0), st.floats(0.01, 0.99)),
    top_k=st.integers(0, 40),
)


@given(st.integers(0, 999), settings)
def test_temperature_and_cuts_are_those_of_transformers(seed, settings):
    logits = random_logits(seed, 30)
    expected = stock_distribution(torch.from_numpy(logits)[None], settings)[0]
    np.testing.assert_allclose(sampling.distribution(logits, settings), expected, atol=1e-12)


@given(st.integers(0, 999), settings, settings)
def test_accepting_and_redrawing_add_up_to_the_target_exactly(seed, target_settings, draft_settings):
    p, q = map(sampling.distribution, random_logits(seed, 2, 12), (target_settings, draft_settings))
    total = np.zeros(12)
    for token in q.nonzero()[0]:
        chance, rest = min(1, accept_ratio(p, Draft(token, q))), residual(p, Draft(token, q))
        total += q[token] * (chance * np.eye(12)[token] + (1 - chance) * rest / (rest.sum() or 1))
    np.testing.assert_allclose(total, p, atol=1e-12)


@pytest.mark.parametrize("options", [{"temperature": 1e-320}, {"temperature": 1.0, "top_p": 1e-320}])
def test_extreme_settings_pick_the_top_token(options):
    logits = random_logits(0, 30)
    assert sampling.distribution(logits, Settings(max_new_tokens=1, **options))[logits.argmax()] == 1


@pytest.mark.parametrize("rule", ["token", "block"])
def test_a_residual_of_nothing_falls_back_to_the_target(rule):
    """The draft's probabilities are a rounding above the target's, and the draw is the one that rejects."""
    logits = np.array([[-np.inf, 0, 1]] * 2)
    sampler = Sampler(Settings(max_new_tokens=2, temperature=1), 3, SimpleNamespace(random=lambda: 1 - 1e-13))
    draft = Draft(2, sampler.target_probs(logits[0]) * (1 + 1e-12))
    assert verifier_named(rule).verify(logits, [draft], sampler) == [1]
