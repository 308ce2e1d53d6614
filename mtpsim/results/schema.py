"""The types of run.json and summary.json. docs/metrics.md defines each field.

Live, replayed, imported and served results all have the one `ResultRow`. None is what a source does not give.
"""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType

from mtpsim.policy import CHAIN, DraftPolicy
from mtpsim.results.records import Combination

Number = Annotated[float, Meta(ge=-1e300, le=1e300)]  # neither NaN nor infinite
Interval = Annotated[list[Number], Meta(min_length=2, max_length=2)]
Row = dict[str, Any]  # a line of a CSV or JSON file, whose columns differ from file to file
Value = TypeVar("Value")

MISFIT = "its figures do not fit together"


def known(value: Value | None) -> Value:
    """A field that some rows lack, of a row that was chosen for having it."""
    assert value is not None
    return value


def columns(figures: Struct, *names: str) -> Row:
    """These fields of a typed row, for a line of a file."""
    return {name: getattr(figures, name) for name in names}


class Lengths(Struct, frozen=True, kw_only=True):
    """The figures that a row and each of its categories have."""

    prompts: int | None = None
    rounds: int | None = None
    tokens: int | None = None
    acceptance_length: Number | None = None
    acceptance_length_ci95: Interval | None = None
    acceptance_rate: Number | None = None
    looping_outputs: int | None = None
    acceptance_length_without_loops: Number | None = None
    copied_share: Number | None = None
    rounds_new_text: int | None = None
    acceptance_length_new_text: Number | None = None
    acceptance_length_new_text_ci95: Interval | None = None

    def require_counts(self) -> None:
        """For figures that were counted prompt by prompt."""
        counts = (self.prompts, self.rounds, self.tokens, self.looping_outputs)
        if None in counts or (self.acceptance_length is None) != (self.rounds == 0):
            raise ValueError(MISFIT)


class CategoryRow(Lengths, frozen=True, kw_only=True):
    category: str | None

    def __post_init__(self) -> None:
        self.require_counts()


class Damage(Struct, frozen=True, kw_only=True):
    """What a method gains and loses, in a run with a lossy rule. Each change is paired over prompts."""

    acceptance_gain: Number | None = None  # over the same drafter under the lossless rule
    acceptance_gain_ci95: Interval | None = None
    acceptance_gain_without_loops: Number | None = None
    forgiven_share: Number  # of the tokens: the drafts that were kept although the lossless rule refused them
    forgiven_share_ci95: Interval | None
    log_likelihood: Number | None = None  # under the target, in nats a token
    plain_log_likelihood: Number | None = None
    log_likelihood_change: Number | None = None
    log_likelihood_change_ci95: Interval | None = None
    graded: int = 0  # the prompts whose right answer is known
    accuracy: Number | None = None
    accuracy_ci95: Interval | None = None
    plain_accuracy: Number | None = None
    plain_accuracy_ci95: Interval | None = None
    accuracy_change: Number | None = None
    accuracy_change_ci95: Interval | None = None
    cut_off: int | None = None  # of the graded answers, by the limit on tokens
    plain_cut_off: int | None = None
    plain_looping_outputs: int | None = None


class ResultRow(Lengths, frozen=True, kw_only=True):
    drafter: str
    depth: int | None = None
    temperature: Number | None = None
    mode: str = CHAIN
    tree: int = 0
    adaptive: bool = False
    batch: int | None = None
    verify: str | None = None
    lossy_rule: str | None = None  # its label. Under one, the text is not the target's own.
    hybrid: bool = False
    greedy_drafts: bool | None = None
    proposed: int | None = None
    accepted: int | None = None
    alpha: Number | None = None
    acceptance_length_without_loops_ci95: Interval | None = None
    position_acceptance: list[Number] | None = None
    conditional_acceptance: list[Number | None] | None = None
    round_length_histogram: list[int] | None = None
    tokens_per_second: Number | None = None  # of one request; a server's is its total
    total_tokens_per_second: Number | None = None
    speedup: Number | None = None
    speedup_ci95: Interval | None = None
    request_speedup: Number | None = None
    request_speedup_ci95: Interval | None = None
    speedup_estimated: bool | None = False
    speedup_noisy: bool = False
    depths_within_noise: list[int] | None = None
    first_token_seconds: Number | None = None
    draft_seconds_per_round: Number | None = None
    verify_seconds_per_round: Number | None = None
    same_as_plain: int | None = None
    fault: str | None = None
    by_category: list[CategoryRow] = []
    damage: Damage | UnsetType = UNSET
    method: str | UnsetType = UNSET  # how another engine's figures were combined
    model: str | UnsetType | None = UNSET  # as an imported file names it
    echoing_outputs: int | UnsetType | None = UNSET  # only in a run of release 0.2, like the next
    acceptance_length_without_echoes: Number | UnsetType | None = UNSET

    @property
    def policy(self) -> DraftPolicy:
        """A depth that is not known counts as 0 here."""
        return DraftPolicy(self.depth or 0, self.tree, self.adaptive)

    @property
    def combination(self) -> Combination:
        """Of a row that mtpsim decoded or replayed."""
        return Combination(self.drafter, self.policy, known(self.temperature), known(self.batch), self.lossy_rule)

    def require_fit(self, is_foreign: bool) -> None:
        """For a row that was read from a file. Only one of another engine may lack its counts."""
        shares = self.position_acceptance
        counts = self.round_length_histogram
        if shares is not None and not len(shares) == len(self.conditional_acceptance or []) == self.depth:
            raise ValueError(MISFIT)
        if counts is not None and (len(counts) - 1, sum(counts)) != (self.depth, self.rounds):
            raise ValueError(MISFIT)
        if is_foreign:
            if self.method is UNSET or (counts is not None and not self.rounds):
                raise ValueError(MISFIT)
            return
        self.require_counts()
        if None in (self.temperature, self.batch, self.proposed, self.accepted, counts):
            raise ValueError(MISFIT)
        if (self.rounds and self.depth and shares is None) or (self.speedup and not self.tokens_per_second):
            raise ValueError(MISFIT)


class OfMethod(Struct, frozen=True, kw_only=True):
    """The fields that name a row of the results, in the summary's other lists."""

    drafter: str
    depth: int
    temperature: Number
    mode: str
    tree: int
    adaptive: bool
    batch: int = 1
    lossy_rule: str | None = None

    @property
    def combination(self) -> Combination:
        policy = DraftPolicy(self.depth, self.tree, self.adaptive)
        return Combination(self.drafter, policy, self.temperature, self.batch, self.lossy_rule)


class Difference(OfMethod, frozen=True, kw_only=True):
    """Its own method is that of the drafter that is ahead."""

    against: str
    prompts: int
    difference: Number
    difference_ci95: Interval | None
    within_noise: bool


class TiedPolicy(Struct, frozen=True):
    depth: int
    mode: str
    tree: int = 0
    adaptive: bool = False


class BestDepth(OfMethod, frozen=True, kw_only=True):
    speedup: Number
    speedup_ci95: Interval | None = None
    speedup_estimated: bool
    within_noise: list[TiedPolicy] = []  # those that cannot be told from the best


class BreakEven(Struct, frozen=True, kw_only=True):
    drafter: str
    temperature: Number
    lossy_rule: str | None = None
    batches: list[int]
    pays_at: list[int]
    does_not_pay_at: list[int]
    above: int | None  # the largest batch size at which drafting pays
    at_most: int | None  # the next at which it does not
    verdict: str
    speedup_estimated: bool


class OrderRow(OfMethod, frozen=True, kw_only=True):
    """One method on one stretch of a run's requests."""

    first_prompt_index: int
    prompts: int
    remembered_tokens: int | None  # their mean
    rounds: int
    acceptance_length: Number | None
    acceptance_length_ci95: Interval | None


class TimingQuality(Struct, frozen=True):
    contention: Number | None = None
    noisy: bool = False


class TextCheck(Struct, frozen=True, kw_only=True):
    """The test of the saved answers that claim one model and one way of sampling.

    The shares and the fitted settings are of those that passed, or of all if none did.
    """

    model: str | None  # as the log calls it
    temperature: Number
    top_p: Number
    top_k: int
    answers: int
    changed_share: Number  # of the tokens: those that are not the target's first choice
    expected_changed_share: Number
    fitted_temperature: Number
    fitted_top_p: Number
    fitted_top_k: int | None = None
    unfit: int
    first_unfit: str | None
    cause: str | None


class Stretch(Struct, frozen=True, kw_only=True):
    """The rounds that start at `start` tokens or more, and before `end`."""

    start: int
    end: int
    answers: int
    rounds: int
    acceptance_length: Number
    acceptance_length_ci95: Interval | None
    change: Number | None  # from the stretch before, between like rounds
    change_ci95: Interval | None


class Breakdown(OfMethod, frozen=True, kw_only=True):
    by_position: list[Stretch]  # in the answer
    by_context: list[Stretch]


Evidence = Literal["rounds", "requests", "totals"]  # the finest counts that a server gave
ServedVerdict = Literal["agrees", "faulty config", "misread", "several fit", "none fits", "too little data"]


class ServedReading(Struct, frozen=True, kw_only=True):
    """One reading of a head, on a server's answers. A difference is its figure less the server's."""

    change: Row  # from the head's config, as --head-option takes it; or "template"
    samples_drafts: bool
    fits: bool  # the server may read the head so
    is_better: bool  # than the server's reading
    acceptance_length: Number
    difference: Number
    difference_ci95: Interval | None
    position_acceptance: list[Number]
    position_difference_ci95: list[Interval] | None
    reproduced_share: Number | None


class ServedDiagnosis(Struct, frozen=True, kw_only=True):
    """A head against the server whose answers were scored. The figures here are the server's."""

    drafter: str
    depth: int
    verdict: ServedVerdict
    evidence: Evidence
    answers: int
    rounds: int
    acceptance_length: Number
    position_acceptance: list[Number] | None
    other_templates: int  # prompts that the server templated otherwise than the model does
    readings: Annotated[list[ServedReading], Meta(min_length=1)]  # the config's first
    tried: list[Row]  # changes
    mend: Row  # keys of the config that the server loads, with their values
    mend_if_stated: Row  # if that config has those values already

    def __post_init__(self) -> None:
        if self.verdict in ("misread", "several fit") and not any(reading.fits for reading in self.readings):
            raise ValueError(MISFIT)


class PassedRows(Struct, frozen=True, kw_only=True):
    """The rows of a log that are not scored, for one cause."""

    count: int
    cause: str
    first: str  # its place in the log, with what is wrong there


class Scoring(Struct, frozen=True, kw_only=True):
    answers: int  # behind the rows
    keeps_unfit: bool
    text: list[TextCheck]
    breakdowns: list[Breakdown]
    served: list[ServedDiagnosis] = []  # for a run of `measure`
    passed_over: list[PassedRows] = []


class Summary(Struct, frozen=True, kw_only=True):
    """All that an import has."""

    results: Annotated[list[ResultRow], Meta(min_length=1)]
    differences: list[Difference]
    best_depths: list[BestDepth] = []


class DecodedSummary(Summary, frozen=True, kw_only=True):
    """Of a live run or a replay."""

    timing: TimingQuality | None = None
    break_even: list[BreakEven] = []
    by_order: list[OrderRow] = []  # if a drafter remembers earlier requests
    scoring: Scoring | UnsetType = UNSET


class LoadRow(Struct, frozen=True, kw_only=True):
    """A server at one concurrency. A field with a default may be missing from a run of release 0.2."""

    concurrency: int
    concurrency_reached: int | None = None
    requests: int
    seconds: Number
    untimed: str | None = None
    acceptance_length: Number | None
    tokens_per_second: Number | None
    request_tokens_per_second: Number | None
    first_token_seconds: Number | None
    median_first_token_seconds: Number | None = None
    baseline_concurrency_reached: int | None = None
    baseline_untimed: str | None = None
    baseline_tokens_per_second: Number | None
    baseline_request_tokens_per_second: Number | None
    uncompared: str | None = None  # why two speeds give no speedup
    speedup: Number | None
    speedup_ci95: Interval | None
    same_as_plain: int | None


class ShallowerDepth(Struct, frozen=True):
    depth: int
    acceptance_length: Number
    estimated: bool = True


class ResentRequest(Struct, frozen=True):
    to: str
    concurrency: int
    passes: int
    prompt_index: int
    cause: str


class ServedAnswer(Struct, frozen=True):
    """What a report reads of a line in a served run's outputs.jsonl."""

    concurrency: int
    category: str | None
    prompt: str
    text: str
    new_tokens: int
    rounds: int | None


class ServedSummary(Summary, frozen=True, kw_only=True):
    load: Annotated[list[LoadRow], Meta(min_length=1)]
    shallower_depths: list[ShallowerDepth]
    not_given: list[str]
    servers: dict[str, Row] = {}  # each one's `servers.identity.Identity`, by its role
    resent: list[ResentRequest] = []


# The parts of run.json that reports read. Its request holds more, which is only ever compared as a whole.


class ModelRecord(Struct, frozen=True):
    name: str | None
    dtype: str | None = None
    config: Row | None = None  # its config.json


class LogRecord(Struct, frozen=True):
    source: str | None
    answers: int


class MemoryRecord(Struct, frozen=True):
    memory_tokens: int
    repeats: bool
    log: LogRecord | None


class DrafterRecord(Struct, frozen=True):
    name: str
    head: Row | None = None  # its head.json
    published: Row | None = None
    model: ModelRecord | None = None
    weights: str | None = None
    memory: MemoryRecord | None = None


class RuleRecord(Struct, frozen=True):
    name: str
    options: Row  # all of them, given or not
    by_depth: dict[str, list[int]] = {}  # but for those that follow the depth: from 1 on, and the last for all greater


class ServedSettings(Struct, frozen=True, kw_only=True):
    max_new_tokens: int
    top_p: Number
    top_k: int
    seed: int
    raw: bool
    system: str | None = None
    template_kwargs: dict[str, Any] = {}


class DecodedSettings(ServedSettings, frozen=True, kw_only=True):
    depth: int | str | None = None
    greedy_drafts: bool
    verify: str = "token"


class PromptCount(Struct, frozen=True):
    count: int


class DecodedRequest(Struct, frozen=True):
    mode: Literal["live", "replay"]
    runner: str
    settings: DecodedSettings
    model: ModelRecord
    prompts: PromptCount
    drafters: list[DrafterRecord]
    lossy_rules: dict[str, RuleRecord] = {}  # by their labels. `settings.verify` is the lossless rule beside them.


class Machine(Struct, frozen=True):
    processor: str
    threads: int
    vector_instructions: str | None
    accelerator: str | None


class DecodedAbout(Struct, frozen=True):
    prompt_source: str | None
    request: DecodedRequest
    machine: Machine


class ImportedRequest(Struct, frozen=True):
    source: str
    model: ModelRecord


class ImportedAbout(Struct, frozen=True):
    prompt_source: str
    request: ImportedRequest
    machine: None


class ServedRequest(ImportedRequest, frozen=True):
    version: str | None
    drafter: str
    prompts: PromptCount
    settings: ServedSettings


class ServedAbout(Struct, frozen=True):
    prompt_source: str | None
    request: ServedRequest
    machine: None


About = DecodedAbout | ImportedAbout | ServedAbout
