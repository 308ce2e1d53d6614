"""Attention under a mask, with its gradient, for training.

torch's own works out the scores twice, and gradients for keys and values that come from the target and need none.

The queries of a KV head are numbered row by row. `by_position` and `by_size` are the two layouts of attention.py.
"""

from typing import Any

import numpy as np
from numba import prange

from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.cpu import BLOCK, PANEL, TILE_ROWS
from mtpsim.kernels.runtime.exponential import exp_into, largest, sum_of
from mtpsim.kernels.runtime.tile import FP32, cache_tile


@kernel()
def _scores(x: Any, by_position: Any, reach: int, scores: Any) -> None:
    stride = by_position.strides[0]
    for block in range((reach + BLOCK - 1) // BLOCK):
        at = by_position.ctypes.data + 2 * block * stride
        into = scores.ctypes.data + 4 * BLOCK * block
        cache_tile(FP32, len(x), at, stride, x.ctypes.data, x.strides[0], x.shape[1], into, scores.strides[0], 0, 0)


@kernel()
def _mix(weights: Any, by_size: Any, reach: int, out: Any) -> None:
    stride = by_size.strides[0]
    source = weights.ctypes.data
    for left in range(0, out.shape[1], BLOCK):
        at = by_size.ctypes.data + left // PANEL * stride
        into = out.ctypes.data + 4 * left
        cache_tile(FP32, len(out), at, stride, source, weights.strides[0], reach, into, out.strides[0], 0, 0)


@kernel(forceinline=True)
def _tile(task: int, queries: int, reaches: Any) -> Any:
    """Its KV head, its first and last query, and how many positions it sees."""
    tiles = (queries + TILE_ROWS - 1) // TILE_ROWS
    group = queries // len(reaches)
    first = task % tiles * TILE_ROWS
    end = min(first + TILE_ROWS, queries)
    return task // tiles, first, end, reaches[first // group : (end - 1) // group + 1].max()


@kernel(fastmath={"reassoc", "contract"})
def _softmax(scores: Any, bias: Any) -> None:
    for i in range(len(scores)):
        scores[i] += bias[i]
    # Weights too small to matter become 0, as their products would be slow denormals.
    exp_into(scores, largest(scores), np.float32(1), np.float32(-30), scores)
    share = np.float32(1) / sum_of(scores)
    for i in range(len(scores)):
        scores[i] *= share


@kernel(fastmath={"reassoc", "contract"})
def _through_softmax(gradient: Any, weights: Any) -> None:
    mean = np.float32(0)
    for i in range(len(gradient)):
        mean += gradient[i] * weights[i]
    for i in range(len(gradient)):
        gradient[i] = (gradient[i] - mean) * weights[i]


@kernel(parallel=True)
def forward(queries: Any, keys: Any, values: Any, bias: Any, reaches: Any, weights: Any, out: Any) -> None:
    """`keys` are by position and `values` by size. A row sees nothing from its reach on."""
    heads, count = queries.shape[:2]
    for task in prange(heads * ((count + TILE_ROWS - 1) // TILE_ROWS)):
        head, first, end, reach = _tile(np.int64(task), count, reaches)
        _scores(queries[head, first:end], keys[head], reach, weights[head, first:end])
        for query in range(first, end):
            _softmax(weights[head, query, :reach], bias[query * len(bias) // count])
            weights[head, query, reach:] = 0
        _mix(weights[head, first:end], values[head], reach, out[head, first:end])


@kernel(parallel=True)
def backward(dout: Any, keys: Any, values: Any, reaches: Any, weights: Any, dscores: Any, dqueries: Any) -> None:
    """`keys` are by size and `values` by position."""
    heads, count = dout.shape[:2]
    for task in prange(heads * ((count + TILE_ROWS - 1) // TILE_ROWS)):
        head, first, end, reach = _tile(np.int64(task), count, reaches)
        _scores(dout[head, first:end], values[head], reach, dscores[head, first:end])
        for query in range(first, end):
            _through_softmax(dscores[head, query, :reach], weights[head, query])
            dscores[head, query, reach:] = 0
        _mix(dscores[head, first:end], keys[head], reach, dqueries[head, first:end])
