"""With `--report`, gives the first failure of each check a script."""

import base64

import pytest
import torch

from te_conformance.plugin.safety import NOT_REPEATED
from te_conformance.plugin.selection import is_custom, target_of
from te_conformance.plugin.session import CONTEXT
from te_conformance.repro.failures import reproducer
from te_conformance.repro.script import NoScript
from te_conformance.store.results import Check

# Each attempt runs the check again.
MOST_ATTEMPTS, MOST_OF_A_CHECK = 40, 3
_ATTEMPTS = pytest.StashKey[list[tuple[str, str, str]]]()
_WRITTEN = pytest.StashKey[set[tuple[str, str, str]]]()
_OBSTACLES = {
    "soak_seconds": "it needs minutes of load on this very card",
    "ranks": "it needs several ranks",
    "recorded_layer": "it needs a recording",
    "replayed_layer": "it needs a recording",
    **dict.fromkeys(NOT_REPEATED - {"soak_seconds", "ranks"}, "it is a training or a timing"),
}


def with_reproducer(item: pytest.Item, check: Check) -> tuple[list[str] | None, Check]:
    """The script's text and its data in base64, which also arrive from xdist's workers."""
    stash, machine = item.config.stash, item.config.stash[CONTEXT].machine
    attempts, written = stash.setdefault(_ATTEMPTS, []), stash.setdefault(_WRITTEN, set())
    kind = check.name, check.target, check.message.partition("--row=")[2]
    if kind in written:
        return None, check
    try:
        if obstacle := _obstacle(item):
            raise NoScript(obstacle)
        if len(attempts) >= MOST_ATTEMPTS or attempts.count(kind) >= MOST_OF_A_CHECK:
            raise NoScript("too many others failed before it; rerun it alone with --report")
        attempts.append(kind)
        target, seed = target_of(item), item.config.option.seed
        target.reset()
        torch.manual_seed(seed)
        script = reproducer(target, seed, check.message, item.runtest)
    except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
        # Whatever goes wrong here must not cost the run its report.
        why = str(error) if isinstance(error, NoScript) else f"making it raised {error!r}"
        return None, check.model_copy(update={"no_reproducer": why})
    written.add(kind)
    stack = [f"{name} {version}" for name, version in machine.stack.items()]
    stack += [f"{name}={value}" for name, value in machine.flags.items()]
    about = [
        check.key,
        check.message.partition("\n")[0],
        f"Seen on {machine.device}: {', '.join(stack)}",
    ]
    return [script.with_comment(about), base64.b64encode(script.data).decode()], check


def _obstacle(item: pytest.Item) -> str | None:
    fixtures = getattr(item, "funcargs", None) or {}
    if is_custom(item):
        return "it is a check of your own"
    if item.session.shouldstop or "target" not in fixtures:
        return "the check cannot run again in this process"
    return next((why for name, why in _OBSTACLES.items() if name in fixtures), None)
