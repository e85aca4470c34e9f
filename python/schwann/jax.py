"""Compiles JAX functions, by way of StableHLO.

>>> fast = schwann.jax.trace(lambda x: model.apply(variables, x), images, shapes="batch, ...")
>>> logits = fast(images)
>>> fast.save("model.schwann")
"""

import inspect
from collections.abc import Callable
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from schwann._native import Error, Model, compile_program

try:
    import jax
    import jax.export
    import jax.extend.core
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("schwann.jax needs JAX: pip install 'schwann[jax]'", name=error.name) from error

__all__ = ["Traced", "trace"]


class Traced:
    """A compiled function. It takes the pytrees that the original takes, and gives its pytree with NumPy arrays."""

    model: Model
    """The compiled model, whose inputs and outputs are the leaves of those pytrees."""

    def __init__(self, model: Model, arguments: Any, results: Any) -> None:
        self.model = model
        self._names = [port.name for port in model.inputs]
        self._arguments = jax.tree.structure(arguments)
        self._results = jax.tree.structure(results)

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        if structure != self._arguments:
            raise Error(f"the function was traced with arguments like {self._arguments}, not {structure}")
        outputs = self.model.run(dict(zip(self._names, map(_array, leaves), strict=True)))
        return jax.tree.unflatten(self._results, outputs.values())

    def save(self, path: str | PathLike[str]) -> None:
        """Writes an artifact, which runs without JAX."""
        self.model.save(path)


def trace(fn: Callable[..., Any], *examples: Any, shapes: Any = None, **options: Any) -> Traced:
    """Compiles `fn` for arguments like `examples`. The arrays that it closes over become frozen weights.

    An example is a pytree of arrays or of `jax.ShapeDtypeStruct`. `shapes` frees axes, in the notation of
    `jax.export.symbolic_args_specs`: `"batch, ..."` for all arguments, or a tuple with an entry for each. The other
    keywords are those of `schwann.compile`.
    """
    arguments = jax.eval_shape(lambda *arguments: arguments, *examples)
    if shapes is not None:
        arguments = jax.export.symbolic_args_specs(arguments, shapes)
    # A jitted function would keep what it closes over to itself.
    plain = inspect.unwrap(fn, stop=lambda inner: not isinstance(inner, jax.stages.Wrapped))
    closed, results = jax.make_jaxpr(plain, return_shape=True)(*arguments)

    def program(weights: list[Any], *arguments: Any) -> Any:
        run = jax.extend.core.jaxpr_as_fun(jax.extend.core.ClosedJaxpr(closed.jaxpr, weights))
        return jax.tree.unflatten(jax.tree.structure(results), run(*jax.tree.leaves(arguments)))

    # JAX names the inputs after these parameters.
    names = ["_weights", *_parameter_names(plain, len(arguments))]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    vars(program)["__signature__"] = inspect.Signature(parameters)
    exported = jax.export.export(jax.jit(program, keep_unused=True), platforms=["cpu"])(closed.consts, *arguments)
    weights = {f"weight{index}": _array(weight) for index, weight in enumerate(closed.consts)}
    return Traced(compile_program("stablehlo", exported.mlir_module(), weights, **options), arguments, results)


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:
        parameters = []
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return names[:count] if len(names) >= count else [f"arg{index}" for index in range(count)]


def _array(leaf: Any) -> NDArray[Any]:
    """`leaf` as JAX would hold it: in 32 bits unless 64 are enabled, and a random key as its words."""
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    array = np.asarray(leaf)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
