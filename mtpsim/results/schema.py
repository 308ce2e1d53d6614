"""The types of run.json and summary.json. Rows are made as these, and checked against them when they are read.

docs/metrics.md defines each field. One with a default may be missing from a run of an earlier release.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Number = Annotated[float, Meta(ge=-1e300, le=1e300)]  # neither NaN nor infinite
Interval = Annotated[list[Number], Meta(min_length=2, max_length=2)]
Row = dict[str, Any]  # one of these rows, as JSON holds it


class Lengths(Struct, kw_only=True):
    prompts: int
    rounds: int
    tokens: int
    acceptance_length: Number | None
    acceptance_length_ci95: Interval | None
    acceptance_rate: Number | None
    looping_outputs: int
    acceptance_length_without_loops: Number | None
    copied_share: Number | None = None
    rounds_new_text: int | None = None
    acceptance_length_new_text: Number | None = None
    acceptance_length_new_text_ci95: Interval | None = None

    def __post_init__(self) -> None:
        if (self.acceptance_length is None) != (self.rounds == 0):
            raise ValueError("its figures do not fit together")


class CategoryRow(Lengths, kw_only=True):
    category: str | None


class ResultRow(Lengths, kw_only=True):
    drafter: str
    depth: int
    temperature: Number
    mode: str
    tree: int
    adaptive: bool
    batch: int = 1
    verify: str = "token"
    hybrid: bool
    greedy_drafts: bool
    proposed: int
    accepted: int
    alpha: Number | None = None
    acceptance_length_without_loops_ci95: Interval | None
    position_acceptance: list[Number] | None
    conditional_acceptance: list[Number | None] | None
    round_length_histogram: list[int]
    tokens_per_second: Number | None  # of one request
    total_tokens_per_second: Number | None = None
    speedup: Number | None
    speedup_ci95: Interval | None = None
    request_speedup: Number | None = None
    request_speedup_ci95: Interval | None = None
    speedup_estimated: bool
    speedup_noisy: bool = False
    depths_within_noise: list[int] | None = None
    first_token_seconds: Number | None
    draft_seconds_per_round: Number | None
    verify_seconds_per_round: Number | None
    same_as_plain: int | None
    fault: str | None = None
    by_category: list[CategoryRow]

    def __post_init__(self) -> None:
        super().__post_init__()
        counts, by_position = self.round_length_histogram, (self.position_acceptance, self.conditional_acceptance)
        if (
            (len(counts), sum(counts)) != (self.depth + 1, self.rounds)
            or (self.rounds and any(len(shares or []) != self.depth for shares in by_position))
            or (self.speedup and not self.tokens_per_second)
        ):
            raise ValueError("its figures do not fit together")


class Difference(Struct, kw_only=True):
    drafter: str
    against: str
    depth: int
    temperature: Number
    mode: str
    tree: int
    adaptive: bool
    batch: int = 1
    prompts: int
    difference: Number
    difference_ci95: Interval | None
    within_noise: bool


class BestDepth(Struct, kw_only=True):
    drafter: str
    temperature: Number
    depth: int
    mode: str
    tree: int
    adaptive: bool
    batch: int = 1
    speedup: Number
    speedup_ci95: Interval | None = None
    speedup_estimated: bool
    within_noise: list[dict[str, Any]] = []  # the policies that cannot be told from the best


class BreakEven(Struct, kw_only=True):
    drafter: str
    temperature: Number
    batches: list[int]
    pays_at: list[int]
    does_not_pay_at: list[int]
    above: int | None  # the largest batch size at which drafting pays
    at_most: int | None  # the next at which it does not
    verdict: str
    speedup_estimated: bool


class TimingQuality(Struct):
    contention: Number | None = None
    noisy: bool = False


class Summary(Struct):
    results: Annotated[list[ResultRow], Meta(min_length=1)]
    differences: list[Difference]
    best_depths: list[BestDepth] = []
    timing: TimingQuality | None = None
    break_even: list[BreakEven] = []


class Named(Struct):
    name: str


class ServedSettings(Struct, kw_only=True):
    max_new_tokens: int
    top_p: Number
    top_k: int
    seed: int
    raw: bool
    system: str | None = None
    template_kwargs: dict[str, Any] = {}


class RecordedSettings(ServedSettings, kw_only=True):
    greedy_drafts: bool
    verify: str = "token"


class PromptCount(Struct):
    count: int


class Request(Struct):
    mode: Literal["live", "replay"]
    runner: str
    settings: RecordedSettings
    model: Named
    prompts: PromptCount
    drafters: list[Named]


class Machine(Struct):
    processor: str
    threads: int
    vector_instructions: str | None
    accelerator: str | None


class About(Struct):
    prompt_source: str | None
    request: Request
    machine: Machine


# A run that was imported from another engine's log has only the figures that the log gave.


class ImportedRow(Struct, kw_only=True):
    drafter: str
    method: str
    depth: int | None
    temperature: Number | None
    mode: str
    prompts: int | None
    rounds: int | None
    acceptance_length: Number | None
    acceptance_length_ci95: Interval | None
    acceptance_length_without_loops: Number | None
    copied_share: Number | None = None
    rounds_new_text: int | None = None
    acceptance_length_new_text: Number | None = None
    acceptance_length_new_text_ci95: Interval | None = None
    acceptance_rate: Number | None
    position_acceptance: list[Number] | None
    conditional_acceptance: list[Number | None] | None
    round_length_histogram: list[int] | None
    looping_outputs: int | None
    tokens_per_second: Number | None
    speedup: Number | None
    request_speedup: Number | None = None
    request_speedup_ci95: Interval | None = None
    speedup_estimated: bool | None
    first_token_seconds: Number | None
    draft_seconds_per_round: Number | None
    same_as_plain: int | None
    fault: str | None = None
    by_category: list[CategoryRow]

    def __post_init__(self) -> None:
        shares, counts = self.position_acceptance, self.round_length_histogram
        by_position = shares is None or len(shares) == len(self.conditional_acceptance or []) == self.depth
        if not by_position or (
            counts is not None and (len(counts) - 1, sum(counts) or -1) != (self.depth, self.rounds)
        ):
            raise ValueError("its figures do not fit together")


class ImportedSummary(Struct):
    results: Annotated[list[ImportedRow], Meta(min_length=1)]
    differences: list[None]


class ImportedModel(Struct):
    name: str | None


class ImportedRequest(Struct):
    source: str
    model: ImportedModel


class ImportedAbout(Struct):
    prompt_source: str
    request: ImportedRequest
    machine: None


class LoadRow(Struct):
    concurrency: int
    requests: int
    seconds: Number
    acceptance_length: Number | None
    tokens_per_second: Number | None
    request_tokens_per_second: Number | None
    first_token_seconds: Number | None
    baseline_tokens_per_second: Number | None
    baseline_request_tokens_per_second: Number | None
    speedup: Number | None
    speedup_ci95: Interval | None
    same_as_plain: int | None


class ShallowerDepth(Struct):
    depth: int
    acceptance_length: Number


class ServedSummary(ImportedSummary):
    load: Annotated[list[LoadRow], Meta(min_length=1)]
    shallower_depths: list[ShallowerDepth]
    not_given: list[str]


class ServedRequest(ImportedRequest):
    version: str | None
    drafter: str
    prompts: PromptCount
    settings: ServedSettings


class ServedAbout(Struct):
    prompt_source: str | None
    request: ServedRequest
    machine: None
