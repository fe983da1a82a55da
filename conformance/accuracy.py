#!/usr/bin/env python3
"""Print the largest errors of the elementary functions on Frit, beside XLA's, in units of the last place.

    accuracy.py                          every function and type, on the device that FRIT_DEVICE names
    accuracy.py exp tanh --types f32     some of them
    accuracy.py --against cuda           beside XLA:GPU in place of XLA:CPU

A cell reads "Frit / XLA". A count in brackets is of wrong special values: a NaN too many or too few, or the wrong zero.
docs/numerics.md has the method.
"""

import argparse
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from jax import lax
from scipy import special

TYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
TYPES |= {"c64": "complex64", "c128": "complex128"}


def join(x: Any, y: Any) -> np.ndarray:
    """`x + iy`, with infinities and the signs of zeros kept."""
    parts = np.stack(np.broadcast_arrays(x, y), -1)
    return parts.view(np.result_type(parts, 1j))[..., 0]


def parts(x: np.ndarray) -> np.ndarray:
    return np.stack([x.real, x.imag] if x.dtype.kind == "c" else [x]).astype(np.longdouble)


def expm1(z: np.ndarray) -> np.ndarray:
    """NumPy's own loses the digits of a small complex number, and so does its `log1p`."""
    x, y, whole = z.real, z.imag, np.exp(z)
    return join(np.where(abs(x) < 1, np.expm1(x) * np.cos(y) - 2 * np.sin(y / 2) ** 2, whole.real - 1), whole.imag)


def log1p(z: np.ndarray) -> np.ndarray:
    x, y = z.real, z.imag
    whole = np.log(join(1 + x, y))
    return join(np.where(abs(z) < 0.5, np.log1p(x * (2 + x) + y * y) / 2, whole.real), whole.imag)


def by_scipy(function: Callable[..., Any], precise: Callable[..., Any]) -> Callable[..., np.ndarray]:
    """SciPy has only `float64`, so for operands that fill that type mpmath replaces its ordinary results."""

    def exact(x: np.ndarray) -> np.ndarray:
        results = function(x.astype(np.float64)).astype(np.longdouble)
        if (np.isfinite(x) & (x != x.astype(np.float32))).any():
            # SciPy also gives up early at the ends of the range: `erfc(27)` is not 0, nor `gammaln(5e-324)` infinite.
            is_ordinary = np.isfinite(results) & (results != 0) & (abs(x) < 1e150)
            with mpmath.workprec(120):
                for at in np.flatnonzero(is_ordinary | (~np.isnan(results) & (x != 0) & (abs(x) < 30))):
                    results[at] = np.longdouble(str(precise(mpmath.mpf(float(x[at])))))
        return results

    return exact


@dataclasses.dataclass(frozen=True)
class Function:
    compute: Callable[..., jax.Array]
    exact: Callable[..., np.ndarray]
    """Takes and gives long doubles."""
    arity: int = 1
    domain: Callable[..., Any] = lambda *operands: True
    """Which operands are judged."""


def ordinary(*operands: np.ndarray) -> np.ndarray:
    """For functions whose values at zero and infinity no standard prescribes."""
    return np.all([np.isfinite(z) & (z != 0) for z in operands], 0)


def moderate(*operands: np.ndarray) -> np.ndarray:
    """For functions that multiply an angle, whose error grows with that angle."""
    return np.all([(abs(z) > 1 / 16) & (abs(z) < 4) for z in operands], 0)


def positive(x: np.ndarray) -> np.ndarray:
    return x > 0


REAL = {
    "sqrt": Function(lax.sqrt, np.sqrt),
    "rsqrt": Function(lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    "cbrt": Function(lax.cbrt, np.cbrt),
    "exp": Function(lax.exp, np.exp),
    "exp2": Function(lax.exp2, np.exp2),
    "expm1": Function(lax.expm1, np.expm1),
    "log": Function(lax.log, np.log),
    "log2": Function(jnp.log2, np.log2),
    "log1p": Function(lax.log1p, np.log1p),
    "logistic": Function(lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
    "pow": Function(lax.pow, np.power, 2),
    "sin": Function(lax.sin, np.sin),
    "cos": Function(lax.cos, np.cos),
    "tan": Function(lax.tan, np.tan),
    "asin": Function(lax.asin, np.arcsin),
    "acos": Function(lax.acos, np.arccos),
    "atan": Function(lax.atan, np.arctan),
    "atan2": Function(lax.atan2, np.arctan2, 2),
    "sinh": Function(lax.sinh, np.sinh),
    "cosh": Function(lax.cosh, np.cosh),
    "tanh": Function(lax.tanh, np.tanh),
    "asinh": Function(lax.asinh, np.arcsinh),
    "acosh": Function(lax.acosh, np.arccosh),
    "atanh": Function(lax.atanh, np.arctanh),
    "erf": Function(lax.erf, by_scipy(special.erf, mpmath.erf)),
    "erfc": Function(lax.erfc, by_scipy(special.erfc, mpmath.erfc)),
    "erf_inv": Function(lax.erf_inv, by_scipy(special.erfinv, mpmath.erfinv)),
    "lgamma": Function(lax.lgamma, by_scipy(special.gammaln, lambda x: mpmath.loggamma(x).real), 1, positive),
    "digamma": Function(lax.digamma, by_scipy(special.digamma, mpmath.digamma), 1, positive),
}


def scaled(z: np.ndarray, factor: Any) -> np.ndarray:
    """NumPy would take a real factor for a complex one, whose zero part changes the sign of other zeros."""
    result = np.empty_like(z)
    result.real, result.imag = z.real * factor, z.imag * factor
    return result


STANDARD = [
    "sqrt",
    "exp",
    "log",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
]
COMPLEX = {name: REAL[name] for name in STANDARD} | {
    "abs": Function(lax.abs, np.abs),
    "sign": Function(lax.sign, lambda z: scaled(z, 1 / abs(z)), 1, ordinary),
    "div": Function(lax.div, np.divide, 2, ordinary),
    "rsqrt": Function(lax.rsqrt, REAL["rsqrt"].exact, 1, ordinary),
    "exp2": Function(lax.exp2, lambda z: np.exp(scaled(z, np.log(np.longdouble(2)))), 1, lambda z: abs(z.imag) < 4),
    "expm1": Function(lax.expm1, expm1, 1, np.isfinite),
    "log2": Function(jnp.log2, lambda z: scaled(np.log(z), 1 / np.log(np.longdouble(2))), 1, ordinary),
    "log1p": Function(lax.log1p, log1p),
    "pow": Function(lax.pow, lambda z, w: np.exp(w * np.log(z)), 2, moderate),
}


def landmarks(dtype: np.dtype) -> np.ndarray:
    info = jnp.finfo(dtype)
    sizes = np.array([0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, info.max, np.inf], np.float64)
    return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)


def reals(dtype: np.dtype, count: int, rng: np.random.Generator) -> np.ndarray:
    """Numbers of every size, ordinary ones, and those near 1, a multiple of π/2, and the overflow of `exp`."""
    info, size = jnp.finfo(dtype), count // 8
    sizes = [
        2 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, size),
        rng.uniform(0, 1, size) * rng.choice([float(info.max), float(info.tiny)], size),
        2 ** rng.uniform(-14, 7, size),
        rng.uniform(0, 1, size),
        rng.uniform(0, 8, size),
        1 + rng.choice([-1, 1], size) * 2 ** rng.uniform(-info.nmant - 1, -1, size),
        np.round(2 ** rng.uniform(0, min(30, info.maxexp - 1), size)) * (np.pi / 2),
        rng.uniform(0, 1.2 * np.log(float(info.max)), size),
    ]
    return rng.permutation(np.concatenate(sizes) * rng.choice([-1, 1], 8 * size)).astype(dtype)


def operands(dtype: np.dtype, arity: int, count: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    if dtype.itemsize == 2 and arity == 1:
        return [np.arange(2**16, dtype=np.uint16).view(dtype)]
    part = jnp.finfo(dtype).dtype

    def numbers() -> np.ndarray:
        if dtype.kind != "c":
            return reals(part, count, rng)
        circle = np.exp(1j * rng.uniform(-4, 4, count // 8)) * (1 + 10 ** rng.uniform(-9, -1, count // 8))
        axes = [join(reals(part, count // 16, rng), part.type(zero)) for zero in (0.0, -0.0)]
        axes = [*axes, *(join(z.imag, z.real) for z in axes)]
        plane = join(reals(part, count, rng), reals(part, count, rng))
        return rng.permutation(np.concatenate([plane, circle, circle - 1, *axes]).astype(dtype))

    marks = landmarks(part)
    grid = [axis.ravel() for axis in np.meshgrid(marks, marks)]
    specials = [join(*grid), join(*grid)[::-1]] if dtype.kind == "c" else grid if arity == 2 else [marks]
    return [np.concatenate([special, numbers()]) for special in specials[:arity]]


@dataclasses.dataclass(frozen=True)
class Errors:
    largest: float
    worst: tuple[Any, ...]
    """The operands of the largest error."""
    wrong: list[tuple[Any, ...]]
    """The operands that gave a wrong special value."""

    def __str__(self) -> str:
        largest = f"{self.largest:.2f}" if self.largest < 10 else f"{self.largest:.0f}"
        return (largest if self.largest < 1e4 else f"{self.largest:.0e}") + f" ({len(self.wrong)})" * bool(self.wrong)


def judge(args: Sequence[np.ndarray], results: np.ndarray, exact: np.ndarray, judged: np.ndarray) -> Errors:
    info, got, want = jnp.finfo(results.dtype), parts(results), parts(exact)
    # Infinity counts as the first power of two that overflows.
    limit = np.longdouble(2) ** info.maxexp
    got, want = got.clip(-limit, limit), want.clip(-limit, limit)
    if args[0].dtype.kind == "c":
        # The C standard leaves many signs open where an operand is not finite.
        got, want = (np.where(np.isfinite(args[0]), x, abs(x)) for x in (got, want))

    def norm(x: np.ndarray) -> np.ndarray:
        return np.sqrt(np.nansum(x * x, 0))

    unit = 2 ** np.floor(np.log2(norm(want).clip(float(info.tiny), float(info.max)))) * float(info.eps)
    errors = np.where(judged, norm(got - want) / unit, 0)
    other_zero = (got == 0) & (want == 0) & (np.signbit(got) != np.signbit(want))
    wrong = judged & ((np.isnan(got) != np.isnan(want)) | other_zero).any(0)

    def at(position: Any) -> tuple[Any, ...]:
        return tuple(x[position].item() for x in args)

    return Errors(float(errors.max()), at(errors.argmax()), [*map(at, np.flatnonzero(wrong))])


def measure(name: str, kind: str, count: int, platforms: Sequence[str]) -> list[Errors]:
    """The errors of one function and type on each platform. Needs JAX's 64-bit types."""
    assert np.finfo(np.longdouble).nmant > 60, "the reference needs a long double that is wider than float64"
    function, dtype = functions(kind)[name], jnp.dtype(TYPES[kind])
    with np.errstate(all="ignore"):
        args = operands(dtype, function.arity, count)
        wide = [x.astype(np.clongdouble if dtype.kind == "c" else np.longdouble) for x in args]
        inside = np.broadcast_to(function.domain(*wide), wide[0].shape)
        args, wide = ([x[inside] for x in arrays] for arrays in (args, wide))
        exact = function.exact(*wide)

        # XLA:CPU flushes subnormal numbers by design, so it is judged without them.
        tiny = np.finfo(np.float64 if kind in ("f64", "c128") else np.float32).tiny
        sizes = abs(np.concatenate([parts(x) for x in (*wide, exact)]))
        is_normal = ~((sizes > 0) & (sizes < tiny)).any(0)

        def on(platform: str) -> Errors:
            with jax.default_device(jax.devices(platform)[0]):
                results = np.asarray(jax.jit(function.compute)(*args))
            return judge(args, results, exact, is_normal | (platform != "cpu"))

        return [*map(on, platforms)]


def functions(kind: str) -> dict[str, Function]:
    return COMPLEX if kind.startswith("c") else REAL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="function", help="all of them, if none is named")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--count", type=int, default=100_000, help="random operands for each function and type")
    parser.add_argument("--against", default="cpu", help="the platform of XLA to compare with")
    parser.add_argument("--verbose", action="store_true", help="also print the operands of Frit's errors")
    options = parser.parse_args()
    if unknown := set(options.names) - set(REAL | COMPLEX):
        parser.error(f"there is no {', '.join(sorted(unknown))} among {', '.join(REAL | COMPLEX)}")
    jax.config.update("jax_platforms", f"frit,{options.against}")
    jax.config.update("jax_enable_x64", True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    print(f"{jax.devices('frit')[0].device_kind} / XLA on {options.against}, with JAX {jax.__version__}\n")
    print("| Function |", " | ".join(f"`{kind}`" for kind in options.types), "|")
    print("|---" + "|--:" * len(options.types) + "|")
    for name in options.names or REAL | COMPLEX:
        kinds = [kind for kind in options.types if name in functions(kind)]
        cells = {kind: measure(name, kind, options.count, ["frit", options.against]) for kind in kinds}
        if cells:
            row = (" / ".join(map(str, cells.get(kind, ()))) for kind in options.types)
            print(f"| `{name}` |", " | ".join(row), "|", flush=True)
        for kind, (errors, _) in cells.items() if options.verbose else ():
            print(f"    {kind}: worst at", *errors.worst, *(["and wrong at", *errors.wrong[:8]] * bool(errors.wrong)))


if __name__ == "__main__":
    main()
