"""How the simulated card behaves. test_simulated_gpu.py runs this file on a simulated B200."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F

from simulated_gpu import devices
from te_conformance.machine import detection
from te_conformance.spec import DELAYED
from te_conformance.targets.scaled_mm import TorchTarget
from te_conformance.workloads.modules.network import SmallNetwork


def gpu(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def host(*shape):
    return torch.ones(shape)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize(
    ("make", "device"),
    [
        (lambda: gpu(2)[1:].data.view(1, 1) * 2, "cuda:0"),
        (lambda: gpu(2) * torch.tensor(2.0), "cuda:0"),
        (lambda: gpu(2)[torch.tensor([0])], "cuda:0"),
        (lambda: gpu(2).copy_(host(2)), "cuda:0"),
        (lambda: host(2).to(gpu(2)), "cuda:0"),
        (lambda: host(2).to("cuda:1"), "cuda:1"),
        (lambda: gpu(2).cpu(), "cpu"),
        (lambda: torch.zeros_like(gpu(2), device="cpu"), "cpu"),
        (lambda: copy.deepcopy(torch.nn.Linear(2, 2).cuda()).weight, "cuda:0"),
        (lambda: torch.load(saved(gpu(2))), "cuda:0"),
        (lambda: torch.load(saved(gpu(2)), map_location="cpu"), "cpu"),
        (lambda: torch.autograd.grad((x := gpu(2, requires_grad=True)).sum() * 2, x)[0], "cuda:0"),
    ],
)
def test_tensors_know_their_device(make, device):
    assert make().device == torch.device(device)


class AddsAHostTensorInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient + host(2)


@pytest.mark.parametrize(
    "mix",
    [
        lambda: gpu(2) + host(2),
        lambda: gpu(2) + host(2).to("cuda:1"),
        lambda: host(2)[gpu(1, dtype=torch.long)],
        lambda: host().add_(gpu()),
        lambda: torch.stack([gpu(), host()]),
        lambda: F.linear(gpu(2, 2), weight=host(2, 2)),
        lambda: torch.randn(2, device="cuda", generator=torch.Generator()),
        lambda: torch.randn(2, generator=torch.Generator("cuda")),
        lambda: AddsAHostTensorInBackward.apply(gpu(2, requires_grad=True)).sum().backward(),
        lambda: devices.kernel(torch.neg)(host(2)),
        lambda: gpu(2).numpy(),
    ],
)
def test_mixing_devices_raises(mix):
    with pytest.raises((RuntimeError, TypeError), match=r"device|CUDA tensor"):
        mix()


def test_autocast_follows_cudas_lists():
    x, half = gpu(2, 2), gpu(2, 2, dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        assert (x @ x).dtype == F.linear(x, x).dtype == torch.bfloat16
        # The CPU's autocast leaves these three in BF16.
        in_fp32 = (half.softmax(-1), half.sum(), F.layer_norm(half, (2,)))
        assert {result.dtype for result in in_fp32} == {torch.float32}
        assert (host(2, 2) @ host(2, 2)).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert (x @ x).dtype == torch.float32


@pytest.mark.parametrize(
    ("k", "dtype", "options", "message"),
    [
        (24, torch.float8_e4m3fn, {}, "multiples of 16"),
        (32, torch.float8_e5m2, {}, "at most one operand is E5M2"),
        (32, torch.float8_e4m3fn, {"out_dtype": torch.float32, "bias": gpu(16)}, "no FP32 bias"),
    ],
)
def test_gemms_obey_cublas(k, dtype, options, message):
    a = gpu(16, k).to(dtype)
    with pytest.raises(RuntimeError, match=message):
        torch._scaled_mm(a, a.T, gpu(), gpu(), **options)


def test_memory_is_counted():
    before, x = torch.cuda.memory_allocated(), gpu(1000)
    assert torch.cuda.memory_allocated() - before == 4000
    del x
    assert torch.cuda.memory_allocated() == before


class LeavesAnErrorInBackward(AddsAHostTensorInBackward):
    @staticmethod
    def backward(ctx, gradient):
        devices.leave_error("invalid argument")
        raise RuntimeError("a kernel was refused")


def test_a_stale_error_of_either_thread_is_cleared_and_is_no_dead_gpu():
    devices.leave_error("invalid argument")
    assert detection.cuda_error() is None
    with pytest.raises(RuntimeError, match="refused"):
        LeavesAnErrorInBackward.apply(gpu(2, requires_grad=True)).sum().backward()
    assert detection.cuda_error() is None
    gpu(2, requires_grad=True).sum().backward()


def test_a_checkpoint_leaves_nothing_on_the_gpu_that_saved_it():
    theirs = SmallNetwork(TorchTarget(torch.device("cuda:1")), DELAYED, seed=0)
    theirs.step(0)
    ours = SmallNetwork(TorchTarget(torch.device("cuda:0")), DELAYED, seed=0)
    ours.load(theirs.save())
    assert torch.device("cuda:1") not in {tensor.device for tensor in ours.scales().values()}
