"""Baseline files: what loads, what is refused, and what saving keeps."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from support import ROOT, command
from te_conformance.store import baselines, files, upgrades
from te_conformance.store.files import BadFile

VERSION_1 = ROOT / "tests/data/example-device.json"
TEXT = VERSION_1.read_text()
[ENTRY] = baselines.load(VERSION_1).benchmarks.values()


@pytest.fixture
def path(tmp_path):
    return tmp_path / VERSION_1.name


def test_version_1_opens_whole():
    assert baselines.load(VERSION_1).model_dump(mode="json", exclude_unset=True) == json.loads(TEXT)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        json.dumps(dict(reversed(json.loads(TEXT).items()))).encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "key order"],
)
def test_a_resaved_file_loads(path, content):
    path.write_bytes(content)
    assert baselines.load(path) == baselines.load(VERSION_1)


DAMAGED = {
    "truncated": (TEXT[:200], "cannot be parsed"),
    "empty": ("", "cannot be parsed"),
    "conflict": ("<<<<<<< HEAD\n" + TEXT, "cannot be parsed"),
    "nested": ("[" * 100_000, "cannot be parsed"),
    "nan": (TEXT.replace('"median_ms": 2.0', '"median_ms": NaN'), "median_ms: .*finite"),
    "negative": (TEXT.replace("[1.0,", "[-1.0,"), "samples_ms > 0: .*greater than 0"),
    "newer": (TEXT.replace('"version": 1', '"version": 3, "new": 1'), "version 3.*upgrade"),
    "foreign": ('{"benchmarks": []}', "format: Field required"),
    "twice": (TEXT.replace('"seed": 1234', '"seed": 1, "seed": 2'), "'seed' appears twice"),
    "another card": (TEXT.replace('"example-device"', '"nvidia-l4"'), "measured on nvidia-l4"),
    "oversized": (" " * files.MAX_BYTES + TEXT, "larger than the limit of 16 MiB"),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_file_is_refused_and_left_alone(path, damage):
    content, cause = DAMAGED[damage]
    path.write_text(content)
    with pytest.raises(BadFile, match=f"{path.name}: .*{cause}"):
        baselines.save(path, "Example device", {"new": ENTRY}, extend=False)
    assert path.read_text() == content


def test_saving_replaces_extending_adds_and_both_keep_the_rest(path):
    baselines.save(path, "Example", {"a": ENTRY, "b": ENTRY}, extend=False)
    baselines.save(path, "Example", {"a": ENTRY, "b": ENTRY}, extend=True)
    baselines.save(path, "Example", {"b": ENTRY}, extend=False)
    assert {k: len(e.runs) for k, e in baselines.load(path).benchmarks.items()} == {"a": 2, "b": 1}
    assert '"samples_ms": [1.0, 2.0, 3.0]' in path.read_text()


def test_runs_on_another_stack_are_not_mixed_in(path):
    baselines.save(path, "Example", {"a": ENTRY}, extend=False)
    upgraded = ENTRY.conditions.model_copy(update={"stack": {"torch": "2.14.0"}})
    with pytest.raises(BadFile, match=r"torch 2\.13\.0 -> 2\.14\.0"):
        baselines.save(path, "", {"a": ENTRY.model_copy(update={"conditions": upgraded})}, True)


def saved_by(release):
    stack = ENTRY.conditions.stack | {baselines.SUITE: release}
    return ENTRY.model_copy(
        update={"conditions": ENTRY.conditions.model_copy(update={"stack": stack})}
    )


def test_a_newer_suite_extends_an_older_ones_entry(path):
    baselines.save(path, "Example", {"a": ENTRY}, extend=False)
    baselines.save(path, "Example", {"a": saved_by("0.2.0")}, extend=True)
    assert len(baselines.load(path).benchmarks["a"].runs) == 2


@pytest.mark.parametrize(
    ("key", "version", "entries", "newer"),
    [
        ("te/added-bf16", 1, {"a": ENTRY}, True),
        ("te/added-bf16", 1, {"a": ENTRY, "b": saved_by("0.2.0")}, True),
        ("te/added-bf16", 1, {"a": saved_by("0.2.0")}, False),
        ("te/added-bf16", 1, {}, False),
        ("te/old-bf16", 1, {"a": ENTRY}, False),
        ("a", 2, {"a": ENTRY}, True),
        ("a", 1, {"a": ENTRY}, False),
        ("a", 0, {"a": ENTRY}, False),
    ],
)
def test_which_workloads_are_newer_than_a_baseline(monkeypatch, key, version, entries, newer):
    monkeypatch.setitem(upgrades.ADDED_WORKLOADS, "*/added-*", "0.2.0")
    assert upgrades.is_newer(key, version, entries) == newer


def test_an_interrupted_save_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    path.write_text(TEXT)
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        baselines.save(path, "Example", {"new": ENTRY}, extend=False)
    assert path.read_text() == TEXT
    assert not list(path.parent.glob(".*"))


def test_concurrent_saves_lose_nothing(path):
    with ProcessPoolExecutor(4, get_context("spawn")) as pool:
        saves = [pool.submit(baselines.save, path, "", {str(i): ENTRY}, False) for i in range(60)]
    assert [save.result() for save in saves] == [None] * 60
    assert len(baselines.load(path).benchmarks) == 60


def test_the_site_comes_before_the_package(path, monkeypatch):
    monkeypatch.setattr(baselines, "SHIPPED_BASELINES", VERSION_1.parent)
    assert baselines.find("example-device", path.parent) == VERSION_1
    path.write_text(TEXT)
    assert baselines.find("example-device", path.parent) == path


def test_the_command_lists_and_shows(tmp_path):
    (tmp_path / "baselines").mkdir()
    (tmp_path / "baselines/example-device.json").write_text(TEXT)
    (tmp_path / "baselines/damaged.json").write_text("{")
    listed = command(tmp_path, "baselines")
    assert (listed.status, "example-device  1" in listed.output) == (1, True)
    assert "cannot be parsed" in listed.output
    assert "torch/example-bf16  2" in command(tmp_path, "baselines", "example-device").output
    unknown = command(tmp_path, "baselines", "h900")
    assert (unknown.status, "h900: No such file" in unknown.output) == (2, True)
