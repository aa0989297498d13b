"""Imports TE's sources without their compiled part.

Without a simulated card, every mention of CUDA in them is pointed at the CPU, and torch stays as
it is.
"""

import ast
import zlib
from importlib import import_module
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import SimpleNamespace

import torch

from simulated_gpu import devices, runtime
from simulated_gpu.cards import CARD, CARDS
from te_stand_in import flash

_REPLACED_FUNCTIONS = {
    "load_framework_extension": "None",
    "_load_library": "None",
    "graph_pool_handle": "None",
    "graph_safe_rng_available": "False",
    "_get_cuda_rng_state": "torch.get_rng_state()",
    "_set_cuda_rng_state": "torch.set_rng_state(new_state)",
}
# These make tensors while torch or a kernel has switched the simulated devices off.
_CALLED_BACK = {
    "__torch_dispatch__": "devices",
    "get_random_sign_mask_for_rht": "devices_in_kernel",
    "get_rht_matrix": "devices_in_kernel",
    "_convert_thd_to_bshd_op": "devices_in_kernel",
    "_convert_bshd_to_thd_op": "devices_in_kernel",
}
# Without a card: Hopper's memory layouts, with Blackwell's recipes.
_EVERY_RECIPE = {"check_mxfp8_support": "(True, '')", "check_nvfp4_support": "(True, '')"}
_HOPPER = runtime.functions(CARDS["h100"]) | {"current_device": lambda: torch.device("cpu")}
_PRETEND = SimpleNamespace(
    cuda=SimpleNamespace(**vars(torch.cuda) | _HOPPER),
    cuda_version="13.0",
    devices=devices.active,
    devices_in_kernel=devices.active_in_kernel,
    is_compiling=torch.compiler.is_compiling,
)
_REWRITE = zlib.crc32(Path(__file__).read_bytes(), bool(CARD))


def _expression(source):
    return ast.parse(source, mode="eval").body


def _called_back(function):
    if any("custom_op('te_moe::" in ast.unparse(line) for line in function.decorator_list):
        return "devices_in_kernel"
    return _CALLED_BACK.get(function.name)


class _OnCard(ast.NodeTransformer):
    replaced = _REPLACED_FUNCTIONS

    def visit_FunctionDef(self, node):
        for keyword in (k for line in node.decorator_list for k in getattr(line, "keywords", [])):
            if keyword.arg == "device_types":  # torch's dispatcher sees the real device.
                keyword.value = ast.Constant(None)
        if node.name in self.replaced:
            node.body = [ast.Return(_expression(self.replaced[node.name]))]
        if CARD and (called_back := _called_back(node)):
            context = _expression(f"__pretend__.{called_back}()")
            node.body = [ast.With([ast.withitem(context)], node.body)]
        return self.generic_visit(node)

    def visit_ImportFrom(self, node):
        if CARD and node.module in ("flash_attn.flash_attn_interface", "flash_attn_2_cuda"):
            node.module = flash.__name__
        return node

    def visit_Attribute(self, node):
        if node.attr == "is_cuda":  # Dynamo sees the real tensors, which are on the CPU.
            return ast.BoolOp(ast.Or(), [node, _expression("__pretend__.is_compiling()")])
        return self.generic_visit(node)

    def visit_Call(self, node):
        match node.func:
            case ast.Name("get_pkg_version") if CARD and node.args[0].value == "flash-attn":
                return ast.Constant(flash.VERSION)
            case ast.Attribute(attr="record_stream"):
                return ast.Constant(None)
            case ast.Attribute(value=ast.Name("torch")):  # Pinning needs a driver.
                node.keywords = [given for given in node.keywords if given.arg != "pin_memory"]
        return self.generic_visit(node)


class _ToCpu(_OnCard):
    replaced = _REPLACED_FUNCTIONS | _EVERY_RECIPE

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
            case ast.Attribute(attr="get_autocast_gpu_dtype"):
                return _expression("torch.get_autocast_dtype('cpu')")
            case ast.Attribute(attr="is_autocast_enabled"):
                node.args = [ast.Constant("cpu")]
        return super().visit_Call(node)


class _RewritingLoader(SourceFileLoader):
    def source_to_code(self, data, path, **_):
        tree = (_OnCard if CARD else _ToCpu)().visit(ast.parse(data, path))
        return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)

    def path_stats(self, path):
        """Cached bytecode is valid only for this rewrite, and never for a plain import."""
        stats = super().path_stats(path)
        return stats | {"mtime": stats["mtime"] + _REWRITE}

    def exec_module(self, module):
        module.__pretend__ = _PRETEND
        super().exec_module(module)


class Finder:
    def find_spec(self, name, path=None, target=None):
        parts = name.split(".")
        if parts[0] != "transformer_engine":
            return None
        if "jax" in parts:
            raise ImportError("the stand-in has no JAX side")
        import_module("te_stand_in.interpreter")
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _RewritingLoader(name, spec.origin)
        return spec
