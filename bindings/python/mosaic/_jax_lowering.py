"""A JAX function as MLIR text on linalg and tensors, by jaxlib's own passes."""

import re
from collections.abc import Callable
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


def _refusal(op: Any) -> Exception:
    target = f" of {op.attributes['call_target_name']}" if op.name == "stablehlo.custom_call" else ""
    place = re.search(r'"([^"]+)":(\d+):(\d+)', str(op.location))
    return uncompilable(
        f"{':'.join(place.groups()) + ': ' if place else ''}`{op.name}`{target} has no lowering to linalg\n"
        "  help: move it out of the function; XLA runs it if both are inside one `jax.jit`"
    )


def to_linalg(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """The MLIR for these arrays or `jax.ShapeDtypeStruct`s. Its function `main` takes and gives their flattened leaves."""
    # It is the same for the simulator, which so checks the program that a GPU would run.
    lowered = (
        jax.jit(function, keep_unused=True)
        .trace(*args, **kwargs)
        .lower(lowering_platforms=("cuda",), _private_parameters=LoweringParameters(override_lowering_rules=RULES))
    )
    # JAX's caches keep the original.
    module: Any = lowered.compiler_ir("stablehlo")
    with module.context, ir.Location.unknown():
        module = module.operation.clone(ip=False)
        # This loads the dialects that the replacements use.
        _run(_TO_LINALG, ir.Module.create())
        _run(_TO_STABLEHLO, module)
        for op in _find(module, REPLACEMENTS.__contains__):
            with ir.InsertionPoint(op), op.location:
                replacements = REPLACEMENTS[op.name](op)
            if replacements is not None:
                for old, new in zip(op.results, replacements, strict=True):
                    old.replace_all_uses_with(new)
                op.erase()
        _run(_TO_LINALG, module)
        for op in _find(module, lambda name: _FOREIGN.match(name) and name != "sdy.mesh")[-1:]:
            raise _refusal(op)
        return str(module)
