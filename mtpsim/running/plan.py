"""What a run is to do: some prompts, and the methods that answer each."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from mtpsim.drafters.memory import PromptKeys
from mtpsim.drafters.suffix import SuffixDrafter, remembering
from mtpsim.engine.answer import Request, capacity_for
from mtpsim.engine.drafter import BaseDrafter
from mtpsim.engine.lossy import LossyRule
from mtpsim.errors import MtpsimError, notice
from mtpsim.files import digest
from mtpsim.policy import NO_DRAFTS, DraftPolicy
from mtpsim.progress import progress_bar
from mtpsim.prompts.encoding import Encoded, encode_prompts
from mtpsim.prompts.prompt import Prompt, copies_before
from mtpsim.replay.store import TraceStore
from mtpsim.results.grading import key_in
from mtpsim.results.loops import loops
from mtpsim.results.records import Combination, Decoded, Output
from mtpsim.running.history import History
from mtpsim.settings import PLAIN, Settings
from mtpsim.targets.generation import before_stop
from mtpsim.targets.model import Model

MOST_UNGRADED_NAMED = 5


class Method(NamedTuple):
    drafter: BaseDrafter | None  # None is plain decoding
    settings: Settings
    batch: int = 1
    rule: LossyRule | None = None  # it goes before `settings.verify`, which is always lossless

    @property
    def name(self) -> str:
        return PLAIN if self.drafter is None else self.drafter.name

    @property
    def policy(self) -> DraftPolicy:
        return self.settings.policy

    @property
    def lossy_rule(self) -> str | None:
        return self.rule.label if self.rule else None

    @property
    def combination(self) -> Combination:
        return Combination(self.name, self.policy, self.settings.temperature, self.batch, self.lossy_rule)

    @property
    def tuning_key(self) -> str:
        """Under which a run records the costs that it decoded by, and the policy that --fastest chose."""
        return self.name if self.batch == 1 else f"{self.name} at batch {self.batch}"

    def under(self, policy: DraftPolicy) -> "Method":
        return self._replace(settings=replace(self.settings, policy=policy))


def methods_for(
    drafters: Sequence[BaseDrafter],
    settings: Settings,
    policies: Sequence[DraftPolicy],
    temperatures: Sequence[float],
    batches: Sequence[int] = (1,),
) -> list[Method]:
    """At each temperature and batch size, plain decoding and then each drafter under each policy."""
    pairs: list[tuple[BaseDrafter | None, DraftPolicy]] = [(None, NO_DRAFTS)]
    pairs += [(drafter, policy if policy.depth else NO_DRAFTS) for drafter in drafters for policy in policies]
    return [
        Method(drafter, replace(settings, policy=policy, temperature=temperature), batch)
        for temperature in temperatures
        for batch in batches
        for drafter, policy in pairs
    ]


def encode_for(
    target: Model, drafters: Sequence[BaseDrafter], prompts: Sequence[Prompt], settings: Settings, quiet: bool = False
) -> list[Encoded]:
    """It refuses a prompt that is too long for the target, or for a drafter to draft for to the end of its answer."""
    encoded = encode_prompts(prompts, target, settings, quiet)
    for prompt, (_, tokens) in zip(prompts, encoded, strict=True):
        require_windows(drafters, prompt, capacity_for(target, tokens, settings.max_new_tokens))
    return encoded


def require_windows(drafters: Sequence[BaseDrafter], prompt: Prompt, length: int) -> None:
    """`length` is that of the prompt with its answer."""
    for drafter in drafters:
        if length > drafter.window:
            raise MtpsimError(
                f"{prompt.origin} is too long for drafter {drafter.name}: "
                f"with its answer it takes {length:,} tokens, and the "
                f"draft model's window is {drafter.window:,}; shorten it or --max-new-tokens, "
                "or give another draft model"
            )


class Plan:
    """The methods' settings differ in policy and temperature alone. Their batch sizes and rules may differ too."""

    def __init__(self, target: Model, prompts: list[Prompt], methods: list[Method]) -> None:
        self.target = target
        self.prompts = prompts
        self.methods = methods
        self.settings = methods[0].settings
        self.drafters = list(dict.fromkeys(method.drafter for method in methods if method.drafter is not None))
        encoded = encode_for(target, self.drafters, prompts, self.settings)
        self.rendered = [text for text, _ in encoded]
        self.tokens = [tokens for _, tokens in encoded]
        self.repeats = copies_before(self.rendered)
        self.histories: dict[float, History] = {}  # by temperature, if a drafter remembers earlier requests
        self._first_index = 0  # in the run, of its first prompt
        self._read = lru_cache(8)(self._read_answer)  # most methods give the same answer
        self._broken: set[str] = set()  # the drafters that have been named as such
        is_greedy = not any(method.settings.temperature for method in methods)
        if is_greedy and (self.settings.top_p < 1 or self.settings.top_k):
            notice("--top-p and --top-k change nothing at temperature 0.")
        if any(method.rule for method in methods):
            _notice_ungraded(prompts)

    def of(self, methods: list[Method]) -> "Plan":
        """For some of its methods, in their order."""
        part = copy(self)
        used = {method.drafter for method in methods}
        part.methods = methods
        part.drafters = [drafter for drafter in self.drafters if drafter in used]
        return part

    def with_prompt(self, prompt: Prompt, encoded: Encoded, index: int) -> "Plan":
        """For one prompt in place of its own, which has that index in the run."""
        part = copy(self)
        part._first_index = index
        part.prompts = [prompt]
        part.rendered = [encoded.text]
        part.tokens = [encoded.tokens]
        part.repeats = [0]
        return part

    def plain_requests(self, index: int) -> list[Request]:
        """For the target's own answers to a prompt, one at each temperature."""
        plain = dict.fromkeys(method.settings for method in self.methods if method.drafter is None)
        return [Request(self.tokens[index], self.repeats[index], each, self.prompts[index].stop) for each in plain]

    def record_histories(self, progress: bool) -> None:
        """A drafter's memory is filled from the target's own answers, which are the same for every method."""
        if self.histories or (drafter := remembering(self.drafters)) is None:
            return
        temperatures = dict.fromkeys(method.settings.temperature for method in self.methods)
        answers: dict[float, list[list[int]]] = {temperature: [] for temperature in temperatures}
        if len(self.prompts) > 1:
            store = TraceStore(self.target, [drafter.needs for drafter in self.drafters])
            requests = [self.plain_requests(index) for index in range(len(self.prompts))]
            with progress_bar(f"Recording answers for {drafter.name}", len(requests), "prompts", progress) as bar:
                for trace in chain.from_iterable(chain.from_iterable(store.chunks(requests, bar.update))):
                    answers[trace.settings.temperature].append(trace.tokens)
        conversations = [prompt.opening or prompt.text for prompt in self.prompts]
        keys = PromptKeys(self.target)
        for temperature, own in answers.items():
            past = list(map(keys.past_answer, self.prompts, map(Encoded, self.rendered, self.tokens), own or [[]]))
            self.histories[temperature] = History(drafter, past, conversations)
        self.histories[temperature].give_notice()

    def placed(self, drafter: BaseDrafter, method: Method, index: int) -> BaseDrafter:
        """The method's drafter as it stands when that prompt comes."""
        if not isinstance(drafter, SuffixDrafter):
            return drafter
        return drafter.recalling(self.histories[method.settings.temperature].recall(index, method.batch))

    def request(self) -> dict[str, Any]:
        """What a run folder records of the model, drafters and prompts."""
        drafters = {method.name: method.drafter for method in self.methods}
        cost_models = {
            method.tuning_key: costs.fields for method in self.methods if (costs := method.policy.cost_model)
        }
        lossy_rules = {method.rule.label: method.rule.identity for method in self.methods if method.rule}
        answers = [prompt.right_answer for prompt in self.prompts]
        return {
            "model": self.target.identity,
            "runner": self.target.runner_name,
            "device": str(self.target.device),
            "drafters": [{"name": PLAIN} if drafter is None else drafter.identity for drafter in drafters.values()],
            "prompts": {
                "count": len(self.prompts),
                "digest": digest([_identity(prompt) for prompt in self.prompts]),
                "tokens": digest(self.tokens),
            },
            **({"cost_models": cost_models} if cost_models else {}),
            **({"lossy_rules": lossy_rules, "right_answers": digest(answers)} if lossy_rules else {}),
        }

    def outputs(
        self, index: int, decoded: Sequence[Decoded], contention: Sequence[float] | None = None
    ) -> list[Output]:
        """One prompt's answers, in the order of the methods.

        Those that were decoded live come with their `contention`.
        """
        prompt = self.prompts[index]
        label = self.target.tokenizer.label
        if any(answer.stop == "window" for answer in decoded):
            notice(f"The answer to {prompt.origin} stops early, at the end of the model's context window.")
        for method, answer in zip(self.methods, decoded, strict=True):
            if answer.fault and method.name not in self._broken:
                self._broken.add(method.name)
                notice(
                    f"Drafter {method.name} is broken: {answer.fault}, first on {prompt.origin}. The text is still "
                    "the target's own, but this drafter's figures are not those of a sound one."
                )
        return [
            Output(
                **vars(answer),
                drafter=method.name,
                depth=method.policy.depth,
                tree=method.policy.tree,
                adaptive=method.policy.adaptive,
                temperature=method.settings.temperature,
                batch=method.batch,
                verify=method.rule.name if method.rule else method.settings.verify,
                lossy_rule=method.lossy_rule,
                replayed=contention is None,
                contention=None if contention is None else contention[turn],
                prompt_index=self._first_index + index,
                category=prompt.category,
                prompt=prompt.text,
                rendered_prompt=self.rendered[index],
                turn=prompt.turn,
                opening=prompt.opening,
                stop_strings=prompt.stop,
                right_answer=prompt.right_answer,
                prompt_tokens=len(self.tokens[index]),
                **self._read(tuple(answer.token_ids), answer.stop, prompt.stop),
                **self._place_of(method, self._first_index + index),
                misses_outside_vocabulary=_outside_vocabulary(method.drafter, self.tokens[index], answer),
                rejected=[None if round_.rejected is None else label(round_.rejected) for round_ in answer.rounds],
                discarded=[list(map(label, round_.discarded)) for round_ in answer.rounds],
            )
            for turn, (method, answer) in enumerate(zip(self.methods, decoded, strict=True))
        ]

    def _place_of(self, method: Method, index: int) -> dict[str, Any]:
        if not isinstance(method.drafter, SuffixDrafter):
            return {}
        history = self.histories[method.settings.temperature]
        return {"remembered_tokens": history.recall(index, method.batch).tokens, "stretch": history.stretches[index]}

    def _read_answer(self, tokens: tuple[int, ...], stop: str, stop_strings: tuple[str, ...]) -> dict[str, Any]:
        pieces = self.target.tokenizer.spell(tokens)
        text = before_stop(self.target.tokenizer.decode(tokens), stop_strings)
        return {"text": text, "pieces": pieces, "loops": loops(tokens, pieces, cut_off=stop != "end")}


def _notice_ungraded(prompts: Sequence[Prompt]) -> None:
    if unreached := sum(prompt.answer != prompt.right_answer for prompt in prompts):
        notice(f"Right answers to a last turn are not graded without --turns all: {unreached:,}.")
    ungraded = [prompt for prompt in prompts if prompt.right_answer and key_in(prompt.right_answer) is None]
    if ungraded:
        named = ", ".join(str(prompt.origin) for prompt in ungraded[:MOST_UNGRADED_NAMED])
        more = " and more" if len(ungraded) > MOST_UNGRADED_NAMED else ""
        notice(
            f"Right answers that cannot be graded: {len(ungraded):,} ({named}{more}). "
            "Give each as one number, letter, formula or short phrase."
        )


def _identity(prompt: Prompt) -> list[object]:
    return [*prompt.texts, prompt.category, *([prompt.stop] if prompt.stop else [])]


def _outside_vocabulary(drafter: BaseDrafter | None, prompt: list[int], answer: Decoded) -> int | None:
    if drafter is None or (lacking := drafter.lacking(answer.token_ids, prompt)) is None:
        return None
    return sum(lacking[at] for at in answer.misses)
