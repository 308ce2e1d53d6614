"""The types of what `project` answers. docs/projection.md defines each field."""

from msgspec import UNSET, Struct, UnsetType

from mtpsim.projection.hardware import Gpu
from mtpsim.projection.passes import Constants, Seconds

FORMAT = 1
TIE = 0.02  # of the best speedup. It is well within the cost model's error.


class ProjectedRow(Struct, frozen=True, kw_only=True):
    """One depth at one batch size and context. A row that does not fit in memory has no speeds."""

    depth: int
    batch: int
    context: int
    acceptance_length: float
    extrapolated: bool
    plain_tokens_per_second: float | None = None
    tokens_per_second: float | None = None
    speedup: float | None = None
    speedup_range: list[float] | None = None
    plain_tokens_per_second_range: list[float] | None = None
    plain_ms_per_token: float | None = None
    ms_per_token: float | None = None
    plain_cost_per_million_tokens: float | None = None
    cost_per_million_tokens: float | None = None
    round_seconds: Seconds | None = None
    experts_touched: float | None
    cache_gb_per_gpu: float
    drafter_cache_gb_per_gpu: float
    fits: bool
    gpus_needed: int | None


class BestDepth(Struct, frozen=True):
    context: int
    batch: int
    depth: int  # 0 where no depth pays
    speedup: float
    extrapolated: bool
    at_edge: bool  # a depth that was not asked for would do better
    tied_depths: list[int]  # the others that are as good, to within `TIE`


class RoundTime(Struct, frozen=True):
    batch: int
    depth: int  # 0 for a plain step
    seconds: Seconds


class AttentionCost(Struct, frozen=True):
    attention: str
    batch: int
    context: int
    milliseconds_per_token: float
    fits: bool
    is_the_models: bool


class DepthLimit(Struct, frozen=True):
    depth: int
    batch: int | None  # from which this depth pays no more


class BreakEven(Struct, frozen=True):
    context: int
    batch: int | None  # from which no depth pays; None if one still pays at the largest batch
    at_edge: bool  # a depth that was not asked for would still pay there
    largest_batch: int  # that fits in memory
    by_depth: list[DepthLimit]


class VllmSchedule(Struct, frozen=True):
    num_speculative_tokens: int
    num_speculative_tokens_per_batch_size: list[list[int]]  # first batch size, last batch size and depth


class TensorRtLlmSchedule(Struct, frozen=True):
    max_draft_len: int
    draft_len_schedule: dict[str, int]  # each depth, by the last batch size that it is for


class Schedules(Struct, frozen=True):
    context: int
    vllm: VllmSchedule | None
    tensorrt_llm: TensorRtLlmSchedule | None


class CalibrationPoint(Struct, frozen=True):
    """The speeds are those of one request, in tokens a second."""

    batch: int
    depth: int
    acceptance_length: float
    measured: float
    uncalibrated: float
    predicted: float


class RolloutRow(Struct, frozen=True):
    strategy: str  # "plain", "fixed" or "adaptive"
    depth: int | None
    seconds: float
    tokens_per_second: float
    speedup: float


class DepthTokens(Struct, frozen=True):
    depth: int
    tokens: int


class Rollouts(Struct, frozen=True, kw_only=True):
    count: int
    median_length: int
    longest: int
    tokens: int
    prompt: int
    largest_batch: int
    results: list[RolloutRow]
    adaptive_tokens_by_depth: list[DepthTokens]


class ModelSize(Struct, frozen=True):
    name: str
    parameters: float
    active_parameters: float


class Setup(Struct, frozen=True, kw_only=True):
    gpu: Gpu
    gpus: int
    weights: str
    kv_cache: str
    drafter: str  # the kind that it is costed as
    draft_model: str | None
    tree: int | None
    weights_gb_per_gpu: float
    constants: Constants


class Answer(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    model: ModelSize
    setup: Setup
    acceptance_source: str
    results: list[ProjectedRow]
    best_depths: list[BestDepth]
    break_even: list[BreakEven]
    schedules: list[Schedules]
    round_times: list[RoundTime]
    attention_costs: list[AttentionCost]
    notes: list[str]
    drafters: "dict[str, Answer] | UnsetType" = UNSET  # if there are several; the fields above are the first one's
    calibration: list[CalibrationPoint] | UnsetType = UNSET
    rollouts: Rollouts | UnsetType = UNSET
