"""Quotes the suite's own definitions for a script, and drops what a script does not use."""

import ast
from collections.abc import Iterator
from functools import cache

from te_conformance.paths import PACKAGE

_OURS = "te_conformance."


class Quoter:
    """Quotes each definition once, after those that it uses."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self._homes: dict[str, str] = {}

    def __call__(self, module: str, *names: str) -> str:
        """`module` is relative to the package, as in `reference.loss`."""
        for name in set(names) - _top_level(module).keys():
            raise LookupError(f"{module} does not define {name}")
        return "\n\n\n".join(text for name in names for text in self._definitions(module, name))

    def _definitions(self, module: str, name: str) -> Iterator[str]:
        node = _top_level(module).get(name)
        if isinstance(node, ast.Import | ast.ImportFrom):
            alias = next(alias for alias in node.names if _bound_by(alias) == name)
            home = getattr(node, "module", None)
            if home and home.startswith(_OURS):
                yield self(home.removeprefix(_OURS), alias.name)
            else:
                self.imports.add(f"from {home} " * bool(home) + f"import {ast.unparse(alias)}")
        elif node and name not in self._homes:
            self._homes |= dict.fromkeys(_bound(node), module)
            for used in _used(node):
                yield from filter(None, self._definitions(module, used))
            yield "\n".join(_lines(module)[_first_line(node) - 1 : node.end_lineno])
        elif node and self._homes[name] != module:
            raise LookupError(f"{module} and {self._homes[name]} both define {name}")


def pruned(script: str) -> str:
    """Without the imports, functions, classes and CONSTANTS that nothing in it uses."""
    statements, lines = ast.parse(script).body, script.splitlines()
    used = {name for node in statements for name in _used(node) if name not in _bound(node)}
    idle = [node for node in statements if _is_optional(node) and used.isdisjoint(_bound(node))]
    for node in reversed(idle):
        del lines[_first_line(node) - 1 : node.end_lineno]
    return pruned("\n".join(lines)) if idle else script


def _is_optional(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return bool(_bound(node)) and all(name.isupper() for name in _bound(node))
    return bool(_bound(node)) and getattr(node, "module", None) != "__future__"


@cache
def _lines(module: str) -> list[str]:
    return PACKAGE.joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8").splitlines()


@cache
def _top_level(module: str) -> dict[str, ast.stmt]:
    statements = ast.parse("\n".join(_lines(module))).body
    return {name: node for node in statements for name in _bound(node)}


def _bound(node: ast.stmt) -> list[str]:
    match node:
        case ast.FunctionDef() | ast.ClassDef():
            return [node.name]
        case ast.Import() | ast.ImportFrom():
            return [_bound_by(alias) for alias in node.names]
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            names = target.elts if isinstance(target, ast.Tuple) else [target]
            return [name.id for name in names if isinstance(name, ast.Name)]
    return []


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _used(node: ast.AST) -> Iterator[str]:
    """Annotations do not count, since a script does not evaluate them."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    annotations = (getattr(node, "annotation", None), getattr(node, "returns", None))
    for child in ast.iter_child_nodes(node):
        if child not in annotations:
            yield from _used(child)


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
