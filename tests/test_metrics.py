"""Intervals, paired differences, categories and loops."""

from dataclasses import replace

import numpy as np
import pytest
from made_up import output

from mtpsim.results.intervals import interval, paired_interval
from mtpsim.results.loops import loops
from mtpsim.results.metrics import summarise
from mtpsim.settings import Settings

SETTINGS = Settings(max_new_tokens=9)


def draw_sums(rng, prompts):
    """Prompts differ widely in ease and in length. Over all prompts there are 2 tokens a round."""
    rounds = rng.integers(5, 80, prompts)
    accepted = rng.poisson(rounds * rng.gamma(4, 1 / 4, prompts))
    return {str(index): (int(n + more), int(n)) for index, (n, more) in enumerate(zip(rounds, accepted, strict=True))}


@pytest.mark.parametrize("prompts", [12, 48])
def test_the_interval_holds_the_truth_about_95_times_in_100(prompts):
    rng = np.random.default_rng(0)
    ends = np.array([interval(draw_sums(rng, prompts)) for _ in range(600)])
    assert 0.91 <= np.mean((ends[:, 0] <= 2) & (ends[:, 1] >= 2)) <= 0.975


def test_pairing_sees_a_small_steady_lead_that_the_two_intervals_hide():
    behind = draw_sums(np.random.default_rng(1), 30)
    ahead = {prompt: (tokens + 2, rounds) for prompt, (tokens, rounds) in behind.items()}
    assert interval(ahead)[0] < interval(behind)[1]
    assert 0 < paired_interval(ahead, behind)[0] < paired_interval(ahead, behind)[1] < 0.1


@pytest.mark.parametrize(
    ("leads", "noise"), [([1] * 8, False), ([2, -1, 1, -1, 1, -1, 1, -1], True), ([1] * 5, True)], ids=str
)
def test_a_difference_is_within_noise_if_its_interval_holds_zero_or_prompts_are_few(leads, noise):
    outputs = [output([1, 1], "eagle", index=index) for index in range(len(leads))]
    outputs += [output([1, 1 + lead], "mtp", index=index) for index, lead in enumerate(leads)]
    (row,) = summarise(outputs, SETTINGS).differences
    assert (row.drafter, row.against, row.within_noise) == ("mtp", "eagle", noise)
    assert row.difference == pytest.approx(sum(leads) / (2 * len(leads)))


def test_copies_of_a_prompt_do_not_narrow_the_interval():
    outputs = [output([index % 4, 0, 1], index=index) for index in range(8)]
    once, many = (summarise(outputs * copies, SETTINGS).results[0] for copies in (1, 10))
    assert once.acceptance_length_ci95 == many.acceptance_length_ci95
    assert summarise(outputs[:1] * 10, SETTINGS).results[0].acceptance_length_ci95 is None


def test_a_replay_without_timings_has_no_speeds():
    outputs = [output([0, 0], "plain", 0), output([1, 2])]
    outputs = [
        replace(one, rounds=[replace(round_, draft_seconds=0.0, verify_seconds=0.0) for round_ in one.rounds])
        for one in outputs
    ]
    summary = summarise(outputs, SETTINGS)
    row = summary.results[1]
    assert row.acceptance_length == 2.5
    assert {row.speedup, row.tokens_per_second, row.draft_seconds_per_round, row.same_as_plain, summary.timing} == {
        None
    }


def test_categories_and_loops_split_the_same_rounds():
    outputs = [
        output([3, 3, 3], index=0, category="a", loops=True),
        output([0, 1], index=1, category="a"),
        output([2], index=2),
    ]
    (row,) = summarise(outputs, SETTINGS).results
    assert (row.acceptance_length, row.looping_outputs, row.acceptance_length_without_loops) == (3, 1, 2)
    assert row.round_length_histogram == [1, 1, 1, 3]
    assert [(own.category, own.rounds, own.acceptance_length) for own in row.by_category] == [
        ("a", 5, 3),
        (None, 1, 3),
    ]


@pytest.mark.parametrize(
    ("text", "cut_off", "expected"),
    [
        ("so " + "ha" * 10, False, True),
        ("Well. " + "the same line\n" * 3 + "Done.", False, True),
        ("Well. " + "a sentence said twice. " * 2, True, True),
        ("Well. " + "a sentence said twice. " * 2, False, False),
        ("".join(f"{n}. the same item\n" for n in range(8, 12)), False, True),
        ("".join(f"{n}\n" for n in range(30)), True, False),
        ("".join(f"{n} x 7 = {7 * n}\n" for n in range(1, 9)), True, False),
        ("a rule:\n----------\nand no more", True, False),
        ("", True, False),
    ],
)
def test_loops_are_flagged(text, cut_off, expected):
    assert loops([ord(letter) for letter in text], list(text), cut_off) == expected
