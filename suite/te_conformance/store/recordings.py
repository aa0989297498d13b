"""A recording: one zip file, with an index and a safetensors file for each case."""

import dataclasses
import tempfile
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, TypeAdapter, model_validator

from te_conformance.spec import Precision, TransformerLayer
from te_conformance.spec.models import LayerSpec, Sized
from te_conformance.store import files
from te_conformance.store.fields import Count, Text
from te_conformance.store.files import BadFile, Strict
from te_conformance.store.results import Setting

FORMAT: Literal["te-conformance recording"] = "te-conformance recording"
FILE, INDEX = "recording.zip", "index.json"
MAX_BYTES = 2**32
# A replay that differs computes a float64 reference, which takes about 32 bytes for each weight.
MOST_WEIGHTS, MOST_TOKENS = 2**27, 256

_MODULES = {kind.__name__: kind for kind in (*get_args(LayerSpec), TransformerLayer)}


class RecordedLayer(Strict):
    """One layer on one target. It describes itself, so that a replay needs no `--model`."""

    target: Text
    name: Text
    module: Text
    arguments: dict[Text, Any]
    tokens: Annotated[Count, Field(le=MOST_TOKENS)]
    precision: Precision

    @staticmethod
    def of(target: str, layer: Sized) -> "RecordedLayer":
        return RecordedLayer(
            target=target,
            name=layer.name,
            module=type(layer.spec).__name__,
            arguments=dataclasses.asdict(layer.spec),
            tokens=layer.tokens,
            precision=layer.precision,
        )

    @model_validator(mode="after")
    def _is_a_layer(self) -> "RecordedLayer":
        if self.module not in _MODULES:
            raise ValueError(f"unknown module {self.module!r}")
        if self.layer.groups > MOST_TOKENS or self.layer.weights > MOST_WEIGHTS:
            raise ValueError(f"{self.name} is larger than a recorded layer may be")
        return self

    @property
    def layer(self) -> Sized:
        spec = _ADAPTERS[self.module].validate_python(self.arguments)
        return Sized(spec, self.tokens, self.precision, self.name)

    @property
    def member(self) -> str:
        return member(self.target, self.layer)


_ADAPTERS = {name: TypeAdapter[Any](kind) for name, kind in _MODULES.items()}


class Index(Strict):
    format: Literal["te-conformance recording"]
    version: Literal[1]
    setting: Setting
    cases: Annotated[list[RecordedLayer], Field(min_length=1)]


def member(target: str, layer: Sized | str) -> str:
    return f"{target}-{layer}.safetensors"


def load(folder: Path) -> Index:
    """Also verifies that every case is there, with its checksum."""
    with _opened(folder) as archive:
        if INDEX not in archive.namelist():
            raise BadFile(folder / FILE, f"it is not a recording: it has no {INDEX}")
        if archive.getinfo(INDEX).file_size > files.MAX_BYTES:
            raise BadFile(folder / FILE, f"its {INDEX} is too large")
        index = files.parsed(folder / FILE, archive.read(INDEX), Index)
        for name in {case.member for case in index.cases} - set(archive.namelist()):
            raise BadFile(folder / FILE, f"it lacks {name}")
        if altered := archive.testzip():
            raise BadFile(folder / FILE, f"it was altered: {altered} fails its checksum")
    return index


def read(folder: Path, name: str) -> bytes:
    with _opened(folder) as archive:
        return archive.read(name)


def prepare(folder: Path) -> None:
    """No recording is replaced, since the stack that made it may be gone."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadFile(folder, error.strerror) from error
    if (folder / FILE).exists():
        raise BadFile(folder, f"it holds a recording; remove its {FILE} or name another folder")


def stage(scratch: Path, case: RecordedLayer, content: bytes) -> None:
    (scratch / case.member).write_bytes(content)
    files.write(scratch / f"{case.member}.json", case)


def staged(scratch: Path) -> list[RecordedLayer]:
    return [
        RecordedLayer.model_validate_json(path.read_bytes())
        for path in sorted(scratch.glob("*.json"))
    ]


def write(folder: Path, setting: Setting, scratch: Path) -> int:
    """Makes a recording of the staged cases, atomically, and returns its size."""
    index = Index(format=FORMAT, version=1, setting=setting, cases=staged(scratch))
    own = folder / f"run-{uuid.uuid4().hex[:8]}"  # Where it stays if another run takes the name.
    try:
        own.mkdir()
        with files.replacing(own / FILE) as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(INDEX, index.model_dump_json(indent=2))
                for case in index.cases:
                    archive.write(scratch / case.member, case.member)
            size = file.tell()
            _refuse_beyond_the_limit(folder, size)
        (folder / FILE).touch(exist_ok=False)
        (own / FILE).replace(folder / FILE)
    except FileExistsError:
        cause = f"another run has recorded there meanwhile, so this one's recording is in {own}"
        raise BadFile(folder / FILE, cause) from None
    except OSError as error:
        raise BadFile(folder / FILE, error.strerror) from error
    finally:
        with suppress(OSError):
            own.rmdir()
    return size


@contextmanager
def _opened(folder: Path) -> Iterator[zipfile.ZipFile]:
    path = folder / FILE
    try:
        if not path.is_file():
            raise BadFile(path, "there is no such file; --record=DIR makes one")
        _refuse_beyond_the_limit(folder, path.stat().st_size)
        with zipfile.ZipFile(path) as archive:
            _refuse_beyond_the_limit(folder, sum(item.file_size for item in archive.infolist()))
            yield archive
    except OSError as error:
        raise BadFile(path, error.strerror or error) from error
    except BadFile:
        raise
    except Exception as error:  # Each damaged field of a zip file raises another type.
        raise BadFile(path, f"it is cut, altered or not a recording: {error}") from error


def _refuse_beyond_the_limit(folder: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise BadFile(folder / FILE, f"it is larger than the limit of {MAX_BYTES // 2**30} GiB")
