"""Fitting a policy to each drafter: what it can do, what `auto` pays for, and which policy is fastest here."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from mtpsim.cache import recall, remember
from mtpsim.engine.answer import Request
from mtpsim.engine.drafter import BaseDrafter
from mtpsim.errors import MtpsimError, notice
from mtpsim.files import digest
from mtpsim.machine import describe_machine
from mtpsim.policy import AUTO_DEPTH, CostModel, DraftPolicy
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.trial import TRIAL_PROMPTS
from mtpsim.replay.batches import replay_at_batch, replay_together
from mtpsim.replay.stepwise import replay_rounds
from mtpsim.replay.store import TraceStore
from mtpsim.replay.trace import Trace
from mtpsim.results.records import Combination
from mtpsim.running.plan import Method
from mtpsim.settings import Settings
from mtpsim.targets.model import Model
from mtpsim.timing.cost_timer import CostTimer
from mtpsim.timing.costs import Costs
from mtpsim.timing.harness import shared_window

FORMAT = 4
TIMED_CONTEXT = 256
BATCH_CONTEXTS = (64, 128, 256, 512, 1024, 2048)
TIMED_DRAFTS = 12  # for each sequence
TIMED_ROWS = 96  # in all. Past these, a pass costs in proportion.
TRIAL_TOKENS = 64
COPY_TRIAL_TOKENS = 32


def _is_timed(policy: DraftPolicy, costs: Costs) -> bool:
    return (policy.tree or policy.depth) < len(costs.passes)


class Tuner:
    """A run that goes on after a kill gives its `earlier` request, and so keeps its first costs and choices."""

    def __init__(self, target: Model, earlier: dict[str, Any] | None = None, context: float = TIMED_CONTEXT) -> None:
        """Much of a batch's pass is attention, so a batch is timed near the `context` of the run's mean token."""
        self._target = target
        self._batch_context = min(BATCH_CONTEXTS, key=lambda length: abs(math.log(length / context)))
        self._costs: dict[Path, Costs] = {}
        self._noisy: set[str] = set()
        self._has_separate_copies: set[BaseDrafter] = set()
        try:
            self._cost_models = msgspec.convert((earlier or {}).get("cost_models", {}), dict[str, CostModel])
            self._chosen = msgspec.convert((earlier or {}).get("policies", {}), dict[str, DraftPolicy])
        except msgspec.ValidationError:  # the run's folder then names the difference
            self._cost_models = {}
            self._chosen = {}

    def fit(self, methods: Sequence[Method]) -> list[Method]:
        """Each adaptive policy gets its cost model.

        A drafter that cannot draft a tree drafts a chain, unless none can.
        """
        self._require_batches(methods)
        if trees := [method for method in methods if method.policy.tree]:
            self._require_trees(trees)
        fitted: dict[Combination, Method] = {}
        for method in methods:
            if method.drafter is not None:
                policy = method.policy if method.drafter.drafts_trees else replace(method.policy, tree=0)
                method = self._with_costs(method.under(policy))
            fitted.setdefault(method.combination, method)
        return list(fitted.values())

    def _require_batches(self, methods: Sequence[Method]) -> None:
        if any(method.batch > 1 for method in methods) and (reason := self._target.runner.batch_obstacle):
            raise MtpsimError(f"{self._target.name} cannot share a pass between requests: {reason}; leave out --batch")
        for drafter in dict.fromkeys(method.drafter for method in methods if method.batch > 1):
            if drafter is None or drafter in self._has_separate_copies:
                continue
            if drafter.for_batches() is not drafter:
                self._require_separate_copies(drafter)
            self._has_separate_copies.add(drafter)

    def _require_separate_copies(self, drafter: BaseDrafter) -> None:
        """The copies of a user's object may share state, or differ in what they have seen. A short trial shows it."""
        room = max(1, shared_window(self._target, [drafter]) // 2)
        traces = self._trial_traces(drafter, Settings(max_new_tokens=min(COPY_TRIAL_TOKENS, room)), room, count=3)
        policy = DraftPolicy()
        alone = [replay_rounds(drafter, trace, [policy])[0] for trace in traces]
        together = replay_together([drafter.for_batches()] * len(traces), traces, policy, batch=2)
        if [round_.drafts for round_ in chain(*alone)] != [round_.drafts for round_ in chain(*together)]:
            raise MtpsimError(
                f"drafter {drafter.name} gives other drafts in a batch than alone; keep its state in its own "
                "attributes, not in a closure, its class or a module, and reset it in start; or leave out --batch"
            )

    def _trial_traces(
        self, drafter: BaseDrafter, settings: Settings, room: int, count: int | None = None
    ) -> list[Trace]:
        requests = [Request(encode_text(self._target, text, room), 0, settings) for text in TRIAL_PROMPTS[:count]]
        return list(TraceStore(self._target, [drafter.needs]).traces(requests))

    def _require_trees(self, methods: list[Method]) -> None:
        chains = dict.fromkeys(method.name for method in methods if method.drafter and not method.drafter.drafts_trees)
        if all(method.name in chains for method in methods):
            raise MtpsimError(
                "none of these drafters drafts a --tree; give one that does, such as mtp, draft or a head's folder"
            )
        if not all(method.settings.allows_trees for method in methods):
            raise MtpsimError(f"--verify {methods[0].settings.verify} is a rule for chains; leave out it or --tree")
        if reason := self._target.runner.tree_obstacle:
            raise MtpsimError(f"{self._target.name} cannot verify a tree: {reason}; leave out --tree")
        if chains:
            notice(f"These cannot draft trees, and draft chains: {', '.join(chains)}.")

    def _with_costs(self, method: Method) -> Method:
        drafter = method.drafter
        if drafter is None or not method.policy.adaptive:
            return method
        if not drafter.is_adaptive:
            raise MtpsimError(f"drafter {drafter.name} gives no confidence for --depth auto; give a number")
        cost_model = self._cost_models.get(method.tuning_key)
        cost_model = cost_model or self.costs(drafter, method.batch).cost_model(drafter.name)
        return method.under(replace(method.policy, cost_model=cost_model))

    def costs(self, drafter: BaseDrafter, batch: int = 1, anew: bool = False) -> Costs:
        """Timed once and kept, so that `auto` gives the same rounds from run to run. Noisy ones are not kept."""
        context = TIMED_CONTEXT if batch == 1 else self._batch_context
        path = self._entry(drafter, batch, context)
        if not anew and path not in self._costs and (kept := recall(path)):
            self._costs[path] = msgspec.convert(kept, Costs)
        if anew or path not in self._costs:
            self._costs[path] = self._time(drafter, batch, context)
            if drafter.name not in self._noisy:
                remember(path, msgspec.to_builtins(self._costs[path]))
        return self._costs[path]

    def _time(self, drafter: BaseDrafter, batch: int, context: int) -> Costs:
        if batch == 1:
            notice(f"Timing {drafter.name} on this machine, once. `mtpsim bench` times it anew.")
        else:
            notice(f"Timing {drafter.name} at batch {batch} on this machine, once.")
        text = self._target.tokenizer.encode(" ".join(TRIAL_PROMPTS))
        drafts = min(TIMED_DRAFTS, max(2, TIMED_ROWS // batch))
        widest = DraftPolicy(min(AUTO_DEPTH, drafts), drafts)
        greedy = Settings(max_new_tokens=1)
        timing = CostTimer(self._target, [drafter], [greedy], text, context, widest, batch=batch).finish()
        if timing.noisy:
            self._noisy.add(drafter.name)
            notice(f"The machine stayed too noisy to time {drafter.name} well, so these costs serve this run only.")
        return timing.costs

    def fastest(self, method: Method) -> Method:
        """Under the policy that a short replay finds fastest, at this machine's costs."""
        self._require_batches([method])
        if method.drafter is None:
            return method
        best = self._chosen.get(method.tuning_key) or self._choose(method.drafter, method)
        return self._with_costs(method.under(best))

    def _choose(self, drafter: BaseDrafter, method: Method) -> DraftPolicy:
        sampling = {
            name: getattr(method.settings, name)
            for name in ("temperature", "top_p", "top_k", "greedy_drafts", "verify")
        }
        room = max(1, shared_window(self._target, [drafter]) // 2)
        costs = self.costs(drafter, method.batch)
        trial = Settings(max_new_tokens=min(TRIAL_TOKENS, room), **sampling)
        candidates = [self._with_costs(method.under(policy)).policy for policy in self._candidates(drafter, trial)]
        policies = [policy for policy in candidates if policy.adaptive or _is_timed(policy, costs)]
        path = self._entry(drafter, msgspec.to_builtins(costs), sampling, list(map(asdict, policies)))
        if (best := recall(path)) is None:
            traces = self._trial_traces(drafter, trial, room)
            seconds = []
            for policy, answers in zip(policies, replay_at_batch(drafter, traces, policies, method.batch), strict=True):
                price = costs.price(Combination(drafter.name, policy, 0.0, method.batch))
                seconds.append(sum(sum(price(round_.work)) for rounds in answers for round_ in rounds))
            best = seconds.index(min(seconds))
            if drafter.name not in self._noisy:
                remember(path, best)
        return policies[int(best)]

    def _candidates(self, drafter: BaseDrafter, settings: Settings) -> Iterator[DraftPolicy]:
        yield from map(DraftPolicy, range(1, AUTO_DEPTH + 1))
        if drafter.is_adaptive:
            yield DraftPolicy(AUTO_DEPTH, adaptive=True)
        if drafter.drafts_trees and settings.allows_trees and not self._target.runner.tree_obstacle:
            yield from (DraftPolicy(depth, size) for depth, size in ((2, 3), (3, 5), (4, 8), (5, 11)))
            yield from (DraftPolicy(AUTO_DEPTH, size, adaptive=True) for size in (5, 11))

    def _entry(self, drafter: BaseDrafter, *more: Any) -> Path:
        target = self._target
        setup = FORMAT, target.identity["digest"], target.runner_name, describe_machine(target.device), drafter.identity
        return target.checkpoint.cache_folder / "costs" / digest([setup, more])
