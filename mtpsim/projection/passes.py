"""The time and memory of one pass of one model, split over GPUs by tensor parallelism."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mtpsim.projection.architecture import LAYER_KERNELS, Architecture, Attention
from mtpsim.projection.hardware import Gpu

CONSTANTS = Path(__file__).parent.parent / "data" / "projection_constants.json"
COMPUTE_SHARE = 0.6  # of the nominal peak. No published run is bound by it, so it is assumed, not fitted.
BYTES = {"bf16": 2.0, "fp8": 1.0, "fp4": 0.5625, "int4": 0.5156}  # with an 8-bit scale for 16, or a 16-bit one for 128
PARTS = ("weights", "experts", "attention", "indexer", "communication", "overhead")

Seconds = dict[str, float]  # by part


@dataclass(frozen=True)
class Constants:
    """experiments/projection/calibrate.py fits these. Each serves every model, GPU and engine."""

    bandwidth_share: float  # of the nominal memory bandwidth
    layer_seconds: float  # launching the kernels of one dense layer
    hop_seconds: float  # one hop of a ring all-reduce
    logit_seconds: float  # sampling, for each logit of each token that the target scores
    draft_step_seconds: float  # launching a draft step and choosing its tokens, whatever the batch
    routing_overlap: float  # how much of a draft's routing repeats that of the tokens before it


@cache
def fitted_constants() -> Constants:
    return Constants(**json.loads(CONSTANTS.read_bytes())["constants"])


@cache
def error_factors() -> dict[str, list[float]]:
    """For a speedup and for plain throughput: nine in ten published figures lie between these multiples of what a fit
    without their model predicts.
    """
    return dict(json.loads(CONSTANTS.read_bytes())["published_over_predicted"])


@dataclass(frozen=True)
class Placed:
    """A model on some GPUs."""

    model: Architecture
    gpu: Gpu
    gpus: int
    weights: str
    cache: str
    constants: Constants

    def _matrices(self) -> list[tuple[int, str]]:
        """Those that every row uses, and their precision. As in published checkpoints, fp4 is for feed-forward ones."""
        model = self.model
        mixing = "bf16" if self.weights == "fp4" else self.weights
        return [(model.mixing_weights, mixing), (model.dense_weights, self.weights), (model.output_weights, "bf16")]

    def weight_bytes(self) -> float:
        """On each GPU."""
        model = self.model
        every = [*self._matrices(), (model.routed_weights, self.weights), (model.embedding_weights, "bf16")]
        return sum(count * BYTES[precision] for count, precision in every) / self.gpus

    def cache_bytes(self, context: float) -> float:
        """On each GPU, for one sequence."""
        indexer = self.model.indexer
        keys = indexer.layers * indexer.head_size * context if indexer else 0
        return keys + sum(self._position_bytes(kind) * held for kind, held in self.model.positions_held(context))

    def state_bytes(self) -> float:
        """On each GPU, one copy of a sequence's state in the layers of linear attention."""
        linear = self.model.linear
        return linear.layers * linear.state_bytes / min(self.gpus, linear.shards) if linear else 0.0

    def _position_bytes(self, attention: Attention) -> float:
        return attention.cached * BYTES[self.cache] / min(self.gpus, attention.shards)

    def _bound(self, size: float, operations: float, precision: str) -> float:
        """On one GPU, the slower of reading and computing."""
        reading = size / (1e12 * self.gpu.bandwidth_tb_s * self.constants.bandwidth_share)
        return max(reading, operations / (self.gpu.operations_a_second(precision) * COMPUTE_SHARE))

    def experts_touched(self, batch: int, each: float) -> float:
        return self.model.experts.touched(batch * (1 + (each - 1) * (1 - self.constants.routing_overlap)))

    def seconds(self, batch: int, each: float, context: float) -> Seconds:
        """For `batch` sequences of `context` tokens, with `each` new rows apiece."""
        model = self.model
        gpus = self.gpus
        rows = batch * each
        experts = model.experts
        indexer = model.indexer
        parts = dict.fromkeys(PARTS, 0.0)
        for count, precision in self._matrices():
            parts["weights"] += self._bound(count * BYTES[precision] / gpus, 2 * rows * count / gpus, precision)

        one_expert = experts.layers * experts.weights / gpus
        size = self.experts_touched(batch, each) * one_expert * BYTES[self.weights]
        parts["experts"] = self._bound(size, 2 * rows * experts.active * one_expert, self.weights)

        for attention, held in model.positions_held(context):
            seen = min(held, model.layers * indexer.top_k) if indexer else held  # by each row
            read = each * seen if indexer else held  # by a sequence's rows together: each gathers a top k of its own
            operations = rows * seen * attention.operations / min(gpus, model.heads)
            parts["attention"] += self._bound(batch * read * self._position_bytes(attention), operations, "bf16")
        if indexer:
            keys = indexer.layers * context * indexer.head_size  # every GPU runs the whole indexer
            parts["indexer"] = self._bound(batch * keys, 2 * rows * keys * indexer.heads, "fp8")
        if linear := model.linear:  # the state is read once, and written for each row, since any may be the last
            operations = rows * linear.layers * linear.operations / min(gpus, linear.shards)
            parts["attention"] += self._bound((batch + rows) * self.state_bytes(), operations, "bf16")

        if gpus > 1:  # two all-reduces a layer
            assert self.gpu.link_gb_s
            sent = rows * model.width * BYTES["bf16"] / gpus
            hop = self.constants.hop_seconds + sent / (1e9 * self.gpu.link_gb_s)
            parts["communication"] = 2 * model.layers * 2 * (gpus - 1) * hop
        parts["overhead"] = model.kernels / LAYER_KERNELS * self.constants.layer_seconds
        return parts
