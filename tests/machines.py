"""Machines that we do not have, described."""

from dataclasses import replace

from te_conformance.machine.description import Gpu, Machine, TeInstall

TE = TeInstall("2.19.0.dev0+abc")
TOO_OLD = replace(TE, fp8_refusal="Device compute capability 8.9 or higher required")
NO_DRIVER = Machine(cpu="some CPU", python="3.12.3", torch="2.7.0a0+79aa17489c.nv25.4")


def _with(name, capability, gib, sms, te=TE):
    gpu = Gpu(name, capability, int(gib * 2**30), sms, uuid="0000")
    return replace(NO_DRIVER, gpu=gpu, gpu_count=1, driver="580.1", cuda="12.9", te=te)


H100 = _with("NVIDIA H100 80GB HBM3", (9, 0), 79.2, 132)
MACHINES = {
    "no driver": NO_DRIVER,
    "no driver, TE": replace(NO_DRIVER, te=TE),
    "no CPU GEMM": replace(NO_DRIVER, cpu_emulates_fp8=False),
    "simulated": replace(NO_DRIVER, te=replace(TE, simulated=True)),
    "V100": _with("Tesla V100-SXM2-16GB", (7, 0), 15.8, 80, TOO_OLD),
    "A100": _with("NVIDIA A100-SXM4-80GB", (8, 0), 79.2, 108, TOO_OLD),
    "L4": _with("NVIDIA L4", (8, 9), 22, 58),
    "L4, old cuBLAS": _with("NVIDIA L4", (8, 9), 22, 58, replace(TE, fp8_refusal="old CublasLt")),
    "H100": H100,
    "H100 PCIe": _with("NVIDIA H100 PCIe", (9, 0), 79.2, 114),
    "H100 NVL": _with("NVIDIA H100 NVL", (9, 0), 93.1, 132),
    "MIG": _with("NVIDIA H100 80GB HBM3 MIG 1g.10gb", (9, 0), 9.5, 16),
    "B200": _with("NVIDIA B200", (10, 0), 178, 148),
    "RTX 5090": _with("NVIDIA GeForce RTX 5090", (12, 0), 31.4, 170),
    "an A100 called H100": _with("NVIDIA H100", (8, 0), 79.2, 108, TOO_OLD),
    "TE absent": replace(H100, te=TeInstall()),
    "TE broken": replace(H100, te=TeInstall(import_error="ImportError: undefined symbol: _ZN3c10")),
}


def pretend(name, device="cpu"):
    """Makes this pytest run believe in a described machine. Every target is the `torch` one."""
    import torch

    from te_conformance.machine import detection
    from te_conformance.plugin import session
    from te_conformance.targets import registry
    from te_conformance.targets.scaled_mm import TorchTarget

    def create(target, machine):
        return type("Described", (TorchTarget,), {"name": target})(torch.device(device))

    detection._launch_a_kernel = lambda: None
    session.describe_machine, registry.create = lambda *args: MACHINES[name], create
