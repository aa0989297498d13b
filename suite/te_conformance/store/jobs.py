"""The settings of a training job that a model's config does not hold."""

from dataclasses import dataclass

VOCABULARY_MULTIPLE = 128
AS_MEGATRON = {"is_first_microbatch": True, "fuse_wgrad_accumulation": True}


@dataclass(frozen=True)
class Job:
    tp: int = 1
    ep: int = 1
    tokens: int = 8192
    recipe: str | None = "delayed"

    def share(self, count: int, what: str, option: str = "tp") -> int:
        ranks: int = getattr(self, option)
        if count % ranks:
            raise ValueError(f"--{option} {ranks} does not divide its {count} {what}")
        return count // ranks
