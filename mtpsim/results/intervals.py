"""95% intervals over prompts, for a pooled ratio and for the paired difference of two. Most are bootstrapped."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from statistics import NormalDist

import numpy as np

RESAMPLES = 4000
AT_ONCE = 250
Z = NormalDist().inv_cdf(0.975)
# With fewer, even a drafter that wins on every prompt does so by luck more than one time in twenty.
LEAST_PROMPTS_TO_TELL = 6

Sums = dict[str, tuple[float, int]]  # for each prompt, a ratio's numerator and denominator


def by_prompt(parts: Iterable[tuple[str, float, int]]) -> Sums:
    """Copies of a prompt are not independent, so they are drawn as one."""
    sums: Sums = {}
    for prompt, top, bottom in parts:
        if bottom:
            tops, bottoms = sums.get(prompt, (0, 0))
            sums[prompt] = tops + top, bottoms + bottom
    return sums


def pooled(sums: Sums) -> float | None:
    return sum(top for top, _ in sums.values()) / sum(bottom for _, bottom in sums.values()) if sums else None


def interval(sums: Sums) -> list[float] | None:
    if len(sums) < 2:
        return None
    tops, bottoms = resampled([sums[prompt] for prompt in sorted(sums)])
    return ends_of(tops / bottoms, len(sums))


def paired_interval(first: Sums, second: Sums) -> list[float] | None:
    """For `pooled(first) - pooled(second)`. Each resample takes the same prompts from both."""
    prompts = sorted(first.keys() | second.keys())
    if min(len(first), len(second)) < 2:
        return None
    totals = resampled([(*first.get(prompt, (0, 0)), *second.get(prompt, (0, 0))) for prompt in prompts])
    totals = totals[:, (totals[1] > 0) & (totals[3] > 0)]  # a sampled answer may have no rounds on one side
    return ends_of(totals[0] / totals[1] - totals[2] / totals[3], len(prompts))


def share_interval(sums: Sums) -> list[float]:
    """Wilson's, for a share of the prompts. A bootstrap would have no width where all of them agree."""
    count = len(sums)
    share = pooled(sums) or 0.0
    middle = (count * share + Z**2 / 2) / (count + Z**2)
    reach = Z * math.sqrt(count * share * (1 - share) + Z**2 / 4) / (count + Z**2)
    return [max(0.0, min(share, middle - reach)), min(1.0, max(share, middle + reach))]


def paired_share_interval(first: Sums, second: Sums) -> list[float]:
    """Agresti and Min's, for the difference of two such shares. It adds half a prompt with each pair of outcomes."""
    leads = np.array([first[prompt][0] - second[prompt][0] for prompt in first], np.float64)
    copies = np.array([count for _, count in first.values()], np.float64)
    weights = np.append(np.ones(len(first)), [0.5, 0.5, 0.5, 0.5])
    leads = np.append(leads, copies.mean() * np.array([1, -1, 0, 0]))
    copies = np.append(copies, [copies.mean()] * 4)
    middle = float(weights @ leads / (weights @ copies))
    reach = Z * math.sqrt(weights @ (leads - middle * copies) ** 2) / float(weights @ copies)
    return [max(-1.0, middle - reach), min(1.0, middle + reach)]


def resampled(rows: Sequence[Sequence[float]]) -> np.ndarray:
    """[columns, RESAMPLES]: each column's total in each resample of the rows."""
    columns = np.array(rows, np.float64).T.copy()
    return np.concatenate([np.einsum("rp,cp->rc", counts, columns) for counts in _draws(len(rows))]).T


@lru_cache(maxsize=8)
def _draws(count: int) -> list[np.ndarray]:
    """How often each resample takes each prompt. The same data always gets the same interval."""
    rng = np.random.default_rng(count)
    even = np.full(count, 1 / count)
    return [rng.multinomial(count, even, AT_ONCE).astype(np.uint8) for _ in range(RESAMPLES // AT_ONCE)]


def ends_of(estimates: np.ndarray, count: int) -> list[float]:
    """The expanded percentile interval. Plain 2.5% tails are too narrow for a few dozen prompts."""
    tail = NormalDist().cdf(-_student(count) * math.sqrt(count / (count - 1)))
    return [float(end) for end in np.quantile(estimates, [tail, 1 - tail])]


def prompts_needed(ends: Sequence[float], count: int, margin: float) -> int:
    """For an interval of plus or minus `margin`, from prompts that vary as do the `count` behind these `ends`."""
    deviation = (ends[1] - ends[0]) / 2 * math.sqrt(count) / _student(count)
    counts = range(LEAST_PROMPTS_TO_TELL, 10**15)
    return counts[bisect_left(counts, True, key=lambda more: _student(more) * deviation <= margin * math.sqrt(more))]


def _student(count: int) -> float:
    """The 97.5% point of Student's t for a mean of so many, by the Cornish-Fisher expansion."""
    freedom = count - 1
    return Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)
