"""Detection, telemetry and the CUDA timer, on a pretended driver."""

import sys
from collections import deque
from types import SimpleNamespace

import pynvml
import pytest
import torch

import fake_nvml
from machines import MACHINES
from te_conformance.machine import detection, memory
from te_conformance.machine.telemetry import Card, watching
from te_conformance.targets import te
from te_conformance.timing import timer
from te_conformance.timing.peaks import dense_peak
from te_conformance.timing.verdict import HOST_SHARE


@pytest.fixture
def no_cuda(monkeypatch):
    def refuse():
        raise RuntimeError("No CUDA GPUs are available\nmore")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(detection, "_launch_a_kernel", refuse)


@pytest.mark.parametrize(
    ("nvml", "cuda", "problem"),
    [
        ({"Init": fake_nvml.error(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)}, "13.0", None),
        ({"Count": 0}, "13.0", None),
        ({"Count": 1}, None, "built without CUDA"),
        ({"Count": 1}, "13.0", "No CUDA GPUs are available (CUDA_VISIBLE_DEVICES is '9')"),
        ({"Init": fake_nvml.error(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)}, "13.0", "mismatch"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_noticed(monkeypatch, no_cuda, nvml, cuda, problem):
    fake_nvml.install(monkeypatch, **nvml)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "9")
    found = detection.detect().unusable_gpu
    assert problem in found if problem else found is None
    assert detection.detect(cpu_only=True).unusable_gpu is None


def test_a_te_that_raises_on_import_is_broken_not_absent(monkeypatch, tmp_path):
    (tmp_path / "transformer_engine").mkdir()
    (tmp_path / "transformer_engine/__init__.py").write_text("raise OSError('libnccl.so.2')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if "transformer_engine" in name]:
        monkeypatch.delitem(sys.modules, name)
    assert te.probe(has_gpu=False).import_error == "OSError: libnccl.so.2"


def watched(monkeypatch, **answers):
    def by_uuid(uuid):
        if uuid not in handles:
            raise fake_nvml.error(pynvml.NVML_ERROR_NOT_FOUND)
        return handles[uuid]

    handles = answers.pop("handles", {"GPU-abc": "card"})
    fake_nvml.install(monkeypatch, HandleByUUID=by_uuid, **answers)
    with watching(Card("abc")) as telemetry:
        pass
    return telemetry


def test_unsupported_queries_are_unknown(monkeypatch):
    telemetry = watched(monkeypatch)
    assert set(telemetry.summary().values()) == {"unknown"}
    assert telemetry.disturbance() is None


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ({"CurrentClocksEventReasons": 0x4, "ComputeRunningProcesses": ["host pid"]}, None),
        ({"CurrentClocksEventReasons": 0x24}, "software thermal slowdown"),
        ({"CurrentClocksEventReasons": 0x8}, "hardware slowdown"),
        ({"CurrentClocksThrottleReasons": 0x80}, "power brake"),
        ({"ComputeRunningProcesses": [1, 2]}, "shared with 1 other"),
        ({"ComputeRunningProcesses": [1, 2], "MigMode": [1, 1]}, None),
    ],
)
def test_disturbances(monkeypatch, answers, cause):
    found = watched(monkeypatch, **answers).disturbance()
    assert cause in found if cause else found is None


def test_a_mig_slice_asks_its_board_for_power_and_itself_for_processes(monkeypatch):
    telemetry = watched(
        monkeypatch,
        handles={"MIG-abc": "slice"},
        DeviceHandleFromMigDeviceHandle="board",
        EnforcedPowerLimit={"board": 700_000}.get,
        ComputeRunningProcesses={"slice": [1], "board": [1, 2, 3]}.get,
    )
    assert (telemetry.power_limit_w, telemetry.summary()["processes"]) == (700, 1)


@pytest.mark.parametrize(
    ("name", "mhz", "bits", "data_sheet"),
    [("H100", 1830, 8, 1979e12), ("A100", 1410, 16, 312e12), ("L4", 2040, 8, 242e12)],
)
def test_peaks_reproduce_the_data_sheets(name, mhz, bits, data_sheet):
    assert dense_peak(MACHINES[name].gpu, mhz, bits) == pytest.approx(data_sheet, rel=0.005)
    assert dense_peak(MACHINES[name].gpu, None, bits) is None


@pytest.mark.parametrize(("kernel", "rounds"), [(True, 50), (False, 30)])
def test_the_cuda_timer_reads_gpu_time_and_leaves_the_cache_flush_out(monkeypatch, kernel, rounds):
    gpu = SimpleNamespace(ms=0, finished=0, flushed=0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = gpu.ms

        def elapsed_time(self, end):
            assert end.at <= gpu.finished, "read before the GPU got there"
            return end.at - self.at

    def cache(size, **options):
        def zero_():
            gpu.ms += 100 * bool(size)
            gpu.flushed += bool(size)

        return SimpleNamespace(zero_=zero_)

    def call():
        gpu.ms += 2

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: setattr(gpu, "finished", gpu.ms))
    monkeypatch.setattr(torch, "empty", cache)
    timing = timer.measure(call, torch.device("cuda"), timer.Rounds(kernel=kernel))
    assert timing.samples == [0.002] * rounds
    assert timing.host is not None
    assert (gpu.flushed > rounds) == kernel


class LaunchQueue:
    """A GPU that runs launches in order, and a host that blocks while 1,000 of them wait."""

    def __init__(self, monkeypatch):
        self.host, self.ends = 0.0, deque([0.0], maxlen=1000)
        monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: self.host))
        monkeypatch.setattr(torch.cuda, "Event", self.event)
        monkeypatch.setattr(torch.cuda, "synchronize", self.synchronize)
        monkeypatch.setattr(torch, "empty", lambda *_, **__: SimpleNamespace(zero_=lambda: None))

    def launch(self, count, host_us, gpu_us):
        for _ in range(count):
            room_at = self.ends[0] if len(self.ends) == self.ends.maxlen else 0
            self.host = max(self.host + host_us / 1e6, room_at)
            self.ends.append(max(self.host, self.ends[-1]) + gpu_us / 1e6)

    def synchronize(self):
        self.host = max(self.host, self.ends[-1])

    def event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: (end.at - event.at) * 1000)
        event.record = lambda: setattr(event, "at", max(self.host, self.ends[-1]))
        return event


@pytest.mark.parametrize(
    ("layers", "forward_us", "backward_us", "host_bound"),
    [
        (2, 50, 50, False),
        (50, 50, 50, False),
        (50, 50, None, False),
        (50, 2, 50, False),
        (50, 2, 2, True),
        (50, 11, 11, True),
    ],
    ids=["short", "long", "no backward", "long backward", "small kernels", "nearly even"],
)
def test_waiting_for_room_in_the_launch_queue_is_not_host_time(
    monkeypatch, layers, forward_us, backward_us, host_bound
):
    """A layer launches 200 kernels each way, and the host takes 10 us for each."""
    queue = LaunchQueue(monkeypatch)

    class Layer(torch.nn.Module):
        def forward(self, x):
            queue.launch(200, 10, forward_us)
            y = x + 1
            if y.grad_fn:
                y.grad_fn.register_hook(lambda *_: queue.launch(200, 10, backward_us))
            return y

    model = torch.nn.Sequential(*(Layer() for _ in range(layers)))

    def call():
        y = model(torch.ones((), requires_grad=backward_us is not None))
        return y.backward() if y.grad_fn else y

    timing = timer.measure(call, torch.device("cuda"), timer.Rounds(warmup=1, timed=3))
    assert timing.host == pytest.approx(layers * (400 if backward_us else 200) * 10e-6)
    assert (timing.host >= HOST_SHARE * timing.samples[1]) == host_bound
    assert not torch.nn.modules.module._global_forward_hooks

    start = queue.host
    call()  # Simply clocking the host would call every long one bound by it.
    assert (queue.host - start >= HOST_SHARE * timing.samples[1]) == (layers == 50)


def test_cpu_memory_is_counted_to_the_byte():
    kept = []

    def run():
        kept.append(torch.empty(1000, dtype=torch.uint8))
        torch.empty(50_000, dtype=torch.uint8)

    assert memory.usage(run, torch.device("cpu")) == memory.Usage(peak=50_000, kept=1000)
