"""A machine as plain data, so that any machine can be described in a test."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    memory: int
    """In bytes."""
    multiprocessors: int
    uuid: str
    exclusive: bool = False
    """Whether it is in exclusive-process mode, where no second process can open it."""
    simulated: bool = False
    """Whether the GPU is simulated on the CPU, as in the suite's own CI."""


@dataclass(frozen=True)
class TeInstall:
    version: str | None = None
    """None if TE is missing or fails to import."""
    import_error: str | None = None
    fp8_refusal: str | None = None
    """TE's own reason for offering no FP8 on this GPU."""
    recipe_refusals: dict[str, str] = field(default_factory=dict)
    """The same for each block recipe."""
    simulated: bool = False
    """Whether TE's compiled extension is replaced by a CPU simulation."""


@dataclass(frozen=True)
class Machine:
    cpu: str
    python: str
    torch: str
    gpu: Gpu | None = None
    """The GPU under test."""
    gpu_count: int = 0
    unusable_gpu: str | None = None
    """Why torch cannot use a GPU that is there."""
    cpu_emulates_fp8: bool = True
    driver: str | None = None
    cuda: str | None = None
    te: TeInstall = field(default_factory=TeInstall)
    torchao: str | None = None
    flags: dict[str, str] = field(default_factory=dict)
    """Settings that change arithmetic or speed."""

    @property
    def simulated(self) -> bool:
        return self.te.simulated or bool(self.gpu and self.gpu.simulated)

    @property
    def te_capability(self) -> tuple[int, int] | None:
        """Simulated TE behaves as on Hopper if it has no card."""
        return self.gpu.capability if self.gpu else (9, 0) if self.te.simulated else None

    @property
    def device(self) -> str:
        return (
            "simulated " * self.gpu.simulated + self.gpu.name if self.gpu else f"CPU ({self.cpu})"
        )

    @property
    def model(self) -> str:
        """The hardware key for baselines. Includes the SM count, which differs for MIG slices."""
        name = f"{self.device} {self.gpu.multiprocessors}sm" if self.gpu else f"cpu {self.cpu}"
        return "-".join(re.findall(r"[a-z0-9]+", name.lower()))

    @property
    def stack(self) -> dict[str, str]:
        versions = {
            "driver": self.driver,
            "CUDA": self.cuda,
            "torch": self.torch,
            "TE": self.te.version,
            "Python": self.python,
        }
        optional = {"torchao": self.torchao} if self.torchao else {}
        return {name: version or "none" for name, version in versions.items()} | optional
