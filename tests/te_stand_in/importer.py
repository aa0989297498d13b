"""Imports TE's sources with every mention of CUDA pointed at the CPU. torch stays as it is."""

import ast
import os
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import SimpleNamespace
from unittest.mock import MagicMock

from te_stand_in.pretend_cuda import PretendCuda

_REPLACED_FUNCTIONS = {
    "load_framework_extension": "None",
    "_load_library": "None",
    # Hopper's memory layouts, with Blackwell's recipes.
    "check_mxfp8_support": "(True, '')",
    "check_nvfp4_support": "(True, '')",
    "graph_pool_handle": "None",
    "graph_safe_rng_available": "False",
    "_get_cuda_rng_state": "torch.get_rng_state()",
    "_set_cuda_rng_state": "torch.set_rng_state(new_state)",
}


def _expression(source):
    return ast.parse(source, mode="eval").body


class _ToCpu(ast.NodeTransformer):
    def visit_FunctionDef(self, node):
        if node.name in _REPLACED_FUNCTIONS:
            node.body = [ast.Return(_expression(_REPLACED_FUNCTIONS[node.name]))]
        return self.generic_visit(node)

    def visit_Constant(self, node):
        return ast.Constant("cpu") if node.value == "cuda" else node

    def visit_Attribute(self, node):
        match node:
            case ast.Attribute(attr="is_cuda"):
                return ast.Constant(True)
            case ast.Attribute(attr="cuda", value=ast.Name("torch")):
                return _expression("__pretend__.cuda")
            case ast.Attribute(attr="cuda", value=ast.Attribute(attr="version")):
                return _expression("__pretend__.cuda_version")
        return self.generic_visit(node)

    def visit_Call(self, node):
        match node.func:
            case ast.Attribute(attr="cuda", value=tensor):
                return self.visit(tensor)
            case ast.Attribute(attr="device", value=ast.Name("torch")):
                del node.args[1:]  # A CPU has no index.
            case ast.Attribute(attr="is_autocast_enabled"):
                node.args = [ast.Constant("cpu")]
        return self.generic_visit(node)


class _RewritingLoader(SourceFileLoader):
    def source_to_code(self, data, path, **_):
        tree = ast.fix_missing_locations(_ToCpu().visit(ast.parse(data, path)))
        return compile(tree, path, "exec", dont_inherit=True)

    def path_stats(self, path):
        """Cached bytecode is valid only for this rewrite, and never for a plain import."""
        stats = super().path_stats(path)
        return stats | {"mtime": stats["mtime"] + os.path.getmtime(__file__)}

    def exec_module(self, module):
        module.__pretend__ = SimpleNamespace(cuda=PretendCuda(), cuda_version="13.0")
        super().exec_module(module)


class _TritonLoader:
    """TE's Triton kernels are imported by everything and called by nothing that we check."""

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def kernel(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock(side_effect=NotImplementedError(f"no stand-in for Triton's {name}"))

        module.__getattr__ = kernel


class Finder:
    def find_spec(self, name, path=None, target=None):
        parts = name.split(".")
        if parts[0] != "transformer_engine":
            return None
        if "jax" in parts:
            raise ImportError("the stand-in has no JAX side")
        if "triton" in parts:
            return ModuleSpec(name, _TritonLoader(), is_package=True)
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _RewritingLoader(name, spec.origin)
        return spec
