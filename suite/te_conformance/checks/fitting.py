"""Skips a user's layer that this device or this TE cannot run."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest
import torch

from te_conformance.spec.models import Sized
from te_conformance.targets.base import Configurable, Target


@contextmanager
def if_it_runs(target: Target, layer: Sized) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        pytest.skip(f"{layer.name} is too big for this device's free memory")
    except Exception as error:
        if isinstance(target, Configurable) and target.is_refusal(error):
            pytest.skip(f"TE refuses {layer.name}: {error}")
        raise
