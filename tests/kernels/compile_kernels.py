"""`compile_kernels CARD CASES` compiles with no GPU, and prints whether each launch fits.

`EACH_KERNEL` is kept quick: beyond `TIGHTEST`, it compiles only a kernel's first launch.
"""

import sys
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from aserve.core.capacity import Capacity
from aserve.kernels import hardware
from aserve.kernels.activation.reference import SQUARED_RELU, SWIGLU
from aserve.kernels.all_reduce.triton import Workspace, all_reduce
from aserve.kernels.attention.reference import Softmax
from aserve.kernels.batch import Lookahead
from aserve.kernels.deep_gemm import indexer as deep_indexer
from aserve.kernels.deep_gemm.layout import lay_out, quantize_blocks
from aserve.kernels.dispatch import triton as dispatch
from aserve.kernels.drafts.reference import RoundLayout, Samples
from aserve.kernels.experts.reference import Choices, Routing
from aserve.kernels.gated_norm.reference import GatedNorm
from aserve.kernels.gemm.reference import FP8, GemmInput, Matrix, PendingNorm
from aserve.kernels.gemm.ring_tiling import fits_ring_gemm
from aserve.kernels.gemm.unquantized import activated_packed
from aserve.kernels.hardware import FP8_SINCE, Card
from aserve.kernels.hyper_connection.reference import Streams
from aserve.kernels.latent_attention.reference import Latent
from aserve.kernels.lora.work_lists import tile_height
from aserve.kernels.norm.reference import Norm
from aserve.kernels.packed_attention.reference import Pattern
from aserve.kernels.packed_attention.triton import attend_packed
from aserve.kernels.rope.reference import HeadNorms
from aserve.kernels.sparse_attention.reference import Context, Heads
from aserve.kernels.step_layout.reference import StepLayout
from aserve.kernels.suite import triton_kernels
from aserve.kernels.vector_cache.reference import Transform
from aserve.runner.tables import Tables
from tests.kernels import test_sparse_attention as sparse
from tests.kernels.cases import (
    ACTIVATIONS,
    DEVICE,
    ints,
    latent_batch,
    matrix_in,
    normal,
    scattered_batch,
    verify_batch,
)
from tests.kernels.test_recurrence import step
from tests.lora import test_kernels as lora

# Shared memory is from the table of compute capabilities in CUDA's programming guide.
CARDS = {
    "sm_80": Card((8, 0), 163 * 1024, 108),  # A100
    "sm_89": Card((8, 9), 99 * 1024, 58),  # L4
    "sm_90": Card((9, 0), 227 * 1024, 132),  # H100
    "sm_100": Card((10, 0), 227 * 1024, 148),  # B200
}
NOTHING = SimpleNamespace(metadata=SimpleNamespace(shared=0, tmem_size=0))


def call_each_kernel(dtype, size, window):
    kernels = triton_kernels()
    batch, slots = scattered_batch([3], [(0, 2)], 128, 8)
    x, cache = normal(3, 48 * size, dtype=dtype), normal(slots, 2, 8, size, dtype=dtype)
    kernels.add_norm(x, x, Norm(x[0], 1e-5, "both"))
    inboxes = [normal(*Workspace.inbox_shape(3, 2, x.shape[1]), dtype=dtype)] * 3
    space = Workspace.create(0, inboxes, patience=1)
    all_reduce(x, x, Norm(x[0], 1e-5, "fp8"), space, two_shot=False)
    all_reduce(x, None, None, space, two_shot=True)
    for tokens in 1, 4, 1024:
        kernels.activated_linear(*(normal(n, 1024, dtype=dtype) for n in (tokens, 512)), SWIGLU)
    queries = kernels.rope_write(x, cache, normal(8, size), HeadNorms(x[0], x[1], 1e-5), batch)
    kernels.attend(queries, cache, 0.1, window, batch)
    two_way = replace(batch, lookahead=Lookahead(batch.positions, windowed_only=False))
    kernels.attend(queries, cache, 0.1, window, two_way)
    capacity = Capacity(rows=3, step_tokens=3, max_model_len=16, pages=1, page_size=16)
    kernels.attend(queries, cache, 0.1, window, verify_batch([(0, 3)], 8, window, 0)[0])
    tables = Tables(capacity, x.shape[1] - 5, torch.device(DEVICE))
    three, picks = batch.positions, ints([[0] * 3] * 3)
    samples = Samples(*[three] * 4)
    kernels.lay_out_step(picks, picks, tables.rows, StepLayout(three, three, picks[:1], three))
    kernels.sample(x, three, three, tables.sampling, picks)
    kernels.accept_drafts(samples, three, picks, tables.rows, tables.sampling)
    kernels.propose_ngrams(samples, three, tables.rows, picks, picks)
    kernels.begin_round(picks, three, three, x, RoundLayout(x, picks, picks[None], picks))
    kernels.join_norms(x, x, x[0], x[0], 1e-5)
    kernels.add_markov_bias(x, three, *normal(2, x.shape[1], 256, dtype=dtype))


def call_lone_token_kernels(size):
    few, (batch, slots) = triton_kernels().few_tokens, scattered_batch([300], [], 128, 2)
    x, cache = normal(1, 12 * size).bfloat16(), normal(slots, 2, 2, size).bfloat16()
    norms, softmax = HeadNorms(x[0], x[0], 1e-5, x[0]), Softmax(normal(8), 50.0, normal(2))
    few.attend(x, cache, normal(8, size), norms, 0.1, 200, batch, softmax)
    x = normal(1, 1024).bfloat16()
    pending = GemmInput(x, pending=PendingNorm(x, x, Norm(x[0], 1e-5), x))
    few.gemv(pending, matrix_in("plain", 1024, 1024, dtype=x.dtype), x[0], SWIGLU)
    stacks = [matrix_in("plain", 3, outputs, 1024, dtype=x.dtype) for outputs in (2048, 1024)]
    if few.fits_experts(x, choices := Choices(ints([[0, 2]]), normal(1, 2)), *stacks):
        few.mix_experts(x, choices, *stacks, SWIGLU, 1)


def call_latent_kernels(stored):
    batch, slots = latent_batch([(3, 1), (0, 200)], 8, 8)
    x, up = normal(201, 16 * 192 + 576).bfloat16(), normal(16, 256, 512).bfloat16()
    cache, latent = (
        normal(slots, 1, 1, 576, dtype=stored),
        Latent(up, 128, Norm(x[0], 0.1), 1, True),
    )
    triton_kernels().attend_latent(x[:, 576:], x[:, :576], cache, normal(8, 64), latent, batch)


def call_expert_kernels(form, tokens):
    kernels, x = triton_kernels(), normal(tokens, 1024).bfloat16()
    sizes = dict(count=8, per_token=3, groups=4, groups_per_token=2)
    choices = kernels.route(x, normal(8), Routing(**sizes, scoring="sigmoid"), 1)
    stacks = (matrix_in(form, 9, 1024, inputs, dtype=x.dtype) for inputs in (1024, 512))
    kernels.mix_experts(GemmInput(x), choices, *stacks, SWIGLU)
    if form != "plain":
        kernels.multiply(GemmInput(x), matrix_in(form, 1024, 1024, dtype=x.dtype), x[0])
        kernels.activate_fp8(x, SWIGLU)


def call_other_activations_and_rotations():
    kernels, x = triton_kernels(), normal(1024, 1024).bfloat16()
    for activation in ACTIVATIONS[1:]:
        kernels.activate(x, activation)
        kernels.activated_linear(x, x, activation)
    choices = kernels.route(x[:4], None, Routing(count=8, per_token=2), 0)
    stack = matrix_in("plain", 8, 1024, 1024, dtype=x.dtype)
    kernels.mix_experts(GemmInput(x[:4]), choices, stack, stack, SQUARED_RELU)
    rule = Routing(count=256, per_token=6, scoring="sqrtsoftplus")
    wide_output = Matrix.plain(x[:256])._replace(dtype=torch.float32)
    for tokens in 1, 4, 64, 1024:
        logits = kernels.multiply(GemmInput(x[:tokens]), wide_output, None)
    kernels.route(logits, normal(256), rule, 0)
    kernels.route_by_id(logits, ints([0]), ints([[0] * 6]), rule, 1)
    for gate in x, x[:, :1]:
        kernels.sigmoid_gate(x, gate)
    batch, slots = scattered_batch([3], [(0, 2)], 128, 1)
    cache = normal(slots, 2, 1, 256, dtype=x.dtype)
    for angles in None, normal(8, 64):
        kernels.rope_write(
            x[:3], cache, angles, HeadNorms(*normal(2, 256), 1e-5, normal(256)), batch
        )
    kernels.rope_queries(x[:3].view(3, 4, 256), angles, HeadNorms(x[0], x[0], 1e-5), batch)
    for size, softmax in (64, Softmax(normal(4), 50.0)), (512, None):
        queries, cache = (normal(*shape, size).bfloat16() for shape in ((3, 4), (slots, 2, 1)))
        kernels.attend(queries, cache, 0.1, None, batch, softmax)


def call_mxfp4_kernels():
    stacks = [matrix_in("mxfp4", 2, n, 192, dtype=torch.bfloat16) for n in (384, 192)]
    stacks = [stack._replace(bias=stack.scales.bfloat16()) for stack in stacks]
    for tokens in 1, 512:
        choices = Choices(ints([[0]] * tokens), normal(tokens, 1))
        x = GemmInput(normal(tokens, 192).bfloat16())
        triton_kernels().mix_experts(x, choices, *stacks, ACTIVATIONS[-1])


def call_packed_kernels():
    """Those that NVFP4's experts leave out: the GEMV, split inputs, an order, and float16."""
    kernels, x = triton_kernels(), normal(600, 1024).half()
    matrix = matrix_in("int4 128", 128, 1024, dtype=x.dtype)._replace(order=ints(range(1024)))
    activated_packed(x[:1].bfloat16(), matrix, SWIGLU)
    for tokens in 40, 600:
        kernels.multiply(GemmInput(x[:tokens]), matrix, x[0, :128])
    kernels.multiply(GemmInput(x), matrix_in("int4 128", 120, 1024, dtype=x.dtype), None)  # widens


def call_sparse_kernels(stored, spans):
    """At DeepSeek's sizes. The attention takes other tiles for one token than for many."""
    kernels, metadata = triton_kernels(), sparse.step(spans)
    x, angles = normal(len(metadata.rows), 64, 576).bfloat16(), sparse.angles(64)
    recent, latents = (sparse.cache(metadata, size, 1, stored) for size in (512, 576))
    entries, keys = (sparse.cache(metadata, size, 4, stored) for size in (512, 128))
    chosen = kernels.choose_entries(x, x[:, 0], keys, 512)
    deep_indexer.prepare(None, x[..., :128], x[:, 0], keys, 512)
    kernels.multiply_by_group(x[:, :8, :512], matrix_in("block fp8", 1024, 512, dtype=x.dtype))
    contexts = [Context(recent, 128), Context(entries, chosen=chosen)]
    normed = Transform(angles, 448, eps=1e-6, weight=normal(512))
    heads = Heads(512, 0.1, normal(64), Transform(angles, 448, inverse=True))
    kernels.attend_sparse(x, contexts, heads)
    kernels.attend_sparse(x, [contexts[0], Context(entries)], heads)
    kernels.attend_sparse(x, [Context(latents, chosen=chosen)], Heads(512, 0.1))
    kernels.write_vectors(x[:, 0, :512], normed, recent)
    kernels.transform_heads(x[..., :512], normed, metadata)
    kernels.transform_heads(x[..., :128], sparse.transforms(128)[-1], metadata)
    inputs = sparse.cache(metadata, 2048, 1, x.dtype)
    kernels.compress(x.flatten(1)[:, :2048], inputs, normal(4, 1024), normed, entries)
    streams = Streams(x.flatten(1)[:, : 4 * 4096], normal(len(x), 5, 4), x.flatten(1)[:, :4096])
    for last in True, False:
        norm = Norm(streams.output[0], 1e-6, "both")
        kernels.collapse_streams(streams, sparse.mixing(4, 4096, last), norm)
    kernels.expand_streams(streams)


def call_recurrent_kernels(*sizes):
    kernels, (arguments, rule) = triton_kernels(), step(*sizes, torch.bfloat16)
    out = kernels.recur(kernels.convolve(*arguments), rule, *arguments[-2:])
    kernels.gated_norm(out, out, GatedNorm(normal(2, out.shape[1] // 2), 1e-5, True))


def call_dispatch_kernels():
    """At the sizes of DeepSeek V4 Pro on eight ranks."""
    x, choices = normal(2, 7168).bfloat16(), Choices(ints([[0] * 6] * 2), normal(2, 6))
    space = dispatch.Workspace.create(
        lambda shape, dtype, _: [x.new_zeros(shape, dtype=dtype)] * 8,
        rank=3, ranks=8, largest=x, routing=Routing(count=384, per_token=6), patience=1,
    )  # fmt: skip
    rows, _ = dispatch.send_tokens(x, choices, space)
    dispatch.barrier(space)
    dispatch.return_sums(rows, space)
    dispatch.add_sums(choices.experts, space)
    lay_out(ints([0] * 48), ints([[0] * 2] * 48), choices.experts)
    quantize_blocks(x, normal(2, 3584, dtype=FP8), normal(2, 28), limit=10.0)


def call_packed_attention():
    tiles, x = ints([[0, 3, 0]]), normal(3, 4, 128).half()
    attend_packed(*[x.view(3, 8, 64)] * 3, tiles, Pattern(), normal(8, 128, 128).half())
    attend_packed(x, x, x, tiles, Pattern(causal=True, reach=100), None)


def call_lora_kernels(tokens, ends, activation):
    x, out, stacks, work, _ = lora.operands(
        tokens, tile_height(tokens), 4096, ends, 16, torch.bfloat16
    )
    kernels = triton_kernels()
    shrunk = kernels.lora_shrink(GemmInput(x), stacks, work)
    kernels.lora_expand(out, shrunk, stacks, work, activation)


def call_gemm_tilings(form, outputs, tokens=(1, 3, 12, 24, 48, 100, 128, 200, 256, 300)):
    matrix = matrix_in(form, outputs, 2048, dtype=torch.bfloat16)
    for count in tokens:
        x = normal(count, 2048).bfloat16()
        if form != "plain" or count <= 32 or fits_ring_gemm(x, matrix):  # cuBLAS takes the rest
            triton_kernels().multiply(GemmInput(x), matrix, None)


def call_expert_tilings(form):
    stacks = [matrix_in(form, 2, 1024, n, dtype=torch.bfloat16) for n in (1024, 512)]
    for tokens in 1, 2, 16, 36, 100, 300, 512:
        choices = Choices(ints([[0]] * tokens), normal(tokens, 1))
        x = GemmInput(normal(tokens, 1024).bfloat16())
        triton_kernels().mix_experts(x, choices, *stacks, SWIGLU)


def call_block_diagonal_tilings():
    matrix = matrix_in("block fp8", 1024, 512, dtype=torch.bfloat16)
    for tokens in 12, 100, 300:
        triton_kernels().multiply_by_group(normal(tokens, 8, 512).bfloat16(), matrix)


def call_attention(size, group, dtype=torch.bfloat16, stored=None, drafts=True):
    """`group` heads share a KV head."""
    batch, slots = scattered_batch([3], [(0, 2)], 128, 2)
    queries, cache = normal(3, 2 * group, size, dtype=dtype), normal(slots, 2, 2, size)
    for each in [batch] + [verify_batch([(0, 3)], 2, None, 0)[0]] * drafts:
        triton_kernels().attend(queries, cache.to(stored or dtype), 0.1, None, each)


def call_kernels_without_fp8():
    """Those that the other cases call only with FP8, which sm_80 lacks."""
    kernels, x = triton_kernels(), normal(3, 4 * 4096).bfloat16()
    norm = Norm(x[0, :4096], 1e-5)
    kernels.add_norm(x[:1, :4096], x[:1, :4096], norm)
    space = Workspace.create(0, [normal(*Workspace.inbox_shape(2, 2, 4096)).bfloat16()] * 2, 1)
    all_reduce(x[:1, :4096], x[:1, :4096], norm, space, two_shot=False)
    out, streams = kernels.collapse_streams(Streams(x), sparse.mixing(4, 4096, False), norm)
    kernels.expand_streams(streams._replace(output=out.plain))
    kernels.multiply_by_group(
        x.view(3, 32, 512)[:, :8], matrix_in("plain", 1024, 512, dtype=x.dtype)
    )


def calls(function, *lists):
    return [partial(function, *arguments) for arguments in product(*lists)]


BF16, NARROW, PACKED = torch.bfloat16, ("fp8", "block fp8"), ("nvfp4", "int4 128")
# What small cards have the least room for.
TIGHTEST = [
    partial(call_gemm_tilings, "plain", 1024, (3, 24)),
    partial(call_attention, 128, 4, drafts=False),
]
EACH_KERNEL = [
    *TIGHTEST,
    partial(call_each_kernel, BF16, 128, None),
    *calls(call_each_kernel, [BF16], (128, 256), [4096]),
    *calls(call_latent_kernels, (BF16, FP8)),
    partial(call_lone_token_kernels, 128),
    call_other_activations_and_rotations,
    call_mxfp4_kernels,
    call_packed_kernels,
    call_dispatch_kernels,
    partial(call_lora_kernels, 64, (512, 1024), SWIGLU),
    partial(call_lora_kernels, 640, (512, 640, 768), None),
    call_packed_attention,
    partial(call_sparse_kernels, BF16, [(0, 40)]),
    partial(call_sparse_kernels, FP8, [(0, 1)]),
    partial(call_recurrent_kernels, False, 2, 80, 1, 128),
    partial(call_recurrent_kernels, True, 2, 128, 1, 128),
    *calls(call_expert_kernels, ("plain", *NARROW, "nvfp4"), (1, 512)),
    call_kernels_without_fp8,
]
EACH_TILING = [
    *EACH_KERNEL,
    *calls(call_gemm_tilings, ("plain", *NARROW, "fp8 weights", *PACKED), (1024, 8320)),
    *calls(call_expert_tilings, ("plain", *NARROW, "fp8 weights", *PACKED, "mxfp4")),
    *calls(call_attention, (64, 96, 128, 256, 512), [8], [BF16], (None, FP8)),
    *calls(call_attention, (128, 256), [16]),
    call_block_diagonal_tilings,
    *calls(call_lone_token_kernels, (64, 256, 512)),
    partial(call_attention, 128, 4, torch.float32),
    partial(call_sparse_kernels, BF16, [(0, 1)]),
    partial(call_sparse_kernels, FP8, [(0, 40)]),
]


def main(name, cases):
    card, run, seen = CARDS[name], triton.JITFunction.run, set()

    def compile_only(kernel, *arguments, warmup, **options):
        if cases == "EACH_KERNEL" and kernel.fn in seen and case not in TIGHTEST:
            return NOTHING
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        if card.capability < FP8_SINCE and any(each.dtype == FP8 for each in tensors):
            print(kernel.__name__, "refused")  # as `check_capability` refuses all that uses FP8
            return NOTHING
        compiled = run(kernel, *arguments, warmup=True, **options)
        if not warmup:
            seen.add(kernel.fn)
            needs = compiled.metadata
            fits = needs.shared <= card.shared_memory and (needs.tmem_size or 0) <= 512
            print(compiled.name, "fits" if fits else "overflows", needs.shared, flush=True)
        return compiled

    triton.JITFunction.run = compile_only
    hardware.card_of = lambda device: card
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(name.removeprefix("sm_")), 32),
    )
    triton.runtime.driver.set_active(driver)
    for case in globals()[cases]:
        print("#", getattr(case, "func", case).__name__, *getattr(case, "args", ()))
        case()


if __name__ == "__main__":
    main(*sys.argv[1:])
