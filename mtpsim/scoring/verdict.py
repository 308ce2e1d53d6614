"""Whether the target wrote the answers with their settings; if not, which it did not write, and why.

Answers that claim the same settings are judged together, as a mixture of the ways in fit.py. So a few foreign
answers cannot hide in an average, and a small fault that no single answer proves is still found in many.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtpsim.results.schema import TextCheck
from mtpsim.scoring.answers import SavedAnswer
from mtpsim.scoring.fit import COLDEST, NO_CUT, OPENING_TOKENS, TEMPERATURES, Cut, Fit, cuts_for, temperatures_for
from mtpsim.settings import Settings

# A way passes for the claimed one if the shares of tokens that they change are this close, or both are this small.
CLOSE_SHARE = 0.03
ROUNDING_SHARE = 0.06
# In nats: how much likelier the text must be under other ways before any is doubted, and before a cause is preferred.
PROOF = 10.0
PREFERENCE = 4.0
MIXTURE_STEPS = 100
# Under another template, the temperature that fits the openings is above the rest's by this much, and this factor.
OPENING_EXCESS = 0.3
OPENING_FACTOR = 1.5
STATED = ("temperature", "top_p", "top_k")  # no flag overrides these where a row has them


class Claim(NamedTuple):
    temperature: float
    top_p: float
    top_k: int
    model: str | None  # as the log calls it

    @classmethod
    def of(cls, answer: SavedAnswer) -> "Claim":
        settings = answer.settings
        return cls(settings.temperature, settings.top_p, settings.top_k, answer.exchange.reply.model)

    @property
    def settings(self) -> Settings:
        return Settings(max_new_tokens=1, temperature=self.temperature, top_p=self.top_p, top_k=self.top_k)


@dataclass(frozen=True)
class Verdict:
    unfit: set[int]  # the answers' indices
    checks: list[TextCheck]
    remedy: str | None  # for the claim with the most unfit answers, whose check comes first


def judge(answers: Sequence[SavedAnswer], fits: dict[int, Fit]) -> Verdict:
    groups: dict[Claim, list[int]] = defaultdict(list)
    for index in sorted(fits):
        groups[Claim.of(answers[index])].append(index)
    unfit: set[int] = set()
    found = []
    for claim, indices in groups.items():
        flags = _are_unfit([fits[index] for index in indices], claim)
        failing = [index for index, is_unfit in zip(indices, flags, strict=True) if is_unfit]
        others = sorted({*indices} - {*failing})
        if others and _fails_at_openings(_together(fits, others), claim):  # a fault that they all share
            failing = indices
        unfit.update(failing)
        cause, remedy = (
            _cause(answers, failing, _together(fits, failing), claim, len(indices)) if failing else (None, None)
        )
        passing = _together(fits, [index for index in indices if index not in unfit] or indices)
        tokens, changed, expected = passing.counts.tolist()
        temperature, cut = _best_settings(passing, claim)
        check = TextCheck(
            **claim._asdict(),
            answers=len(indices),
            changed_share=changed / tokens,
            expected_changed_share=expected / tokens,
            fitted_temperature=temperature,
            fitted_top_p=cut.top_p,
            fitted_top_k=cut.top_k,
            unfit=len(failing),
            first_unfit=answers[failing[0]].exchange.where if failing else None,
            cause=cause,
        )
        found.append((check, remedy))
    found.sort(key=lambda pair: (-pair[0].unfit, -pair[0].answers))
    return Verdict(unfit, [check for check, _ in found], found[0][1])


def _together(fits: dict[int, Fit], indices: Sequence[int]) -> Fit:
    def total(name: str) -> np.ndarray:
        return np.asarray(sum(getattr(fits[index], name).astype(np.float64) for index in indices))

    return Fit(total("log_likelihood"), total("expected_changes"), total("of_opening"), total("counts"))


def _are_unfit(fits: Sequence[Fit], claim: Claim) -> np.ndarray:
    tokens = sum(fit.counts[0] for fit in fits)
    shares = np.stack([fit.expected_changes for fit in fits]).sum(0, np.float64) / tokens
    claimed = shares[0, 0] if claim.temperature else 0.0
    passes = np.zeros(fits[0].log_likelihood.shape, bool)
    passes[..., 0] = (claimed - CLOSE_SHARE <= shares) & (shares <= max(claimed + CLOSE_SHARE, ROUNDING_SHARE))
    passes[0, 0, 0] = True
    log_likelihoods = np.stack([fit.log_likelihood.ravel() for fit in fits])
    under_any, posteriors = _mixture(log_likelihoods)
    under_passing, _ = _mixture(log_likelihoods[:, passes.ravel()])
    return np.asarray((posteriors @ passes.ravel() < 0.5) & (under_any - under_passing > PROOF))


def _mixture(log_likelihoods: np.ndarray) -> tuple[float, np.ndarray]:
    """For [answers, ways]: the log likelihood of the best mixture of the ways, by EM, and each answer's posterior."""
    peaks = log_likelihoods.max(1, keepdims=True)
    likelihoods = np.exp(np.maximum(log_likelihoods - peaks, -40))
    weights = np.full(likelihoods.shape[1], 1 / likelihoods.shape[1], np.float32)
    for _ in range(MIXTURE_STEPS):
        weights = np.maximum(weights * (1 / (likelihoods @ weights) @ likelihoods) / len(likelihoods), 1e-12)
    totals = likelihoods @ weights
    likelihoods *= weights
    likelihoods /= totals[:, None]
    return float(np.log(totals).sum(dtype=np.float64) + peaks.sum(dtype=np.float64)), likelihoods


def _best_settings(fit: Fit, claim: Claim) -> tuple[float, Cut]:
    """Those under which the model's own text would be likeliest to be this one.

    The claimed cut stands unless another is clearly likelier. A cut acts much like a lower temperature, so the claimed
    temperature stands too if another cut alone explains the text.
    """
    own = fit.log_likelihood[..., 0]
    is_close = own >= own.max() - PREFERENCE
    if is_close[:, 0].any():
        column = 0
    elif claim.temperature and is_close[0].any():
        return claim.temperature, cuts_for(claim.settings)[int(own[0].argmax())]
    else:
        column = int(own.max(0).argmax())
    temperature = temperatures_for(claim.settings)[int(own[:, column].argmax())]
    return 0.0 if temperature == COLDEST else temperature, cuts_for(claim.settings)[column]


def _cause(answers: Sequence[SavedAnswer], failing: list[int], fit: Fit, claim: Claim, among: int) -> tuple[str, str]:
    """With its remedy. What the log itself shows comes before what the tokens suggest."""
    signs = Counter(sign for index in failing for sign in _signs(answers[index]))
    common = {sign for sign, count in signs.items() if 2 * count > len(failing)}
    temperature, cut = _best_settings(fit, claim)
    by_share = fit.log_likelihood.max((0, 1))
    is_foreign = by_share[1:].max() - by_share[0] > PREFERENCE or temperature == TEMPERATURES[-1]
    are_short = fit.counts[0] < 2 * OPENING_TOKENS * len(failing)
    named = f" (the log calls it {claim.model})" if claim.model else ""
    template = "give the --system, --template-kwargs or --raw that the server had, or rows with prompt_token_ids"

    if "reasoning" in common:
        return "the log leaves out their reasoning", "give rows that keep it, or the --template-kwargs that turn it off"
    if _fails_at_openings(fit, claim):
        if are_short:
            cause = "they are too short to tell whether they have another author or followed another template"
            return cause, f"give the --model that wrote them, or {template.removeprefix('give ')}"
        return "they part from it mostly in their first tokens, so they followed another template", template
    if is_foreign:
        return f"no temperature explains them, so they have another author{named}", "give the --model that wrote them"
    if "prompt length" in common:
        first = next(answers[index] for index in failing if "prompt length" in _signs(answers[index]))
        counts = (
            f"{first.exchange.reply.prompt_tokens:,} tokens in a prompt that has {len(first.encoded.tokens):,} here"
        )
        return f"the server counted {counts}, so it had another template or tokenizer{named}", template
    if unmodelled := sorted(common - {*STATED}):
        return f"their requests set {' and '.join(unmodelled)}, which is not modelled", "give requests without that"
    fitted = {"temperature": temperature, "top_p": cut.top_p, "top_k": cut.top_k}
    changes = {name: value for name, value in fitted.items() if value != getattr(claim, name)}
    if not changes:
        cause = f"only their average fits those settings, so they are a closely related model's{named} or a mix"
        return cause, "give the --model that wrote them, or give each row its own settings"
    cuts = [_cut_in_words(name, value) for name, value in changes.items() if name != "temperature"]
    cause = f"they fit temperature {temperature:g}" + (f" with {' and '.join(cuts)}" if cuts else "")
    is_hotter = temperature > claim.temperature
    related = f"a closely related model{named} or a coarsely quantised one"
    if are_short:
        related = f"another author{named}, which such short answers cannot rule out"
    if common & changes.keys():
        remedy = "mend the rows if the server overrode them"
        return (
            f"{cause}, against what their rows say",
            f"{remedy}, or else they are from {related}" if is_hotter else remedy,
        )
    flags = " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in changes.items())
    remedy = f"give {flags}" if 2 * len(failing) > among else "give their rows those settings"
    if "temperature" not in changes:
        return cause, f"{remedy} if the server applies that by default"
    return cause, f"{remedy}, unless they are from {related}" if is_hotter else remedy


def _cut_in_words(name: str, value: float) -> str:
    cut = name.replace("_", "-")
    return f"no {cut}" if value == {"top_p": 1, "top_k": 0}[name] else f"{cut} {value:g}"


def _signs(answer: SavedAnswer) -> list[str]:
    exchange = answer.exchange
    signs = {
        "reasoning": answer.lacks_reasoning,
        "prompt length": exchange.reply.prompt_tokens not in (None, len(answer.encoded.tokens)),
        **{name: getattr(exchange.settings, name) is not None for name in STATED},
    }
    return [*(sign for sign, is_shown in signs.items() if is_shown), *exchange.settings.unmodelled]


def _fails_at_openings(fit: Fit, claim: Claim) -> bool:
    """Rounding, a temperature and another author each act alike all along an answer."""
    whole = fit.log_likelihood[..., 0]
    column = cuts_for(claim.settings).index(NO_CUT)
    opening = fit.of_opening[:, column]
    rest = whole[:, column] - opening
    temperatures = temperatures_for(claim.settings)
    least = max(temperatures[rest.argmax()] + OPENING_EXCESS, temperatures[rest.argmax()] * OPENING_FACTOR)
    return bool(temperatures[opening.argmax()] >= least and opening.max() + rest.max() - whole.max() > PROOF)
