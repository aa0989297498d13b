"""The releases of TE that the suite is tried on."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
CACHE = Path(os.getenv("XDG_CACHE_HOME", Path.home() / ".cache"), "te-conformance")
RELEASES = [
    *(f"2.{minor}.0" for minor in range(1, 6)),
    "2.6.0.post1",
    *(f"2.{minor}.0" for minor in range(7, 14)),
    *("2.14.1", "2.15.0", "2.16.1", "2.17.1", "2.18.0", "2.19.0", "2.20.2", "2.21.0"),
]


def folder_of(release):
    """It is fetched if need be."""
    if not (CACHE / f"te-{release}").is_dir():
        subprocess.run([ROOT / "ci/te-on-cpu", release, "--version"], check=True)
    return CACHE / f"te-{release}"


if __name__ == "__main__":
    print(*RELEASES)
