"""How likely one answer is under each way in which it may have been written.

A way is a temperature, a top-p, and a share of stray tokens. A stray token goes by its rank alone, whatever its logit,
as the words of someone else do. The model's own text has a few too, where a server's cut fell elsewhere or its text
was changed. Rounding and quantisation act like a small temperature.
"""

from dataclasses import dataclass

import numpy as np
import torch

from mtpsim.scoring.margins import BIN_WIDTH, BINS, Margins, bin_of
from mtpsim.settings import Settings

COLDEST = 0.02  # stands for greedy decoding
TEMPERATURES = (COLDEST, *(step / 20 for step in range(1, 31)))
TOP_PS = (1.0, 0.95, 0.9, 0.8)
STRAY_SHARES = (0.005, 0.04, 0.2)  # the first is that of the model's own text
OPENING_TOKENS = 8  # another template shows most in an answer's first tokens
TOKENS_AT_ONCE = 128


@dataclass(frozen=True)
class Fit:
    """The arrays go by temperature, top-p and stray share. The first temperature and top-p are those claimed.

    A token is changed if it is not the target's first choice.
    """

    log_likelihood: np.ndarray  # [temperatures, top-ps, stray shares]
    expected_changes: np.ndarray  # [temperatures, top-ps]
    of_opening: np.ndarray  # [temperatures, top-ps]: the log likelihood of its first tokens, as the model's own
    counts: np.ndarray  # its tokens, those that are changed, and those that are expected to be


def temperatures_for(settings: Settings) -> list[float]:
    return [max(settings.temperature, COLDEST), *TEMPERATURES]


def top_ps_for(settings: Settings) -> list[float]:
    return [settings.top_p, *TOP_PS]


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
    """[tokens, temperatures, top-ps]: of each saved token, and of any but the first choice.

    This is `sampling.distribution`, on gaps that are rounded to their bins.
    """
    counts = margins.counts
    if settings.top_k:
        counts = counts * (counts.cumsum(1) - counts < settings.top_k)
    # The floor keeps the sums clear of denormal numbers, which are slow.
    exponents = -BIN_WIDTH * torch.arange(BINS) / torch.tensor(temperatures_for(settings))[:, None]
    weights = exponents.clamp(min=-60).exp()
    mass = (counts[:, None] * weights).cumsum(2)
    last_kept = torch.searchsorted(mass, mass[..., -1:] * torch.tensor(top_ps_for(settings)))
    total = mass.gather(2, last_kept)
    bins = torch.from_numpy(bin_of(margins.gaps.numpy()))
    is_kept = bins[:, None, None] <= last_kept
    return weights[:, bins].T[..., None] * is_kept / total, 1 - 1 / total
