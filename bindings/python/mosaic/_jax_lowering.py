"""A JAX function as MLIR text on linalg and tensors, by jaxlib's own passes."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.interpreters.mlir import LoweringParameters
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager

from ._errors import uncompilable
from ._jax_rules import RULES
from ._jax_stablehlo import REPLACEMENTS

stablehlo.register_stablehlo_passes()

_TO_STABLEHLO = (
    "func.func(stablehlo-legalize-composite-to-call, chlo-legalize-to-stablehlo, stablehlo-complex-math-expander)"
)
_TO_LINALG = "stablehlo-legalize-to-linalg, canonicalize"
_FOREIGN = re.compile(r"(stablehlo|chlo|mhlo|sdy)\.")


def _run(passes: str, module: Any) -> None:
    PassManager.parse(f"builtin.module({passes})").run(module.operation)


def _find(module: Any, is_wanted: Callable[[str], object]) -> list[Any]:
    """Inner ops come before those that hold them."""
    found = []

    def visit(op: Any) -> Any:
        if is_wanted(op.name):
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _refusal(what: str, place: str | None) -> Exception:
    return uncompilable(
        f"{place + ': ' if place else ''}{what} has no lowering to linalg\n"
        "  help: move it out of the function; XLA runs it if both are inside one `jax.jit`"
    )


def _place(op: Any, module: Any) -> str | None:
    """The user's line. An op in one of JAX's own functions has none, but a call of that function does."""
    for file, line, column in re.findall(r'"([^"]+)":(\d+):(\d+)', str(op.location))[:1]:
        if Path(file).parent != Path(__file__).parent:
            return f"{file}:{line}:{column}"
    while op.name != "func.func":
        op = op.parent
    calls = (
        it
        for it in _find(module, "func.call".__eq__)
        if it.attributes["callee"].value == op.attributes["sym_name"].value
    )
    return next((_place(call, module) for call in calls), None)


def _refuse_callbacks(jaxpr: Any) -> None:
    """They have no lowering for a platform that JAX is not running on, and the passes would drop one with no result."""
    for equation in jaxpr.eqns:
        if re.search("callback|debug_print", equation.primitive.name):
            raise _refusal(f"`{equation.primitive.name}`", None)
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                _refuse_callbacks(inner)


def _rewrite(module: Any) -> None:
    for op in _find(module, REPLACEMENTS.__contains__):
        with ir.InsertionPoint(op), op.location:
            replacements = REPLACEMENTS[op.name](op)
        if replacements is not None:
            for old, new in zip(op.results, replacements, strict=True):
                old.replace_all_uses_with(new)
            op.erase()


def _drop_shardings(module: Any) -> None:
    """They mean nothing to one GPU, and only jaxlib can parse them."""
    meshes = [op for op in module.regions[0].blocks[0] if op.operation.name == "sdy.mesh"]
    for op in _find(module, bool) if meshes else []:
        for name in ("arg_attrs", "res_attrs", "sdy.sharding"):
            if name in op.attributes:
                del op.attributes[name]
    for mesh in meshes:
        mesh.erase()


def to_linalg(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """The MLIR for these arrays or `jax.ShapeDtypeStruct`s. Its function `main` takes and gives their flattened leaves."""
    traced = jax.jit(function, keep_unused=True).trace(*args, **kwargs)
    _refuse_callbacks(traced.jaxpr)
    # It is the same for the simulator, which so checks the program that a GPU would run.
    parameters = LoweringParameters(override_lowering_rules=RULES)
    module: Any = traced.lower(lowering_platforms=("cuda",), _private_parameters=parameters).compiler_ir("stablehlo")
    with module.context, ir.Location.unknown():
        # JAX's caches keep the original.
        module = module.operation.clone(ip=False)
        # This loads the dialects that the rewrites use.
        _run(_TO_LINALG, ir.Module.create())
        _run(_TO_STABLEHLO, module)
        _rewrite(module)
        _drop_shardings(module)
        _run(_TO_LINALG, module)
        for op in _find(module, _FOREIGN.match)[-1:]:
            target = f" of {op.attributes['call_target_name']}" if op.name == "stablehlo.custom_call" else ""
            raise _refusal(f"`{op.name}`{target}", _place(op, module))
        return str(module)
