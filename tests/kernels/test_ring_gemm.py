"""Hopper's GEMM for a decode step. The kernel is in Gluon, which the interpreter cannot run."""

from itertools import product

import pytest
import torch
import triton

from aserve.kernels.activation.reference import SQUARED_RELU, SWIGLU, activate
from aserve.kernels.gemm import reference
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.gemm.ring_gemm import _overlapped
from aserve.kernels.gemm.ring_tiling import TILINGS, choose_tiling, count_programs
from aserve.kernels.norm.reference import quantize_rows
from tests.kernels.cases import HALF, assert_near, matrix_in, normal
from tests.kernels.test_few_tokens import FEW, on_hopper
from tests.kernels.test_hopper import assert_repeats

CASES = [
    ("plain", 2, 16, 8, torch.float16, SQUARED_RELU),  # less than a block
    ("plain", 7, 4112, 4104, torch.bfloat16, SWIGLU),
    ("plain", 16, 48, 30000, torch.bfloat16, None),  # many programs share the one tile
    ("fp8", 24, 1040, 6160, torch.bfloat16, None),
    ("plain", 61, 20016, 1000, torch.bfloat16, SWIGLU),  # runs of blocks that cross tiles
    ("plain", 100, 3600, 9000, torch.float16, None),
    ("plain", 128, 17424, 2056, torch.bfloat16, SWIGLU),
    ("fp8", 250, 28688, 528, torch.bfloat16, SWIGLU),
]


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("form, tokens, lines, inputs, dtype, activation", CASES)
def test_with_a_bias_and_an_activation(form, tokens, lines, inputs, dtype, activation):
    matrix, bias = matrix_in(form, lines, inputs, dtype=dtype), normal(lines, dtype=dtype)
    rows = normal(tokens, inputs, dtype=dtype)
    x = GemmInput(rows, *quantize_rows(rows))
    wanted = reference.multiply(x, matrix._replace(dtype=torch.float32), bias)
    wanted = wanted if activation is None else activate(wanted, activation)
    assert_near(FEW.gemm(x, matrix, bias, activation), wanted)
    assert_repeats(lambda: FEW.gemm(x, matrix, bias, activation))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("inputs", [512, 8192])  # short lines are divided among two tiles of tokens
def test_every_number_of_tokens(inputs):
    matrix, rows = matrix_in("fp8", 272, inputs), normal(256, inputs, dtype=torch.bfloat16)
    x = rows, *quantize_rows(rows)
    wanted = reference.multiply(GemmInput(*x), matrix._replace(dtype=torch.float32), None)
    for tokens in range(2, 257):
        some = GemmInput(*(part[:tokens] for part in x))
        assert_near(FEW.gemm(some, matrix, None, None), wanted[:tokens])


@pytest.mark.parametrize(("form", "most"), [("plain", 128), ("fp8", 256)])
def test_the_steps_that_it_takes(monkeypatch, form, most):
    monkeypatch.setattr("aserve.kernels.gemm.ring_tiling.runs_gluon", lambda device: True)
    matrix, x = matrix_in(form, 64, 64), normal(300, 64, dtype=HALF)
    taken = [tokens for tokens in range(300) if FEW.fits_gemm(x[:tokens], matrix)]
    assert taken == [*range(2, most + 1)]


def test_an_lm_head_takes_it_only_for_33_to_64_tokens(monkeypatch):
    monkeypatch.setattr("aserve.kernels.gemm.ring_tiling.runs_gluon", lambda device: True)
    head = reference.Matrix.plain(torch.empty(128256, 4096, dtype=HALF, device="meta"))
    x = normal(300, 4096, dtype=HALF)
    assert [tokens for tokens in range(300) if FEW.fits_gemm(x[:tokens], head)] == [*range(33, 65)]


@pytest.mark.parametrize("lines, line_bytes", list(product((64, 28672), (512, 8192))))
def test_the_tiles_hold_the_first_tokens_and_the_last(lines, line_bytes):
    for tokens in range(5, 257):
        tiling = choose_tiling(tokens, lines, line_bytes, 132)
        half = triton.next_power_of_2(tokens) // 2
        x = torch.arange(3 * tokens).view(tokens, 3)[:, 1:]
        held = _overlapped(x, tiling.rows).flatten(0, 2)
        assert torch.equal(held, torch.cat([x[:half], x[-half:]]))


def test_the_cases_reach_every_tiling():
    width = {"plain": 2, "fp8": 1}
    chosen = {choose_tiling(t, n, width[form] * k, 132) for form, t, n, k, *_ in CASES}
    assert chosen == set(TILINGS)


@pytest.mark.parametrize("multiprocessors", [16, 114, 132])
def test_every_program_has_a_block_and_a_thread_can_await_each_helper(multiprocessors):
    """A program with no block would never set the flag that its neighbour waits for."""
    lines, widths = (16, 64, 1040, 4608, 8464, 28672, 262144), (16, 528, 3056, 8192, 37888, 1 << 18)
    for tokens, count, width in product((2, 9, 17, 33, 65, 129, 256), lines, widths):
        tiling = choose_tiling(tokens, count, width, multiprocessors)
        programs = count_programs(tiling, tokens, count, width, multiprocessors)
        tiles = tiling.tiles(tokens, count)
        assert 0 < programs <= tiles * triton.cdiv(width, tiling.depth)
        assert triton.cdiv(programs, tiles) < 128
