"""Every use of JAX that its compatibility policy does not cover, besides the Mosaic GPU kernels.

Nothing here has a fallback. If a release of JAX changes one of these, the import or the call
raises, and `tests/test_jax_internals.py` fails.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core, linear_util
from jax.interpreters import ad, batching, mlir

ClosedJaxpr = core.ClosedJaxpr
Jaxpr = core.Jaxpr
Literal = core.Literal
Primitive = core.Primitive
WrappedFun = linear_util.WrappedFun
jaxprs_in_params = core.jaxprs_in_params
subjaxprs = core.subjaxprs


def register_lowering(
    primitive: Primitive, choose: Callable[..., Callable[..., Any]], platform: str | None = None
) -> None:
    """Compile a primitive as the JAX function that `choose(allows_native, **params)` returns.

    `allows_native` tells whether the program may hold a call to a native kernel.
    """

    def rule(ctx: Any, *operands: Any, **params: Any) -> Any:
        function = choose(_allows_native(ctx), **params)
        return mlir.lower_fun(function, multiple_results=primitive.multiple_results)(ctx, *operands)

    mlir.register_lowering(primitive, rule, platform=platform)


def register_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Make `vmap` call `rule(operands, axes, **params)`, which returns results and their axes."""
    batching.primitive_batchers[primitive] = rule


def register_jvp(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Differentiate a primitive by `rule(primals, tangents, **params)`, as `jax.jvp` would.

    `tangents` is a dict by position, which leaves out the operands that are not differentiated.
    `rule` may give None for a result's tangent that is zero.
    """

    def is_zero(tangent: Any) -> bool:
        return isinstance(tangent, ad.Zero | None) or tangent.dtype == jax.dtypes.float0

    def symbolic(result: Any, tangent: Any) -> Any:
        return ad.Zero(jax.typeof(result).to_tangent_aval()) if is_zero(tangent) else tangent

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        if nonzero := {i: t for i, t in enumerate(tangents) if not is_zero(t)}:
            results, found = rule(primals, nonzero, **params)
        else:
            results = primitive.bind(*primals, **params)
            found = jax.tree.map(lambda _: None, results)
        if primitive.multiple_results:
            return results, [symbolic(*pair) for pair in zip(results, found, strict=True)]
        return results, symbolic(results, found)

    ad.primitive_jvps[primitive] = jvp


def register_transpose(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Transpose a primitive with one result by `rule(gradient, operands, **params)`.

    The operands in which it is linear come as types. `rule` gives a gradient or None for each.
    """

    def transpose(gradient: Any, *operands: Any, **params: Any) -> Any:
        if isinstance(gradient, ad.Zero):
            return [None] * len(operands)
        given = [own.aval if ad.is_undefined_primal(own) else own for own in operands]
        pairs = zip(operands, rule(gradient, given, **params), strict=True)
        return [found if ad.is_undefined_primal(own) else None for own, found in pairs]

    ad.primitive_transposes[primitive] = transpose


def identity_primitive(name: str) -> Primitive:
    """Make a primitive that returns its first operand, to mark a trace. `vmap` drops the mark."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda y, *_, **__: y)
    mlir.register_lowering(primitive, lambda _, y, *__, **___: [y])
    register_batching(primitive, lambda operands, axes, **_: (operands[0], axes[0]))
    return primitive


def eval_equation(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Run one equation of a jaxpr on values or tracers, and return its results."""
    primitive = equation.primitive
    params = primitive.get_bind_params(equation.params)
    with equation.ctx.manager:
        results = primitive.bind(*operands, **params)
    return results if primitive.multiple_results else [results]


def call_stack(equation: Any) -> Hashable:
    """A value that is equal for the equations that one line, reached by the same calls, traced."""
    return equation.source_info.traceback


def is_in_forward_mode(tree: Any) -> bool:
    """Whether `jax.jvp` is the innermost transformation of any of a tree's arrays."""
    return any(isinstance(leaf, ad.JVPTracer) for leaf in jax.tree.leaves(tree))


def _allows_native(ctx: Any) -> bool:
    """XLA cannot split a native call over devices, and an exported program cannot hold one."""
    module = ctx.module_context
    is_in_shard_map = hasattr(module.axis_context, "manual_axes")
    return (
        not is_in_shard_map
        and module.axis_context.num_devices == 1
        and not module.lowering_parameters.for_export
        and not any(operand.sharding.mesh.explicit_axes for operand in ctx.avals_in)
    )
