"""Fitting a policy to each drafter: what it can do, what `auto` pays for, and which policy is fastest here."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec

from mtpsim.cache import cache_folder, recall, remember
from mtpsim.engine.drafter import BaseDrafter
from mtpsim.errors import MtpsimError, notice
from mtpsim.files import digest
from mtpsim.machine import describe_machine
from mtpsim.policy import AUTO_DEPTH, CostModel, DraftPolicy
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.trial import TRIAL_PROMPTS
from mtpsim.replay.stepwise import replay_rounds
from mtpsim.replay.store import TraceStore
from mtpsim.replay.trace import Request
from mtpsim.results.records import Combination
from mtpsim.running.plan import Method
from mtpsim.settings import Settings
from mtpsim.targets.model import Model
from mtpsim.timing.cost_timer import CostTimer
from mtpsim.timing.costs import Costs
from mtpsim.timing.harness import shared_window

FORMAT = 2
TIMED_CONTEXT, TIMED_DRAFTS, TRIAL_TOKENS = 256, 12, 64


class Tuner:
    """A run that goes on after a kill gives its `earlier` request, and so keeps its first costs and choices."""

    def __init__(self, target: Model, earlier: dict[str, Any] | None = None) -> None:
        self._target, self._costs, self._noisy = target, dict[str, Costs](), set[str]()
        try:
            self._cost_models = msgspec.convert((earlier or {}).get("cost_models", {}), dict[str, CostModel])
            self._chosen = msgspec.convert((earlier or {}).get("policies", {}), dict[str, DraftPolicy])
        except msgspec.ValidationError:  # the run's folder then names the difference
            self._cost_models, self._chosen = {}, {}

    def fit(self, methods: Sequence[Method]) -> list[Method]:
        """Each adaptive policy gets its cost model.

        A drafter that cannot draft a tree drafts a chain, unless none can.
        """
        if trees := [method for method in methods if method.policy.tree]:
            self._require_trees(trees)
        fitted: dict[Combination, Method] = {}
        for method in methods:
            if method.drafter is not None:
                policy = method.policy if method.drafter.drafts_trees else replace(method.policy, tree=0)
                method = method.under(self._with_costs(method.drafter, policy))
            fitted.setdefault(method.combination, method)
        return list(fitted.values())

    def _require_trees(self, methods: list[Method]) -> None:
        chains = dict.fromkeys(method.name for method in methods if method.drafter and not method.drafter.drafts_trees)
        if all(method.name in chains for method in methods):
            raise MtpsimError(
                "none of these drafters drafts a --tree; give one that does, such as mtp, draft or a head's folder"
            )
        for method in (method for method in methods if not method.settings.allows_trees):
            raise MtpsimError(f"--verify {method.settings.verify} is a rule for chains; leave out it or --tree")
        if reason := self._target.runner.tree_obstacle:
            raise MtpsimError(f"{self._target.name} cannot verify a tree: {reason}; leave out --tree")
        if chains:
            notice(f"These cannot draft trees, and draft chains: {', '.join(chains)}.")

    def _with_costs(self, drafter: BaseDrafter, policy: DraftPolicy) -> DraftPolicy:
        if not policy.adaptive:
            return policy
        if not drafter.is_adaptive:
            raise MtpsimError(f"drafter {drafter.name} gives no confidence for --depth auto; give a number")
        return replace(
            policy, cost_model=self._cost_models.get(drafter.name) or self.costs(drafter).cost_model(drafter.name)
        )

    def costs(self, drafter: BaseDrafter, anew: bool = False) -> Costs:
        """Timed once and kept, so that `auto` gives the same rounds from run to run. Noisy ones are not kept."""
        path, name = self._entry(drafter), drafter.name
        if not anew and name not in self._costs and (kept := recall(path)):
            self._costs[name] = msgspec.convert(kept, Costs)
        if anew or name not in self._costs:
            notice(f"Timing {name} on this machine, once. `mtpsim bench` times it anew.")
            text, widest = self._target.tokenizer.encode(" ".join(TRIAL_PROMPTS)), DraftPolicy(AUTO_DEPTH, TIMED_DRAFTS)
            timing = CostTimer(
                self._target, [drafter], [Settings(max_new_tokens=1)], text, TIMED_CONTEXT, widest
            ).finish()
            self._costs[name] = timing.costs
            if timing.noisy:
                self._noisy.add(name)
                notice(f"The machine stayed too noisy to time {name} well, so these costs serve this run only.")
            else:
                remember(path, msgspec.to_builtins(timing.costs))
        return self._costs[name]

    def fastest(self, drafter: BaseDrafter, settings: Settings) -> Method:
        """The policy that a short replay finds fastest, at this machine's costs."""
        best = self._chosen.get(drafter.name) or self._choose(drafter, settings)
        return Method(drafter, replace(settings, policy=self._with_costs(drafter, best)))

    def _choose(self, drafter: BaseDrafter, settings: Settings) -> DraftPolicy:
        sampling = {
            name: getattr(settings, name) for name in ("temperature", "top_p", "top_k", "greedy_drafts", "verify")
        }
        room = max(1, shared_window(self._target, [drafter]) // 2)
        costs, trial = self.costs(drafter), Settings(max_new_tokens=min(TRIAL_TOKENS, room), **sampling)
        policies = [self._with_costs(drafter, policy) for policy in self._candidates(drafter, trial)]
        path = self._entry(drafter, msgspec.to_builtins(costs), sampling, list(map(asdict, policies)))
        if (best := recall(path)) is None:
            seconds = [0.0] * len(policies)
            requests = [Request(encode_text(self._target, text, room), 0, trial) for text in TRIAL_PROMPTS]
            for trace in TraceStore(self._target, [drafter.needs]).traces(requests):
                for index, rounds in enumerate(replay_rounds(drafter, trace, policies)):
                    price = costs.price(Combination(drafter.name, policies[index], 0.0))
                    seconds[index] += sum(sum(price(latest.work)) for latest in rounds)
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
        return cache_folder() / "costs" / digest([setup, more])
