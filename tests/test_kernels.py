import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mtpsim.heads import fused
from mtpsim.heads.attention import attend as torch_attention
from mtpsim.kernels.decode.attention import attend
from mtpsim.kernels.decode.extended import ExtendedMatrix, Extension
from mtpsim.kernels.decode.kv_cache import PanelCache, append, places_in
from mtpsim.kernels.decode.linear import Matrix
from mtpsim.kernels.decode.rowwise import norm, swiglu
from mtpsim.kernels.runtime.cpu import INSTRUCTION_SET, LANES
from mtpsim.kernels.runtime.exponential import exp_into
from mtpsim.kernels.runtime.program import Program
from mtpsim.kernels.train.int8_gemm import int8_product, int8_weights
from mtpsim.kernels.train.int8_linear import Int8Matrix
from mtpsim.kernels.train.int8_no_vnni import LARGEST, NO_VNNI
from mtpsim.targets.base import quantise

sizes = st.integers(1, 150)
dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@given(sizes, sizes, sizes, dtypes)
def test_product_is_right_and_a_row_does_not_depend_on_the_others(m, n, k, dtype):
    x, weight = normal(0, m, k), torch.from_numpy(normal(1, n, k)).to(dtype)
    matrix = Matrix.exact(weight)
    together = matrix(x)
    np.testing.assert_allclose(together, x @ weight.double().numpy().T, atol=1e-4)
    for rows in range(1, 14):
        assert np.array_equal(matrix(x[-rows:]), together[-rows:])
    assert np.array_equal(matrix.rows(np.arange(n)), weight.float().numpy())


@given(st.lists(st.tuples(sizes, dtypes), min_size=1, max_size=3), st.integers(1, 600))
def test_parts_pack_as_their_stack_does(shapes, k):
    parts = [torch.from_numpy(normal(n, n, k)).to(dtype) for n, dtype in shapes]
    matrix = Matrix.exact(*parts)
    assert np.array_equal(matrix.rows(np.arange(matrix.n)), torch.cat(parts).float().numpy())
    with pytest.raises(ValueError, match="expected rows"):
        Matrix.exact(*parts, torch.zeros(1, k + 1))


@given(st.integers(1, 14), sizes, sizes, st.integers(0, 1500))
def test_int8_matrix_can_be_cut_and_extended(m, n, k, more):
    (old, old_scales), (new, new_scales) = (quantise(torch.from_numpy(normal(r, r, k))) for r in (n, more + 1))
    matrix = Matrix.exact(old, scales=old_scales).with_rows(n // 2, new, new_scales)
    expected = torch.cat([(old * old_scales[:, None])[: n // 2], new * new_scales[:, None]])
    x = normal(2, m, k)
    np.testing.assert_allclose(matrix(x), x @ expected.numpy().T, atol=1e-4)


@given(sizes, sizes, sizes | st.integers(250, 700), st.booleans(), st.booleans())
def test_rounded_product_is_close_in_every_layout(m, n, k, turn_x, turn_w):
    error = 2e-2 if NO_VNNI else 1.2e-2
    x = normal(0, k, m).T if turn_x else normal(0, m, k)
    w = normal(1, k, n).T if turn_w else normal(1, n, k)
    y = np.full((m, n), np.nan, np.float32)
    int8_product(x, int8_weights(w), y)
    assert (abs(y - x @ w.T) <= error * np.outer(*(np.linalg.norm(own, axis=1) for own in (x, w)))).all()
    if not turn_x and not turn_w:
        assert np.array_equal(Int8Matrix(torch.from_numpy(w))(x), y)


@pytest.mark.parametrize(
    "row",
    [
        np.ones(8192),
        np.eye(64)[3] * 1e4,
        np.eye(960)[4:6].sum(0),  # the largest values meet in one pair
        np.arange(1024) < 64,  # every value is the largest
        (np.arange(1024) < 64) & (np.arange(1024) % 4 > 1),
        np.zeros(8),
        np.full(50, -1e-9),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_rounded_product_cannot_overflow(row, order):
    x, y = np.array([row, -1.0 * row], np.float32, order=order), np.empty((2, 2), np.float32)
    int8_product(x, int8_weights(x), y)
    np.testing.assert_allclose(y, x @ x.T, rtol=0.04 if NO_VNNI else 5e-3)


@given(st.integers(1, 140), st.integers(1, 8), st.sampled_from([2, 12, 64, 80]), st.booleans(), st.integers(1, 300))
def test_attention_is_right_and_a_row_does_not_depend_on_the_others(length, group, size, half, window):
    slots, keys_at = np.array([2, 0]), 2 * group * size
    x, cache = 2 * normal(0, length, keys_at + 4 * size), PanelCache(3, size, length, half)
    program = Program()
    append(program, source := program.rows("x", x.shape[1]), keys_at, slots, size)
    attended = attend(program, source, group, slots, size, window)

    def run(first, end):
        return program.run({source: x[first:end], places_in(program): cache.places(first, end - first)})[attended]

    together = run(0, length)

    parts = torch.from_numpy(x).unflatten(1, (-1, size)).transpose(0, 1)[None].split([2 * group, 2, 2], 1)
    queries, keys, values = parts[0], *(part.half().float() if half else part for part in parts[1:])
    visible = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
    np.testing.assert_allclose(together, expected[0].transpose(0, 1).flatten(1), atol=1e-4)
    assert np.array_equal(cache.read(slice(2, 3), length), [keys[0, :1], values[0, :1]])
    for row in {0, length // 2, length - 1}:
        assert np.array_equal(run(row, row + 1)[0], together[row])


def test_what_a_kernel_would_overrun_is_refused():
    cache, matrix = PanelCache(1, 8, 10), Matrix.exact(torch.ones(3, 5))
    for place in [(cache.capacity - 1, 2), (-1, 1), (0, 1, [(cache.capacity - 1, 0b10)])]:
        with pytest.raises(ValueError, match="do not fit"):
            cache.places(*place)
    for row in (-1, 3):
        with pytest.raises(IndexError):
            matrix.rows([row])
    for overrun in (lambda: matrix(normal(0, 2, 4)), lambda: matrix.times(one := Program(), one.rows("x", 4), "y")):
        with pytest.raises(ValueError, match="expected rows of 5"):
            overrun()


def test_exp_is_within_one_unit_in_the_last_place_and_zero_below_its_limit():
    x = np.append(np.linspace(-86.9, 87, 100_003), [1e4, np.inf, -87, -1e4, -np.inf]).astype(np.float32)
    exp_into(x, *np.float32([0, 1, -87]), found := np.empty_like(x))
    np.testing.assert_array_max_ulp(found, (np.exp(np.minimum(x, 87), dtype=float) * (x > -87)).astype(np.float32), 1)


@given(st.integers(0, 99), st.integers(0, 99))
def test_exp_does_not_depend_on_a_values_place_and_writes_only_its_row(first, length):
    x, settings = 20 * normal(0, 200), np.float32([3, 0.5, -10])
    exp_into(x, *settings, whole := np.empty_like(x))
    np.testing.assert_allclose(whole, np.exp((x - 3) / 2) * (x > -17), rtol=1e-6)
    expected, part = x.copy(), slice(first, first + length)
    expected[part] = whole[part]
    exp_into(x[part], *settings, x[part])
    assert np.array_equal(x, expected)


def test_swiglu_and_norm_match_torch_over_their_whole_range():
    gates = torch.cat([torch.linspace(-80, 80, 4001), torch.tensor([-1e4, 1e4, 0])])[None]
    x = torch.cat([gates, torch.full_like(gates, 3)], 1)
    program = Program()
    gated = swiglu(program, source := program.rows("x", x.shape[1]), gates.shape[1])
    normed = norm(program, source, x[0].numpy(), 0.5, program.rows("normed", x.shape[1]))
    results = program.run({source: x.numpy()})
    np.testing.assert_allclose(results[gated], 3 * torch.nn.functional.silu(gates.double()), rtol=6e-7, atol=1e-30)
    expected = torch.nn.functional.rms_norm(x.double(), x.shape[1:], x[0].double(), 0.5)
    np.testing.assert_allclose(results[normed], expected, rtol=1e-5)


@pytest.mark.skipif("MTPSIM_LANES" in os.environ, reason="this is the inner run")
def test_the_other_vector_width_passes_too(request, monkeypatch):
    """On a CPU with AVX-512, the kernels are built as for one with AVX2 alone."""
    monkeypatch.delenv("MTPSIM_CACHE")
    if INSTRUCTION_SET == "AVX-512":
        monkeypatch.setenv("NUMBA_CPU_NAME", "haswell")
        monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx2,+fma,+f16c")
    files = [str(request.path), str(request.path.with_name("test_runners.py"))]
    files.append(f"{request.path.with_name('test_rounded.py')}::test_the_runner_agrees_with_transformers[int4]")
    command = [sys.executable, "-m", "pytest", "-q", "-k", "not machine_code and not other_process", *files]
    done = subprocess.run(command, env={**os.environ, "MTPSIM_LANES": str(24 - LANES)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


CROSS_COMPILE = """
import json, sys
import llvmlite.binding as llvm
from llvmlite import ir
from mtpsim.kernels.runtime import cpu
cpu.INSTRUCTION_SET, triple, processor, *features = sys.argv[1:]
cpu.FEATURES = set(features)
from mtpsim.kernels.runtime import dots, rounded_tile, tile

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
try:
    machine = llvm.Target.from_triple(triple).create_target_machine(processor, opt=3)
except RuntimeError:
    sys.exit(0)
rounded = [(rounded_tile.Arithmetic(bits, dots.fastest_dot(bits)).sweep, tile.ROUNDED) for bits in (16, 8, 4)]
for sweep, kind in [(tile._sweep, tile.BF16), *rounded]:
    module = ir.Module()
    module.triple = triple
    b = ir.IRBuilder(ir.Function(module, ir.FunctionType(ir.VoidType(), [tile.I64] * 9), "tile").append_basic_block())
    sweep(b, kind, 6, [0, 1] if cpu.LANES == 16 else [0], tile.Operands(*b.function.args))
    b.ret_void()
    parsed, passes = llvm.parse_assembly(str(module)), llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(3))
    passes.getModulePassManager().run(parsed, passes)
    print(json.dumps(machine.emit_assembly(parsed)))
"""
X86 = "x86_64-linux-gnu"
FMA = r"vfmadd\w+ps"


@pytest.mark.parametrize(
    ("target", "register", "least", "instructions"),  # for float32, bfloat16, int8 and int4
    [
        (["AVX-512", X86, "znver4", "avx512vnni", "avx512bf16"], "zmm", 24, [FMA, "vdpbf16ps", "vpdpbusd", "vpdpbusd"]),
        (["AVX2", X86, "alderlake", "avxvnni"], "ymm", 12, [FMA, FMA, "vpdpbusd", "vpdpbusd"]),
        (["NEON", "aarch64-linux-gnu", "neoverse-n1"], r"\.4s", 24, ["fmla"] * 4),
    ],
)
def test_machine_code_for_each_cpu_uses_its_full_vectors(target, register, least, instructions):
    command = [sys.executable, "-c", CROSS_COMPILE, *target]
    environment = {**os.environ, "MTPSIM_LANES": "16" if register == "zmm" else "8"}
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    if not printed:
        pytest.skip(f"this LLVM cannot compile for {target[1]}")
    for assembly, instruction in zip(map(json.loads, printed.splitlines()), instructions, strict=True):
        assert len(re.findall(f"{instruction}.*{register}", assembly)) >= least


@pytest.mark.parametrize("turned", [False, True])
def test_an_outlier_does_not_drown_the_rest_of_an_int8_row(turned):
    x, w, y = normal(0, 100, 960), normal(1, 64, 960), np.empty((100, 64), np.float32)
    x[:, 7], w[:, 7] = 100, 0
    int8_product(np.asfortranarray(x) if turned else x, int8_weights(w), y)
    assert np.linalg.norm(y - x @ w.T) < 10 / LARGEST * np.linalg.norm(x @ w.T)  # plain rounding: 29 / LARGEST


@given(st.integers(1, 15), st.integers(1, 140), st.integers(1, 3), st.sampled_from([6, 64, 80]), st.booleans())
def test_training_attention_and_its_gradients_match_torch(rows, length, group, size, own_cache):
    torch.manual_seed(0)
    queries, incoming = torch.randn(rows, 2 * group, size, requires_grad=True), torch.randn(rows, 2 * group * size)
    keys, values = (torch.randn(length, 2, size, requires_grad=own_cache) for _ in range(2))
    visible = (torch.rand(rows, length) < 0.7) & (torch.arange(length) <= torch.randint(length, (rows, 1)))
    visible[:, 0] = True
    results = []
    for way in (fused.attention, torch_attention):
        attended = way(queries, keys, values, visible)
        results.append(
            [attended, *torch.autograd.grad(attended, [queries, keys, values][: 1 + 2 * own_cache], incoming)]
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_each_row_is_multiplied_by_the_shared_matrix_and_by_its_own_rows():
    generator = torch.Generator().manual_seed(0)
    shared, *own = (quantise(torch.randn(n, 40, generator=generator)) for n in (70, 0, 5, 600))
    extensions = [Extension(Matrix.exact(rows, scales=scales)) for rows, scales in own]
    owners = [1, 0, *[2] * 8, 1]
    x = torch.randn(len(owners), 40, generator=generator).numpy()
    products = ExtendedMatrix(Matrix.exact(shared[0], scales=shared[1]))(x, [extensions[owner] for owner in owners])
    for row, owner in enumerate(owners):
        whole = Matrix.exact(shared[0], own[owner][0], scales=torch.cat([shared[1], own[owner][1]]))
        np.testing.assert_array_equal(products[row, : whole.n], whole(x[row : row + 1])[0])
