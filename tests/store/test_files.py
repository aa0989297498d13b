"""The one atomic writer."""

import os
import re
import resource
import signal
from contextlib import contextmanager

import pytest

from support import ROOT
from te_conformance.store import files


@contextmanager
def a_full_disk(room=100):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_names_the_file_and_leaves_the_earlier_one(tmp_path):
    files.write_text(path := tmp_path / "page", "earlier")
    with pytest.raises(OSError, match=f"too large: '{path}'"), a_full_disk():
        files.write_text(path, "later" * 100)
    assert (path.read_text(), os.listdir(tmp_path)) == ("earlier", ["page"])


def test_a_link_stays_a_link_and_a_file_keeps_its_mode(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    files.write_text(tmp_path / "link", "new")
    assert (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    files.write_text(pipe, "new")
    assert (os.read(reader, 9), pipe.is_fifo()) == (b"new", True)
    os.close(reader)


def test_only_scratch_files_are_written_in_another_way():
    direct = re.compile(r"(?<!files)\.write_(text|bytes)\(|copyfile|write_to_textfile")
    package = ROOT / "suite/te_conformance"
    found = {p.name for p in package.rglob("*.py") if direct.search(p.read_text())}
    assert found == {
        *("compilers.py", "all_reduce.py", "timed.py"),
        *("recordings.py", "script.py", "debug.py"),
    }
