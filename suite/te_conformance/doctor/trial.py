"""The doctor's child process: imports and smoke-tests torch and TE, printing JSON lines.

Each step is announced first, so that a crash or a hang can be attributed to it.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from te_conformance.doctor import installation
from te_conformance.doctor.findings import Finding
from te_conformance.machine import capabilities, compilers, nvml
from te_conformance.machine.description import Machine
from te_conformance.machine.install_failures import cuda_mismatch, likely_cause

if TYPE_CHECKING:
    from te_conformance.targets.base import Target

MARK = "te-conformance doctor: "


def main() -> None:
    with _step("the installation"):
        for finding in installation.examine():
            _say(finding)
    machine = None
    with _step("torch", advice="reinstall torch; in an NGC image, go back to the one it ships"):
        machine = _torch()
    if machine is None:
        return
    with _step("Transformer Engine"):
        machine = _te(machine)
    _compilers(machine)
    from te_conformance.targets import registry

    for name in ("torch", "te"):
        if not registry.why_unavailable(name, machine):
            with _step(f"{name} target"):
                _try(registry.create(name, machine), machine)
    with _step("libraries"):
        _libraries()


def _say(finding: Finding) -> None:
    print(f"\n{MARK}{json.dumps(asdict(finding))}", flush=True)


@contextmanager
def _step(subject: str, advice: str = "") -> Iterator[None]:
    print(f"\n{MARK}{json.dumps({'starting': subject})}", flush=True)
    try:
        yield
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        _say(Finding(subject, "broken", text, advice or likely_cause(text)))


def _torch() -> Machine:
    from te_conformance.machine import detection

    machine = detection.detect()
    build = f"for CUDA {machine.cuda}" if machine.cuda else "without CUDA"
    _say(Finding("torch", "ok", f"{machine.torch}, built {build}"))
    newest, gpu = nvml.driver_cuda(), machine.gpu
    if machine.unusable_gpu:
        advice = "install a torch built for this GPU and driver, and check CUDA_VISIBLE_DEVICES"
        # CUDA minor version compatibility: only the major version matters.
        if newest and machine.cuda and _major(machine.cuda) > _major(newest):
            advice = (
                f"the driver is for CUDA {newest} and torch for {machine.cuda}: upgrade the driver"
            )
        _say(Finding("GPU", "broken", machine.unusable_gpu, advice))
    elif why := capabilities.WHY_NOT["fp8"](machine):
        _say(Finding("GPU", "note", why, "FP8 needs an Ada, Hopper or Blackwell GPU"))
    elif gpu:
        _say(
            Finding(
                "GPU", "ok", f"{gpu.name}, compute capability {capabilities.dotted(gpu.capability)}"
            )
        )
    return machine


def _major(version: str) -> int:
    return capabilities.release(version)[0]


def _te(machine: Machine) -> Machine:
    from dataclasses import replace

    from te_conformance.targets import te

    machine = replace(machine, te=te.probe(has_gpu=machine.gpu is not None))
    subject, error = "Transformer Engine", machine.te.import_error
    core = installation.core_cuda()
    mismatch = cuda_mismatch(core, machine.cuda)
    if error:
        _say(Finding(subject, "broken", error, likely_cause(error, machine.cuda, core)))
    elif machine.te.version is None:
        advice = "pip install --no-build-isolation 'transformer-engine[pytorch]'"
        _say(Finding(subject, "note", "not installed", advice))
    else:
        _say(Finding(subject, "ok", machine.te.version + " (simulated)" * machine.te.simulated))
    if mismatch:  # It may still work if both CUDA versions are installed.
        detail = f"transformer-engine-cu{core}, beside a torch for CUDA {machine.cuda}"
        _say(Finding("TE's CUDA", "broken" if error else "note", detail, mismatch))
    if (
        os.getenv("NVTE_DISABLE_NVRTC") == "1"
        and machine.te.version
        and capabilities.release(machine.te.version) >= te.NORMS_NEED_NVRTC
    ):
        detail = "it is set, and a default build of this TE has no norms without NVRTC"
        _say(Finding("NVTE_DISABLE_NVRTC", "note", detail, "unset it"))
    for notice in capabilities.notices(machine):
        _say(Finding("versions", "note", notice))
    return machine


def _compilers(machine: Machine) -> None:
    """TE's GELU and dropout use torch.compile, which on a GPU needs Triton and a C compiler."""
    needed = machine.gpu and machine.te.version and os.getenv("NVTE_TORCH_COMPILE") != "0"
    trials = {"C compiler": compilers.try_c}
    if machine.gpu:
        trials |= {"Triton": compilers.try_triton, "torch.compile": compilers.try_inductor}
    for subject, attempt in trials.items():
        with _step(subject):
            try:
                _say(Finding(subject, "ok", attempt()))
            except Exception as error:
                text = f"{type(error).__name__}: {error}"
                advice = likely_cause(text)
                if needed:
                    advice += "; until then, NVTE_TORCH_COMPILE=0 keeps TE from torch.compile"
                _say(Finding(subject, "broken" if needed else "note", text, advice))


def _try(target: "Target", machine: Machine) -> None:
    """Runs each module and recipe: libraries load and kernels compile only at the first call."""
    import torch

    from te_conformance import spec
    from te_conformance.workloads.modules.problems import Data, draw

    trials: dict[str, tuple[Any, spec.Precision]] = {
        "attention": (spec.Attention(2, 2, 64), spec.FP16),
        "LayerNorm": (spec.Norm(256), spec.FP16),
        "RMSNorm": (spec.Norm(256, "RMSNorm"), spec.FP16),
        # Without FP8, TE compiles its bias and GELU.
        "LayerNormMLP": (spec.LayerNormMLP(128, 256), spec.FP16),
    }
    for precision in (spec.DELAYED, spec.CURRENT, *spec.IN_BLOCKS):
        assert precision.recipe
        trials[precision.recipe.scaling] = (spec.Linear(128, 128), precision)
    for name, (module, precision) in trials.items():
        subject = f"{target.name}: {name}"
        needs = {target.name, name} | ({"quantized"} if precision.recipe else set())
        lacking = precision.recipe and name not in target.recipes and "this release lacks it"
        if why := capabilities.skip_reason(machine, needs) or lacking:
            _say(Finding(subject, "note", str(why)))
            continue
        with _step(subject):
            target.reset()
            torch.manual_seed(0)
            problem = draw(module, precision.dtype, (64, 2), Data(), seed=0)
            got = problem.run_after_warmup(target, precision.recipe)
            wrong = [measure for measure in problem.judge(got, precision) if not measure.passed]
            if wrong:
                _say(Finding(subject, "broken", str(wrong[0]), "run `te-conformance run -m fp8`"))
            else:
                emulated = name in target.emulated or capabilities.WHY_NOT["gpu"](machine)
                _say(Finding(subject, "ok", "works, emulated" if emulated else "works"))


def _libraries() -> None:
    """Reports the CUDA libraries actually loaded, which may differ from the installed ones."""
    maps = Path("/proc/self/maps")
    loaded = set(re.findall(r"/\S+/lib\S+\.so\S*", maps.read_text())) if maps.exists() else set()
    for name, stem in (
        ("cuBLAS", "libcublas"),
        ("cuDNN", "libcudnn"),
        ("CUDA runtime", "libcudart"),
    ):
        paths = [Path(path) for path in sorted(loaded) if Path(path).name.startswith(stem)]
        detail = ", ".join(str(path) for path in paths if name != "cuDNN" or "_" not in path.name)
        if name == "cuDNN" and paths:
            detail = f"{sys.modules['torch'].backends.cudnn.version()}, {detail}"
        folders = {str(path.parent) for path in paths}
        if len(folders) > 1:
            advice = "two installations are mixed; if a call above failed, hide one from the loader"
            _say(Finding(name, "note", f"loaded from {' and '.join(sorted(folders))}", advice))
        elif paths:
            _say(Finding(name, "ok", detail))


if __name__ == "__main__":
    main()
