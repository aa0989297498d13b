"""A replay hands TE no pickle that could run code. It needs ci/te-on-cpu, on any release."""

import io
import os
import pickle
from importlib import import_module

import pytest
import torch

from te_conformance.spec import DELAYED, Linear
from te_conformance.spec.models import Sized
from te_conformance.targets import te
from te_conformance.workloads.recording import recorder, replayer

pytestmark = pytest.mark.skipif(
    not te.probe(has_gpu=False).simulated, reason="TE does not run here: use ci/te-on-cpu"
)
LAYER = Sized(Linear(32, 32), 32, DELAYED)


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def in_a_storage(content):
    torch.save(content, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    return Calls(torch.storage._load_from_bytes, file.getvalue())


def recipes():
    return import_module("transformer_engine.common.recipe")


ALTERED = {
    "it names posix.mkdir": lambda made: pickle.dumps(Calls(os.mkdir, made)),
    "bytes that are not a tensor's": lambda made: pickle.dumps(in_a_storage(Calls(os.mkdir, made))),
    "reads the attribute 'mro'": lambda _: pickle.dumps(Calls(getattr, recipes().Format, "mro")),
    "a function as a value": lambda _: pickle.dumps({"a": [torch.storage._load_from_bytes]}),
    r"it names \S+recipe.dataclass": lambda _: b"ctransformer_engine.common.recipe\ndataclass\n.",
    r"recipe.os.mkdir": lambda _: b"\x80\x04ctransformer_engine.common.recipe\nos.mkdir\n.",
}


@pytest.fixture
def target(monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
    return te.TeTarget(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def test_what_te_stores_replays(target):
    assert replayer.replay(target, LAYER, recorder.record(target, LAYER, 0)).summary.outcome == (
        "identical"
    )


@pytest.mark.parametrize("cause", ALTERED)
def test_an_altered_state_is_refused_by_name_and_never_run(target, tmp_path, cause):
    recorded, content = recorder.record(target, LAYER, 0), ALTERED[cause](str(tmp_path / "made"))
    recorded["model"]["_extra_state"] = torch.tensor(list(content), dtype=torch.uint8)
    with pytest.raises(replayer.DoesNotLoad, match=f"_extra_state: .*{cause}"):
        replayer.replay(target, LAYER, recorded)
    assert os.listdir(tmp_path) == []
