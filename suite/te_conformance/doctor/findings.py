"""What the doctor reports."""

from dataclasses import dataclass
from typing import Literal

from te_conformance.spec import RECIPES


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "note", "broken"]
    detail: str
    advice: str = ""

    @property
    def proves_fp8(self) -> bool:
        """Whether a recipe ran on tensor cores. Norms, attention and compilers work without FP8."""
        return self.detail == "works" and self.subject.partition(": ")[2] in RECIPES
