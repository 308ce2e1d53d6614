"""Faults that other engines have shipped. Each is planted here as a faulty part, and the test that guards against it
must then find a wrong result. A crash does not count.
"""

import inspect
from dataclasses import replace

import numpy as np
import pytest
import test_cli
import test_decoding
import test_heads
import test_metrics
import test_runners
import test_sampling
from tiny import naive_greedy

from mtpsim import Draft, Model, registry
from mtpsim.drafters.head import HeadDrafter
from mtpsim.engine.answer import Answer, Prefill
from mtpsim.engine.sampling import Sampler
from mtpsim.engine.token_verifier import TokenVerifier
from mtpsim.engine.verifier import accept_ratio, residual
from mtpsim.heads.caches import Group
from mtpsim.heads.mtp.model import MtpHead
from mtpsim.heads.store import StoredHead
from mtpsim.results.tally import Tally
from mtpsim.targets.cpu.runner import TunedCache, TunedRunner
from mtpsim.targets.folder import FolderCheckpoint
from mtpsim.targets.generation import Generation
from mtpsim.targets.hf.kv_cache import TransformersCache
from mtpsim.targets.tokenizer import Tokenizer


class NoBonusToken(TokenVerifier):
    def verify(self, logits, drafts, sampler):
        return super().verify(logits, drafts, sampler)[: max(1, len(drafts))]


class GreedyAtAnyTemperature(TokenVerifier):
    def verify_sampled(self, logits, drafts, sampler):
        return self.verify(
            logits, drafts, Sampler(replace(sampler.settings, temperature=0), sampler.vocabulary_size, None)
        )


class TrustsTheResidual(TokenVerifier):
    def verify_sampled(self, logits, drafts, sampler):
        probs = sampler.target_probs(logits[0])
        is_kept = sampler.flip(accept_ratio(probs, drafts[0]))
        return [drafts[0].token, sampler.choose(logits[1])] if is_kept else [sampler.draw(residual(probs, drafts[0]))]


class CutsItsDrafts(Sampler):
    def draft(self, logits, tokens=None):
        probs = super().draft(logits, tokens).probs
        return Draft(self.draw(probs * (probs > 0.2) + 1e-9 * probs), probs)


class SkipsEmptyRounds(Tally):
    @classmethod
    def of(cls, output):
        return Tally.of(replace(output, rounds=[latest for latest in output.rounds if latest.proposed]))


class BlindToLoops(Tally):
    @classmethod
    def of(cls, output):
        return Tally.of(replace(output, loops=False))


class EndsOnlyBetweenRounds(Answer):
    def ends_after(self, drafts):
        return not drafts and super().ends_after(drafts)


class FinishesItsLastRound(Prefill):
    def __init__(self, model, prompt, max_new_tokens, *rest):
        super().__init__(model, prompt, max_new_tokens + (1 - max_new_tokens) % 6, *rest)


class KnowsOneEndToken(Generation):
    def __init__(self, checkpoint, tokenizer):
        super().__init__(checkpoint, tokenizer)
        self.end_tokens = frozenset([tokenizer.end_token])


class Windowless(FolderCheckpoint):
    window = 512


class RoundsByRowCount(TunedRunner):
    def _logits(self, states):
        return super()._logits(states * len(states)) / len(states)


class KeepsARejectedDraft(TunedCache):
    def truncate(self, length):
        super().truncate(min(self.length, length + 1))


class CannotRollBackPastItsWindow(TransformersCache):
    """Once its window is full, the rejected drafts have overwritten entries that it needs."""

    def truncate(self, length):
        if self.length >= 12:
            self.keep_path(0, range(self.length - length, self.length))
        super().truncate(length)


class EmitsPadding(Sampler):
    def target_probs(self, logits):
        return np.exp((logits - logits.max()) / self.settings.temperature)


class ComparesSizes(Tokenizer):
    def require_same(self, draft):
        if self.size != draft.size:
            super().require_same(draft)


class AlwaysAddsAStartToken(Tokenizer):
    def encode(self, text, start_token=False):
        return self.inner.encode(text)


class TrainsWithAShiftedMask(Group):
    @property
    def visible(self):
        return super().visible | super().visible.roll(1, 1)


class TrainsAtShiftedPositions(MtpHead):
    def rotate(self, heads, positions):
        return super().rotate(heads, positions - 1)


class FitsAnyModel(StoredHead):
    def require_fit(self, target, other_weights):
        pass


class KeepsItsVocabulary(HeadDrafter):
    def new_state(self, context):
        self.head.vocabulary.add(context.tokens)
        return super().new_state(context)


ENDS = test_decoding.test_nothing_past_an_end_token_is_emitted_or_counted
DISTRIBUTION = test_sampling.test_output_follows_the_targets_distribution
ALIGNED = test_heads.test_training_and_live_drafting_give_the_same_logits_at_every_step
VERIFIER, HEAD = (registry.VERIFIERS, "token"), (registry.HEADS, "mtp")
PREFILL, SAMPLER, MODEL = "mtpsim.running.live.Prefill", "mtpsim.engine.answer.Sampler", "mtpsim.targets.model."

# Where the part goes, and the faulty part; the test that must notice, and its arguments.
PITFALLS = {
    "bonus off by one": (VERIFIER, NoBonusToken, test_decoding.test_figures_of_a_worked_example, {}),
    "rounds without a draft left out": (
        "test_decoding.Tally",
        SkipsEmptyRounds,
        test_decoding.test_a_round_without_drafts_still_counts,
        {},
    ),
    "running past the end token": (
        "mtpsim.running.live.Answer",
        EndsOnlyBetweenRounds,
        ENDS,
        {"file": "config.json", "position": 2},
    ),
    "several end tokens": (
        MODEL + "Generation",
        KnowsOneEndToken,
        ENDS,
        {"file": "generation_config.json", "position": 2},
    ),
    "overshooting the limit": (
        PREFILL,
        FinishesItsLastRound,
        test_decoding.test_the_limit_is_met_exactly,
        {"limit": 2},
    ),
    "context overflow": (
        MODEL + "FolderCheckpoint",
        Windowless,
        test_decoding.test_depth_shrinks_at_the_edge_of_the_window,
        {"layout": "llama"},
    ),
    "rounding differs with row count": (
        *("mtpsim.targets.cpu.runner.TunedRunner", RoundsByRowCount),
        *(
            test_runners.test_tuned_logits_are_the_same_bits_however_the_rows_are_grouped.hypothesis.inner_test,
            {"sizes": [1, 6]},
        ),
    ),
    "stale cache after a rejection": (
        *("mtpsim.targets.cpu.runner.TunedCache", KeepsARejectedDraft),
        *(test_runners.test_rollback_leaves_no_trace_of_rejected_drafts, {"accepted": 2}),
    ),
    "a sliding window cannot roll back": (
        *("mtpsim.targets.hf.runner.TransformersCache", CannotRollBackPastItsWindow),
        *(test_runners.test_a_sliding_window_rolls_back, {}),
    ),
    "padded vocabulary": (SAMPLER, EmitsPadding, test_decoding.test_padding_ids_are_never_emitted, {}),
    "different tokenizers of one size": (
        *(MODEL + "Tokenizer", ComparesSizes),
        *(test_cli.test_a_draft_model_with_another_tokenizer_of_the_same_size_is_refused, {}),
    ),
    "start token added twice": (
        *(MODEL + "Tokenizer", AlwaysAddsAStartToken),
        *(test_runners.test_the_start_token_comes_once_with_or_without_a_template, {}),
    ),
    "drawn from one distribution, verified with another": (
        SAMPLER,
        CutsItsDrafts,
        DISTRIBUTION,
        {"drafter": "draft", "options": test_sampling.WARM},
    ),
    "temperature ignored in verification": (
        *(VERIFIER, GreedyAtAnyTemperature, DISTRIBUTION),
        {"drafter": "draft", "options": {**test_sampling.WARM, "greedy_drafts": True}},
    ),
    "residual sums to zero": (
        VERIFIER,
        TrustsTheResidual,
        test_sampling.test_a_residual_of_nothing_falls_back_to_the_target,
        {"rule": "token"},
    ),
    "loops inflate acceptance": (
        "mtpsim.results.metrics.Tally",
        BlindToLoops,
        test_metrics.test_categories_and_loops_split_the_same_rounds,
        {},
    ),
    "training's mask is shifted": ("mtpsim.heads.caches.Group", TrainsWithAShiftedMask, ALIGNED, {"kind": "mtp"}),
    "training's position is shifted": (HEAD, TrainsAtShiftedPositions, ALIGNED, {"kind": "mtp"}),
    "head loaded on the wrong model": (
        *("mtpsim.drafters.choice.StoredHead", FitsAnyModel),
        *(test_heads.test_a_head_for_other_weights_of_the_same_shapes_is_refused, {}),
    ),
    "state leaks between prompts": (
        *("mtpsim.drafters.choice.HeadDrafter", KeepsItsVocabulary),
        *(test_decoding.test_no_state_leaks_between_prompts_or_drafters, {"temperature": 0.0}),
    ),
}


@pytest.mark.parametrize("pitfall", PITFALLS)
def test_its_guard_passes_until_the_fault_is_put_in(request, model_folder, monkeypatch, pitfall):
    place, faulty, guard, given = PITFALLS[pitfall]

    def arguments():
        fresh = Model(model_folder, runner="tuned")
        known = {"model": fresh, "either_runner": fresh, "any_drafting": fresh, "answer": answer, **given}
        return {
            name: known[name] if name in known else request.getfixturevalue(name)
            for name in inspect.signature(guard).parameters
        }

    answer = naive_greedy(Model(model_folder), test_decoding.PROMPT, 60)
    guard(**arguments())
    if isinstance(place, str):
        monkeypatch.setattr(place, faulty)
    else:
        monkeypatch.setitem(*place, f"{__name__}:{faulty.__name__}")
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        guard(**arguments())
