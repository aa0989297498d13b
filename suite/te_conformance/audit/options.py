"""The precisions that a layer can use, whatever the error budget."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from te_conformance.audit.findings import TINY
from te_conformance.audit.watching import Record
from te_conformance.spec import PrecisionName

STEADY = 2.0  # Largest amax ratio between batches at which delayed scaling is chosen.
FP16_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Options:
    precisions: list[PrecisionName]
    """Those below FP32, the cheapest last."""
    usual: PrecisionName
    """What a rule of thumb would give the layer. It need not be among `precisions`."""
    note: str = ""


def of(
    records: Sequence[Record],
    finer: Mapping[PrecisionName, Sequence[Record]],
    fp8: PrecisionName,
    refusal: Callable[[PrecisionName], str | None],
) -> Options:
    """For layers that share a precision. `finer` holds their records under finer recipes."""
    amaxes = [(op, [r.amax for r in rs]) for x in records for op, rs in x.readings.items()]
    # FP16 has no scale. Under this amax, it keeps fewer bits of a value than BF16 does.
    fits_fp16 = all(TINY * 2**8 <= a <= FP16_MAX or not a for _, v in amaxes for a in v)
    wide: list[PrecisionName] = ["fp16", "bf16"] if fits_fp16 and not refusal("fp16") else ["bf16"]
    note = ""
    if fp8 == "fp8_delayed":
        moving = (f"the {op}'s amax varies" for op, v in amaxes if max(v) > STEADY * min(v))
        if problem := refusal(fp8) or _backward(records, "tiny gradient") or next(moving, None):
            fp8, note = "fp8_current", f"not delayed scaling: {problem}"
    if problem := refusal(fp8):
        return Options(wide, "bf16", f"not FP8: {problem}")
    if any(finding.kind == "outliers" for record in records for finding in record.findings):
        wide += [p for p, seen in finer.items() if not (refusal(p) or _loses_gradient(seen))]
    if problem := _loses_gradient(records):
        return Options(wide, fp8, f"not {'FP8' if wide[-1] == 'bf16' else fp8}: {problem}")
    return Options([*wide, fp8], fp8, note)


def _loses_gradient(records: Sequence[Record]) -> str | None:
    """Checked for each layer, because the norm of all gradients can hide the loss of one."""
    return _backward(records, "outliers") or _backward(records, "not finite")


def _backward(records: Sequence[Record], kind: str) -> str | None:
    findings = (finding for record in records for finding in record.findings)
    return next(
        (f.without_step for f in findings if f.kind == kind and "gradient" in f.operand), None
    )
