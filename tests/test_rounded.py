"""Products in bfloat16, int8 and int4, against their definition written out in numpy."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tiny import stock

from mtpsim import Model
from mtpsim.kernels.decode.blocks import Blocks
from mtpsim.kernels.decode.rounded import RoundedMatrix
from mtpsim.kernels.decode.scales import EMPHASES, round_to_blocks
from mtpsim.kernels.runtime import dots
from mtpsim.kernels.runtime.rounded_tile import Arithmetic
from mtpsim.targets.base import Feed
from mtpsim.targets.cpu.runner import WEIGHT_BITS

TOKENS = np.random.default_rng(0).integers(0, 45, 150).tolist()
GGUF_TYPES = {8: gguf.GGMLQuantizationType.Q8_0, 4: gguf.GGMLQuantizationType.Q4_0}
sizes = st.integers(1, 150)
X86_ONLY = [(8, dots.SHORT_PAIRS), (4, dots.BYTE_PAIRS)]
ARITHMETICS = [(16, dots.BFLOAT_PAIRS), (8, dots.VNNI), (4, dots.VNNI), *((bits, dots.PORTABLE) for bits in (16, 8, 4))]
ARITHMETICS += X86_ONLY * dots.IS_X86
every_arithmetic = pytest.mark.parametrize(("bits", "dot"), ARITHMETICS, ids=lambda value: getattr(value, "name", None))


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def in_blocks(values):
    return np.pad(values, [(0, 0), (0, -values.shape[1] % 32)]).reshape(len(values), -1, 32)


def with_dot(matrix, dot):
    return RoundedMatrix(Arithmetic(matrix.arithmetic.bits, dot), matrix.panels, matrix.n, matrix.k)


def integer_product(x, scales, values):
    x = in_blocks(x)
    largest = np.maximum(abs(x).max(2), np.float32(2**-100))
    integers = np.rint(x * (np.float32(127) / largest)[..., None]).astype(np.int64)
    y = np.zeros((len(x), len(values)), np.float32)
    for block in range(x.shape[1]):
        sums = integers[:, block] @ values[:, block].astype(np.int64).T
        both = np.outer(largest[:, block] / np.float32(127), scales[:, block].astype(np.float32))
        y = (sums * both.astype(np.longdouble) + y).astype(np.float32)  # a fused multiply-add
    return y


def bfloats(values):
    return torch.from_numpy(values).bfloat16().float().numpy()


@every_arithmetic
@settings(max_examples=15, phases=[Phase.generate])  # a fault in compiling would be met anew at every shrink
@given(m=st.integers(1, 30) | st.integers(95, 110), n=sizes, k=sizes)
def test_product_is_as_defined_and_a_row_does_not_depend_on_the_others(bits, dot, m, n, k):
    x = normal(0, m, k) * np.exp(3 * normal(1, m, k))
    if bits == 16:
        weight = normal(2, n, k)
        matrix = with_dot(RoundedMatrix.of(16, torch.from_numpy(weight)), dot)
        together = matrix(x)
        weight, rounded_x = bfloats(weight), bfloats(x).astype(float)
        # The bound on k roundings of a float32 sum, in whatever order the CPU takes them
        assert (abs(together - rounded_x @ weight.T) <= k * 2**-23 * (abs(rounded_x) @ abs(weight).T)).all()
    else:
        steps = -(-k // 32)
        scales = normal(2, n, steps).astype(np.float16)
        values = np.random.default_rng(3).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (n, steps, 32), np.int8)
        whole = RoundedMatrix.of(bits, Blocks.of(bits, scales, values))
        matrix = RoundedMatrix(Arithmetic(bits, dot), whole.panels, n, k)
        together = matrix(x)
        weight = (scales[..., None].astype(np.float32) * values).reshape(n, -1)[:, :k]
        assert np.array_equal(together, integer_product(x, scales, values))
    for rows in range(1, 14):
        assert np.array_equal(matrix(x[-rows:]), together[-rows:])
    assert np.array_equal(matrix.rows(range(n)), weight)


@every_arithmetic
def test_extreme_inputs_neither_overflow_nor_hide(bits, dot):
    signs = np.array([np.ones(64), *(np.where(np.arange(64) >> bit & 1, -1, 1) for bit in range(5))])
    x = np.concatenate([signs, -signs, np.zeros((1, 64))]).astype(np.float32)
    least = -(2 ** (min(bits, 8) - 1))
    values = np.where(x > 0, -least - 1, least).astype(np.int8)
    blocks = Blocks.of(min(bits, 8), np.ones((len(x), 2), np.float16), values.reshape(-1, 2, 32))
    matrix = with_dot(RoundedMatrix.of(bits, torch.from_numpy(values).float() if bits == 16 else blocks), dot)
    for size in (1, 2.0**100, 2.0**-90):
        np.testing.assert_allclose(matrix(x * size) / size, x @ values.T, atol=1e-3)
    x[0, 3], x[1, 40] = np.nan, np.inf
    assert np.isfinite(matrix(x)).any(1).tolist() == [False, False, *[True] * (len(x) - 2)]


@pytest.mark.parametrize(("bits", "kind"), GGUF_TYPES.items())
def test_ggufs_own_blocks_run_unchanged_and_ours_lose_less(bits, kind):
    weight = np.random.default_rng(0).standard_t(5, (70, 96)).astype(np.float32) / 20
    weight[3], weight[4, :32] = 0, 1e-12
    theirs = gguf.quantize(weight, kind)
    ours = round_to_blocks(weight, bits).data
    for data in (theirs, ours):
        assert np.array_equal(RoundedMatrix.of(8, Blocks(bits, data)).rows(range(70)), gguf.dequantize(data, kind))
    sizes = abs(in_blocks(weight))
    cares = 1 + EMPHASES[bits] * sizes / (sizes.max(2, keepdims=True) + 1e-30)
    errors = (in_blocks(gguf.dequantize(data, kind) - weight) for data in (ours, theirs))
    our_error, their_error = ((cares * error**2).sum() for error in errors)
    assert our_error < 0.95 * their_error
    for broken in (np.nan, np.inf):
        weight[5, 5] = broken
        assert not np.isfinite(RoundedMatrix.of(bits, torch.from_numpy(weight))(np.ones((1, 96)))[0, 5])


def test_parts_of_different_bits_keep_their_weights():
    weight = normal(0, 21, 64)
    parts = [round_to_blocks(weight, 4), round_to_blocks(weight, 8), torch.from_numpy(weight)]
    four, eight = (gguf.dequantize(part.data, GGUF_TYPES[part.bits]) for part in parts[:2])
    assert np.array_equal(RoundedMatrix.of(4, *parts).rows(range(63)), np.concatenate([four, eight, eight]))
    assert RoundedMatrix.of(8, parts[0]).arithmetic.bits == 4
    with pytest.raises(ValueError, match="expected rows of 64"):
        RoundedMatrix.of(4, *parts, torch.zeros(1, 65))
    with pytest.raises(IndexError):
        RoundedMatrix.of(4, *parts).rows([63])


@pytest.fixture(scope="module", params=["bfloat16", "int8", "int4"])
def rounded_model(request, model_folder):
    return Model(model_folder, runner="tuned").in_precision(request.param)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 17), min_size=1, max_size=8))
def test_logits_are_the_same_bits_in_any_grouping_batch_or_tree(rounded_model, sizes):
    runner, total = rounded_model.runner, sum(sizes)
    whole = runner.forward(TOKENS[: total + 3], runner.new_cache(total + 3), total + 3).logits
    cache, other = runner.new_cache(total + 5), runner.new_cache(total)
    for size in sizes:
        rows = slice(cache.length, cache.length + size)
        _, own = runner.forward_batch([Feed([5] * size, other), Feed(TOKENS[rows], cache, size)])
        assert np.array_equal(own.logits, whole[rows])
    root, child, grandchild = TOKENS[total : total + 3]
    tree = runner.forward([root, 7, child, 9, grandchild], cache, 5, parents=[0, 0, 1, 2]).logits
    assert np.array_equal(tree[::2], whole[total:])


def test_the_runner_agrees_with_transformers(rounded_model):
    """Both have the same rounded weights."""
    bits = WEIGHT_BITS[rounded_model.precision]
    module = stock(rounded_model)
    for name, weight in module.named_parameters():
        if weight.ndim == 2:
            matrix = RoundedMatrix.of(bits if "layers" in name else max(bits, 8), weight)
            weight.copy_(torch.from_numpy(matrix.rows(range(len(weight)))))
    expected = module(torch.tensor([TOKENS])).logits[0].numpy()
    runner = rounded_model.runner
    found = runner.forward(TOKENS, runner.new_cache(len(TOKENS)), len(TOKENS)).logits
    # What is left is the rounding of each product's input: about 0.5% in int8 and 0.15% in bfloat16, thirteen times.
    assert np.linalg.norm(found - expected) < (0.02 if bits == 16 else 0.06) * np.linalg.norm(expected)
