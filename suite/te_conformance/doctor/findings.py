"""What the doctor reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "note", "broken"]
    detail: str
    advice: str = ""
