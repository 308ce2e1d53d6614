"""How likely one answer is under each way in which it may have been written.

A way is a temperature, a cut, and a share of stray tokens. A stray token goes by its rank alone, whatever its logit,
as the words of someone else do. The model's own text has a few too, where a server's cut fell elsewhere or its text
was changed. Rounding and quantisation act like a small temperature.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from mtpsim.scoring.margins import BIN_WIDTH, BINS, Margins, bin_of
from mtpsim.settings import Settings

COLDEST = 0.02  # stands for greedy decoding
TEMPERATURES = (COLDEST, *(step / 20 for step in range(1, 31)))
TOP_PS = (1.0, 0.95, 0.9, 0.8, 0.5)
TOP_KS = (0, 50, 20, 10, 5, 3)
STRAY_SHARES = (0.005, 0.04, 0.2)  # the first is that of the model's own text
OPENING_TOKENS = 8  # another template shows most in an answer's first tokens
TOKENS_AT_ONCE = 128


class Cut(NamedTuple):
    top_p: float
    top_k: int


NO_CUT = Cut(1.0, 0)
# Besides a change of either one: no cut at all, llama-server's default, and two with a narrower top-k.
BOTH_CHANGED = (NO_CUT, Cut(0.95, 40), Cut(0.95, 20), Cut(0.8, 20))


@dataclass(frozen=True)
class Fit:
    """The arrays go by temperature, cut and stray share. The first temperature and cut are those claimed.

    A token is changed if it is not the target's first choice.
    """

    log_likelihood: np.ndarray  # [temperatures, cuts, stray shares]
    expected_changes: np.ndarray  # [temperatures, cuts]
    of_opening: np.ndarray  # [temperatures, cuts]: the log likelihood of its first tokens, as the model's own
    counts: np.ndarray  # its tokens, those that are changed, and those that are expected to be


def temperatures_for(settings: Settings) -> list[float]:
    return [max(settings.temperature, COLDEST), *TEMPERATURES]


def cuts_for(settings: Settings) -> list[Cut]:
    other_top_ps = [Cut(top_p, settings.top_k) for top_p in TOP_PS]
    other_top_ks = [Cut(settings.top_p, top_k) for top_k in TOP_KS]
    return list(dict.fromkeys([Cut(settings.top_p, settings.top_k), *other_top_ps, *other_top_ks, *BOTH_CHANGED]))


def fit_of(margins: Margins, settings: Settings) -> Fit:
    firsts = range(0, len(margins.tokens), TOKENS_AT_ONCE)
    blocks = [_probabilities(margins.rows(first, first + TOKENS_AT_ONCE), settings) for first in firsts]
    own, of_change = (torch.cat(parts).double().numpy() for parts in zip(*blocks, strict=True))
    ranks = margins.ranks.double().numpy()
    as_stray = (ranks**-0.5 - (ranks + 1) ** -0.5)[:, None, None]  # a power law, which sums to 1
    by_token = np.stack([np.log((1 - share) * own + share * as_stray) for share in STRAY_SHARES], -1)
    expected = of_change[:, 0, 0].sum() if settings.temperature else 0
    return Fit(
        log_likelihood=by_token.sum(0).astype(np.float32),
        expected_changes=of_change.sum(0).astype(np.float32),
        of_opening=by_token[:OPENING_TOKENS, ..., 0].sum(0).astype(np.float32),
        counts=np.array([len(ranks), (ranks > 1).sum(), expected]),
    )


def _probabilities(margins: Margins, settings: Settings) -> tuple[torch.Tensor, torch.Tensor]:
    """[tokens, temperatures, cuts]: of each saved token, and of any but the first choice.

    This is `sampling.distribution`, on gaps that are rounded to their bins.
    """
    top_ps, top_ks = map(torch.tensor, zip(*cuts_for(settings), strict=True))
    counts = margins.counts
    # The floor keeps the sums clear of denormal numbers, which are slow.
    exponents = -BIN_WIDTH * torch.arange(BINS) / torch.tensor(temperatures_for(settings))[:, None]
    weights = exponents.clamp(min=-60).exp()
    mass = (counts[:, None] * weights).cumsum(2)
    limits = torch.where(top_ks > 0, top_ks, torch.inf).repeat(len(counts), 1)
    last_in_top_k = torch.searchsorted(counts.cumsum(1), limits).clamp(max=BINS - 1)
    in_top_k = mass.gather(2, last_in_top_k[:, None].expand(-1, len(weights), -1))
    last_kept = torch.searchsorted(mass, in_top_k * top_ps)
    total = mass.gather(2, last_kept)
    bins = torch.from_numpy(bin_of(margins.gaps.numpy()))
    is_kept = bins[:, None, None] <= last_kept
    return weights[:, bins].T[..., None] * is_kept / total, 1 - 1 / total
