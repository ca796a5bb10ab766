"""Compile every kernel for a GPU that need not be here, at the flagship's sizes, and launch none.

Triton's interpreter accepts code that its compiler does not. usage: python -m tests.kernels.compile_for CAPABILITY
With CAPABILITY:HEAD_DIM... it compiles only fp32 attention, and only as far as its need of shared memory is known.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from draftline.kernels import (
    adamw,
    backend,
    delta,
    delta_gates,
    gates,
    grouped_matmul,
    linear,
    muon_update,
    norm,
    rope,
    routing,
    rows,
    softmax,
    span_attention,
    swiglu,
    swiglu_matmul,
    symmetric,
    tiles,
)
from draftline.kernels.block_attention import Spans
from draftline.kernels.convolution import convolve, convolve_backward

SHARED_MEMORY = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # KiB that one program may have
RUN = triton.JITFunction.run


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def call_all(fp8):
    hidden, weight, heads, labels = zeros(16, 5120), zeros(5120), zeros(16, 48, 128), zeros(16, dtype=torch.int64)
    rotation, flat = rope.Rotation(*zeros(2, 16, 64).float()), zeros(4096).float()
    if fp8:
        rows.transpose(*rows.quantise(hidden))
    linear.accumulate(flat, weight[:4096])
    norm.add_norm(hidden, hidden, weight, 1e-6, fp8)
    norm.norm_backward(hidden, hidden, weight, 1e-6, weight.float(), hidden, fp8)
    swiglu.swiglu(zeros(16, 34816), fp8)
    swiglu.swiglu_backward(zeros(16, 17408), zeros(16, 34816), fp8)
    base, taps = zeros(2, 5120), zeros(16, 2, 320)
    convolve(hidden, base, taps, 16, fp8)
    convolve_backward(hidden, hidden, base, taps, 16, base.float(), taps, fp8)
    gates.gated(heads, heads, weight[:128], 1e-6, fp8)
    softmax.cross_entropy(zeros(16, 248320), labels, 248320, fp8)
    softmax.distil(zeros(16, 248320), zeros(16, 248320), labels, 248320, fp8, lk=True)
    softmax.token_probs(zeros(16, 248320), labels, 248320)
    rope.norm_rope(heads, weight[:128], 1e-6, rotation)
    rope.norm_rope_backward(heads, heads, weight[:128], 1e-6, rotation, flat[:128], heads)
    delta.convolve(heads, heads[:4], labels, unit=True)
    adamw.adamw(flat, flat, flat, flat, weight[:4096], adamw.Update(0.1, 0.1, 0.9, 0.9, 1, 1.0))
    adamw.sum_squares(flat)
    attend = span_attention.SpanAttention(Spans(*zeros(4, 1, 16, dtype=torch.int32)), 32)
    attend(zeros(16, 24, 256), *zeros(2, 32, 4, 256))
    attend(zeros(16, 8, 64), *zeros(2, 32, 4, 64))
    attend(zeros(16, 32, 128).requires_grad_(), *zeros(2, 32, 8, 128)).sum().backward()


def call_delta_rule():
    keys, values, per_head = zeros(16, 16, 128), zeros(16, 48, 128), zeros(16, 48).float()
    bounds = torch.tensor([0, 8, 16])
    delta.delta_rule(keys, keys, values, per_head, per_head, delta.Bounds(bounds, bounds))
    weights = delta_gates.GateWeights(zeros(5120).float(), zeros(96, 5120), per_head[0], per_head[0])
    delta_gates.delta_gates(zeros(16, 5120), weights, 1e-6)


def call_muon():
    """The matrices are thin, since PyTorch's matmuls do run."""
    matrices = zeros(1, 1, 16, 64).float()
    muon_update.muon(muon_update.Stack(matrices, matrices, matrices, matrices.bfloat16()), torch.zeros(3), 0.9)
    large = zeros(1, 2048, 16).half()
    symmetric.symmetric_matmul(large, large, alpha=1.0)


def call_swiglu_matmul():
    weight = rows.empty_rows(zeros(34816), 5120, fp8=True)
    if swiglu_matmul.fuses_swiglu(weight):
        swiglu_matmul.swiglu_matmul(rows.empty_rows(zeros(16), 5120, fp8=True), weight)


def call_experts(fp8):
    """At the sizes of Qwen3-30B-A3B, with a shared expert too."""
    hidden = zeros(16, 2048)
    routing.choose_experts(zeros(16, 128), 8, renormalise=True)
    indices = zeros(16, 8, dtype=torch.int32)
    routed = routing.group_by_expert(routing.Choices(indices, indices.float(), indices, indices[0]))
    gate_up = rows.empty_rows(zeros(1536), 2048, fp8)
    down = rows.empty_rows(zeros(2048), 768, fp8)
    activated = grouped_matmul.grouped_gate_up(rows.empty_rows(hidden, 2048, fp8), gate_up, 768, routed, hidden.dtype)
    outputs = grouped_matmul.grouped_down(rows.empty_rows(activated, 768, fp8), down, 2048, routed, hidden.dtype)
    routing.combine(outputs, routed, hidden, zeros(16, 1))


def pretend_to_have(capability):
    """From now on, a launch only compiles for that GPU, checks that the kernel fits, and prints its name."""
    target = GPUTarget("cuda", capability, 32)
    room = SHARED_MEMORY[capability] << 10
    driver = SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, *arguments, warmup, **options):
        shared = RUN(kernel, *arguments, warmup=True, **options).metadata.shared
        assert shared <= room, f"{kernel.__name__} needs {shared} bytes, and capability {capability} has {room}"
        print(kernel.__name__)

    triton.JITFunction.run = compile_only
    tiles.describe_gpu = lambda device: tiles.Gpu(132, room, is_hopper=capability == 90)
    span_attention._tilings.cache_clear()
    backend.DEVICES.add("cpu")


def skip_code_generation():
    """Unrolled fp32 matmuls take LLVM and ptxas most of a minute, and shared memory is allocated before either."""
    from triton.backends.nvidia import compiler

    def make_ptx(self, source, metadata, *options):
        metadata["name"] = "unused"
        return ""

    compiler.llvm.optimize_module = lambda *arguments, **options: None
    compiler.CUDABackend.make_ptx = make_ptx
    compiler.CUDABackend.make_cubin = lambda *arguments: b""


def call_fp32_attention(head_dim):
    attend = span_attention.SpanAttention(Spans(*zeros(4, 1, 16, dtype=torch.int32)), 32)
    attend(zeros(16, 32, head_dim).float().requires_grad_(), *zeros(2, 32, 8, head_dim).float()).sum().backward()


def main(arguments):
    if ":" not in arguments[0]:
        capability = int(arguments[0])
        pretend_to_have(capability)
        call_all(fp8=capability >= 89)
        call_experts(fp8=capability >= 89)
        call_delta_rule()
        call_muon()
        call_swiglu_matmul()
        return
    skip_code_generation()
    for argument in arguments:
        capability, head_dim = map(int, argument.split(":"))
        pretend_to_have(capability)
        call_fp32_attention(head_dim)


if __name__ == "__main__":
    main(sys.argv[1:])
