"""Shortens Python source to what a script needs."""

import ast
import builtins
import re
from collections import Counter
from collections.abc import Iterator

_NAMED = (ast.FunctionDef, ast.ClassDef)


class _Plain(ast.NodeTransformer):
    """Drops annotations and docstrings."""

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and ast.Assign([node.target], node.value, lineno=node.lineno)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node


def shortened(source: str) -> str:
    """Without annotations, and without the imports, definitions and hooks that nothing uses."""
    tree = _Plain().visit(ast.parse(source))
    while _drop_one(tree):
        pass
    for kind in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        kind.body = kind.body or [ast.Pass()]
    text = ast.unparse(ast.fix_missing_locations(tree))
    return re.sub(r"\n\n(?= +def |class \w+\((Use|_\w+)\))", "\n", text)


def undefined(source: str) -> set[str]:
    """The names that it reads, and that nothing in it or in Python binds."""
    nodes = list(ast.walk(ast.parse(source)))
    bound = {name for node in nodes for name in _bound_by(node)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return {node.id for node in names} - bound - vars(builtins).keys()


def _drop_one(tree: ast.Module) -> bool:
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    uses = Counter(_used(tree))
    for parent in ast.walk(tree):
        body = getattr(parent, "body", None)
        for node in body if isinstance(body, list) else ():
            names = list(_bound_by(node)) if isinstance(parent, ast.Module | ast.ClassDef) else []
            is_called_by_python = any(n.startswith("__") or n == "forward" for n in names)
            elsewhere = uses - Counter(_used(node)) if names else uses
            is_idle = names and not is_called_by_python and not any(elsewhere[n] for n in names)
            if is_idle or _hook_of(node) not in {None, *defined}:
                parent.body.remove(node)  # type: ignore[attr-defined]
                return True
    return False


def _hook_of(node: ast.AST) -> str | None:
    """The name in `self.hooks(NAME)`, or in a loop over that."""
    match node.iter if isinstance(node, ast.For) else node:
        case ast.Call(func=ast.Attribute(attr="hooks"), args=[ast.Constant(name)]):
            return str(name)
    return None


def _used(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            yield node.id if isinstance(node, ast.Name) else node.attr
        yield from filter(None, [_hook_of(node)])


def _bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _NAMED):
        yield node.name
    elif isinstance(node, ast.Import | ast.ImportFrom):
        yield from (alias.asname or alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.Assign):
        yield from (target.id for target in node.targets if isinstance(target, ast.Name))
