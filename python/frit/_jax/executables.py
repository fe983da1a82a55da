"""What JAX and `frit.explain` tell of a compiled function."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import core, stages
from jax._src.interpreters import pxla
from jax._src.layout import Layout

from frit import _native
from frit._jax import PLATFORM, wrap


def install() -> None:
    # PJRT would have the text as XLA's HLO, which Frit has none of.
    wrap(stages.Executable, "as_text", _as_text)
    wrap(pxla, "_get_layouts_from_executable", _layouts)


def _is_frits(executable: Any) -> bool:
    return getattr(getattr(executable, "client", None), "platform", None) == PLATFORM


def _as_text(original: Any, self: Any) -> Any:
    executable = self.xla_extension_executable()
    return _native.inspect("text", executable.fingerprint) if _is_frits(executable) else original(self)


def _layouts(original: Any, executable: Any, *args: Any) -> Any:
    """Every array is in row-major order, whatever was asked for. A layout changes no value, so that is no error."""
    if not _is_frits(executable):
        return original(executable, *args)
    *_, params, results = args
    return [_row_major(aval) for aval in params], [_row_major(aval) for aval in results]


def _row_major(aval: Any) -> Layout:
    rank = 0 if aval is core.abstract_token else core.physical_aval(aval).ndim
    return Layout(tuple(range(rank)), tiling=())


def _on_frit() -> contextlib.AbstractContextManager[Any]:
    device = jax.devices(PLATFORM)[0]
    return contextlib.nullcontext() if jax.default_backend() == PLATFORM else jax.default_device(device)


def _jitted(function: Any) -> Any:
    return function if hasattr(function, "lower") else jax.jit(function)


def report(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Compiles a function for Frit, and asks the library about the very executable that a call would run."""
    with _on_frit():
        compiled = _jitted(function).lower(*args, **kwargs).compile()
    # Equinox and Flax wrap JAX's compiled function in one of their own.
    executable: Any = getattr(compiled, "compiled", compiled).runtime_executable()
    return _native.inspect("report", executable.fingerprint or b"")


def timed_report(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The first call pays for what is done only once, and is not timed. Each gets copies, which it may be donated."""
    jitted = _jitted(function)

    def copies() -> Any:
        # The result of `x.copy()` shares its buffer until one of the two is written, and that would be timed.
        def own(x: Any) -> Any:
            return jax.device_put(x, may_alias=False) if isinstance(x, jax.Array) else x

        return jax.tree.map(own, (args, kwargs))

    with _on_frit():
        (first, first_named), (second, second_named) = copies(), copies()
        jax.block_until_ready(jitted(*first, **first_named))
        _native.inspect("start")
        try:
            jax.block_until_ready(jitted(*second, **second_named))
        finally:
            found = _native.inspect("stop")
    if found is None:
        raise RuntimeError("this function ran nothing on Frit")
    return found
