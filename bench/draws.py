"""Everyday operations, drawn by seed: an op, an element type, a rank, sizes and axes. `sweep.py` times them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax

type Shape = tuple[int, ...]

FLOATS = ("float32", "float32", "float32", "bfloat16", "float16", "float64")
NUMBERS = (*FLOATS, "int32", "int8")
ANY = (*NUMBERS, "uint8", "int16", "bool", "complex64")
# Normal draws repeat with this period, a prime, since fresh ones would take longer to make than all the rest.
POOL = 1_000_003
# The largest array has about 2^n elements, with n between these.
SMALL, FULL = (15, 21), (20, 25)


@dataclass
class Case:
    """`tolerance` bounds ||out - ref|| / ||ref|| for results of 32 bits or more."""

    name: str
    fn: Callable[..., Any]
    args: tuple[np.ndarray, ...]
    tolerance: float = 1e-4


@functools.cache
def pool(dtype: str) -> np.ndarray:
    real, imaginary = np.random.default_rng(0).standard_normal((2, POOL))
    if dtype == "bool":
        return real > 0
    if "int" in dtype:
        return (20 * real).astype(np.int64).astype(dtype)
    return (real + 1j * imaginary if "complex" in dtype else real).astype(jnp.dtype(dtype))


def next_prime(n: int) -> int:
    return next(p for p in range(max(n, 2), 2 * n + 3) if all(p % d for d in range(2, math.isqrt(p) + 1)))


class Draw:
    def __init__(self, seed: int, powers: tuple[int, int]) -> None:
        self.rng = np.random.default_rng(seed)
        self.elements = 2 ** self.rng.uniform(*powers)

    def choice[T](self, options: Sequence[T]) -> T:
        return options[int(self.rng.integers(len(options)))]

    def near(self, size: float) -> int:
        """A prime, a power of two, one of its neighbours, or a round number."""
        power, unit = 2 ** max(round(math.log2(size)), 1), 10 ** max(int(math.log10(size)) - 1, 0)
        rounded = round(size / unit) * unit
        return max(self.choice([next_prime(int(size)), power, power, power - 1, power + 1, rounded]), 2)

    def size(self, low: float, high: float) -> int:
        return self.near(low * (high / low) ** self.rng.random())

    def shape(self, ranks: Sequence[int] = (1, 2, 2, 3, 3, 4), elements: float | None = None) -> Shape:
        sizes, left = [], elements or self.elements
        shares = sorted(self.rng.dirichlet(np.full(self.choice(ranks), 1.5)))
        for k, share in enumerate(shares):
            sizes.append(self.near(max(left, 2) ** (share / sum(shares[k:]))))
            left /= sizes[-1]
        return tuple(int(size) for size in self.rng.permutation(sizes))

    def axis(self, shape: Shape) -> int:
        return int(self.rng.integers(len(shape)))

    def array(self, shape: Shape, dtype: str) -> np.ndarray:
        return np.resize(np.roll(pool(dtype), self.rng.integers(POOL)), shape)

    def indices(self, shape: Shape, bound: int, order: str = "even") -> np.ndarray:
        """`skewed` ones favour a few places, and half of the `padded` ones go to the last."""
        shares = self.rng.random(shape, np.float32)
        shares = {"skewed": shares**6, "padded": 2 * shares}.get(order, shares)
        indices = np.minimum(shares * bound, bound - 1).astype(np.int32)
        return np.sort(indices) if order == "sorted" else indices

    def matrices(self, batch: int, order: int, dtype: str) -> np.ndarray:
        """Symmetric, with most eigenvalues between 1 and 5. A few of a large batch of small ones are not definite."""
        a = self.array((batch, order, order), dtype)
        return (a + a.swapaxes(1, 2)) / math.sqrt(2 * order) + 3.5 * np.eye(order, dtype=dtype)


KINDS: dict[str, Callable[[Draw], Case]] = {}


def kind(draw: Callable[[Draw], Case]) -> Callable[[Draw], Case]:
    KINDS[draw.__name__] = draw
    return draw


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@kind
def transpose(d: Draw) -> Case:
    x = d.array(d.shape((2, 2, 3, 3, 4, 5)), d.choice(ANY))
    order = tuple(d.rng.permutation(x.ndim).tolist())
    order = order[::-1] if order == tuple(range(x.ndim)) else order
    if x.dtype != bool and d.choice((False, False, True)):
        other = d.array(x.transpose(order).shape, x.dtype.name)
        return Case(f"{order} and add", lambda x, y: x.transpose(order) + y, (x, other))
    return Case(f"{order}", lambda x: x.transpose(order), (x,))


@kind
def concatenate(d: Draw) -> Case:
    count, dtype = d.choice((2, 2, 3, 5, 12, 40)), d.choice(ANY)
    shape = d.shape(elements=d.elements / count)
    axis = d.axis(shape)
    if d.choice((False, False, True)):
        axis += d.choice((0, 1))
        return Case(f"stack on {axis}", lambda *xs: jnp.stack(xs, axis), (d.array(shape, dtype),) * count)
    parts = (d.array(resized(shape, axis, d.size(shape[axis] / 2, shape[axis] * 1.5)), dtype) for _ in range(count))
    return Case(f"on {axis}", lambda *xs: jnp.concatenate(xs, axis), tuple(parts))


@kind
def pad(d: Draw) -> Case:
    x, mode = d.array(d.shape(), d.choice(NUMBERS)), d.choice(("constant", "reflect", "edge", "wrap", "symmetric"))
    widths = [(min(d.choice((0, 1, 3, 8)), size // 2),) * 2 for size in x.shape]
    return Case(f"{mode} by {[low for low, _ in widths]}", lambda x: jnp.pad(x, widths, mode), (x,))


@kind
def rearrange(d: Draw) -> Case:
    x = d.array(d.shape(), d.choice(ANY))
    axis, step = d.axis(x.shape), d.choice((2, 3, 5))
    ways: dict[str, Callable[[jax.Array], Any]] = {
        "flip": lambda x: jnp.flip(x, axis),
        "roll": lambda x: jnp.roll(x, step, axis),
        "stride": lambda x: lax.slice_in_dim(x, 1, None, step, axis),
        "repeat": lambda x: jnp.repeat(x, 2, axis),
        "diff": lambda x: jnp.diff(x, axis=axis),
        "split": lambda x: jnp.array_split(x, min(step, x.shape[axis]), axis),
    }
    way = d.choice(list(ways))
    return Case(f"{way} on {axis}", ways[way], (x,))


@kind
def elementwise(d: Draw) -> Case:
    x = d.array(d.shape(), d.choice(FLOATS))
    y = d.array(tuple(d.choice((1, size)) for size in x.shape), x.dtype.name)
    ways: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
        "axpy": lambda x, y: 2 * x + y,
        "gelu": lambda x, y: jax.nn.gelu(x + y),
        "sincos": lambda x, y: jnp.sin(x) * jnp.cos(y),
        "power": lambda x, y: (1 + jnp.abs(x)) ** y,
        "atan2": jnp.arctan2,
        "logaddexp": jnp.logaddexp,
        "erf": lambda x, y: jsp.special.erf(x) * y,
        "quantise": lambda x, y: jnp.where(x > y, jnp.round(16 * x), 0).astype(jnp.int8),
    }
    way = d.choice(list(ways))
    return Case(way, ways[way], (x, y))


@kind
def reduce(d: Draw) -> Case:
    way = d.choice(("sum", "sum", "max", "argmax", "var", "any"))
    x = d.array(d.shape(), {"any": "bool", "var": d.choice(FLOATS)}.get(way, d.choice(NUMBERS)))
    axes = d.axis(x.shape) if way == "argmax" else tuple({d.axis(x.shape) for _ in range(d.choice((1, 1, 2, 3)))})
    return Case(f"{way} over {axes}", lambda x: getattr(x, way)(axes), (x,), 1e-3)


@kind
def normalise(d: Draw) -> Case:
    x = d.array(d.shape((2, 2, 3, 4)), d.choice(("float32", "float32", "bfloat16", "float64")))
    way, axis = d.choice(("softmax", "log_softmax", "standardize", "logsumexp")), d.choice((-1, d.axis(x.shape)))
    # A variance in 16 bits can cancel to nothing but rounding errors.
    inner = jnp.promote_types(x.dtype, jnp.float32) if way == "standardize" else x.dtype
    return Case(f"{way} over {axis}", lambda x: getattr(jax.nn, way)(x.astype(inner), axis).astype(x.dtype), (x,), 1e-3)


@kind
def scan(d: Draw) -> Case:
    way = d.choice(("cumsum", "cumsum", "cummax", "cumlogsumexp"))
    x = d.array(d.shape(), d.choice(("float32", "float64") + ("int32",) * (way != "cumlogsumexp")))
    axis = d.axis(x.shape)
    return Case(f"{way} on {axis}", lambda x: getattr(lax, way)(x, axis), (x,), 1e-3)


@kind
def gather(d: Draw) -> Case:
    x = d.array(d.shape(), d.choice(NUMBERS))
    axis = d.choice((0, d.axis(x.shape)))
    count = d.size(x.shape[axis] / 4, x.shape[axis] * 2)
    if d.choice((False, False, True)):
        indices = d.indices(resized(x.shape, axis, count), x.shape[axis])
        return Case(f"along {axis}", lambda x, i: jnp.take_along_axis(x, i, axis), (x, indices))
    return Case(f"on {axis}", lambda x, i: x[(slice(None),) * axis + (i,)], (x, d.indices((count,), x.shape[axis])))


@kind
def scatter(d: Draw) -> Case:
    way, order = d.choice(("add", "add", "add", "max", "set")), d.choice(("even", "even", "sorted", "skewed", "padded"))
    width = d.choice(((), (d.size(2, 16),), (d.size(16, 512),)))
    count = d.near(d.elements / 2 / math.prod(width))
    table = d.array((d.size(min(16, count), count * 2), *width), d.choice(("float32", *FLOATS, "int32")))
    indices, updates = d.indices((count,), len(table), order), d.array((count, *width), table.dtype.name)
    if way == "set":  # Any of the updates to a place may stay.
        updates = table[::-1][indices]
    if way == "add" and table.itemsize == 2:  # XLA rounds after each addition.
        table, updates = np.sign(table), np.where(np.abs(updates) > 3.5, np.sign(updates), np.zeros_like(updates))

    def fn(table: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        return getattr(table.at[indices], way)(updates, indices_are_sorted=order == "sorted")

    return Case(f"{way}, {order}", fn, (table, indices, updates), 1e-3)


@kind
def count(d: Draw) -> Case:
    length, bins = d.near(d.elements / 2), d.size(8, d.elements / 16)
    if d.choice((False, True)):
        order = d.choice(("even", "skewed", "sorted"))
        return Case(
            f"{bins} bins, {order}", lambda i: jnp.bincount(i, length=bins), (d.indices((length,), bins, order),)
        )
    edges, x = np.sort(d.array((bins,), "float32")), d.array((length,), "float32")
    if d.choice((False, True)):
        return Case("searchsorted", jnp.searchsorted, (edges, x))
    return Case("interp", lambda edges, x: jnp.interp(x, edges, jnp.tanh(edges)), (edges, x))


@kind
def sort(d: Draw) -> Case:
    x = d.array(d.shape((1, 1, 2, 2, 3), d.elements / 4), d.choice(NUMBERS))
    way, axis = d.choice(("sort", "sort", "argsort", "top_k")), d.choice((-1, d.axis(x.shape)))
    if way == "top_k":
        k = min(d.size(2, 128), x.shape[-1])
        return Case(f"top {k}", lambda x: lax.top_k(x, k)[0], (x,))
    return Case(f"{way} on {axis}", lambda x: getattr(jnp, way)(x, axis), (x,))


@kind
def random(d: Draw) -> Case:
    shape = d.shape((1, 2, 3), d.elements / 2)
    ways: dict[str, Callable[[jax.Array], jax.Array]] = {
        "normal": lambda key: jax.random.normal(key, shape, jnp.float32),
        "bernoulli": lambda key: jax.random.bernoulli(key, np.float32(0.3), shape),
        "randint": lambda key: jax.random.randint(key, shape, 0, 1000, jnp.int32),
        "permutation": lambda key: jax.random.permutation(key, jnp.arange(math.prod(shape) // 2, dtype=jnp.int32)),
    }
    way = d.choice(list(ways))
    return Case(f"{way} {shape}", lambda seed: ways[way](jax.random.key(seed)), (np.array(1, np.uint32),))


@kind
def matmul(d: Draw) -> Case:
    dtype, batch = d.choice((*FLOATS, "int8", "complex64")), d.choice(((), (), (d.size(2, 512),)))
    side = (d.elements / math.prod(batch)) ** 0.5 / 2
    m, k, n = (d.size(side / 4, side * 2) for _ in range(3))
    m = d.choice((m, m, 1, d.size(2, 16)))
    left, right = d.choice(("mk", "mk", "km")), d.choice(("kn", "nk"))
    sizes = {"m": m, "k": k, "n": n}
    a, b = (d.array((*batch, *(sizes[letter] for letter in letters)), dtype) for letters in (left, right))
    result = jnp.int32 if dtype == "int8" else None
    formula = f"...{left},...{right}->...mn"
    return Case(f"{left} {right}", lambda a, b: jnp.einsum(formula, a, b, preferred_element_type=result), (a, b), 3e-3)


@kind
def convolution(d: Draw) -> Case:
    rank, window, stride = d.choice((1, 2, 2, 2, 3)), d.choice((1, 3, 3, 5)), d.choice((1, 1, 2))
    images, channels, dtype = d.size(2, 32), d.size(2, 96), d.choice(("float32", "float32", "bfloat16"))
    side = d.near(max(d.elements / 4 / images / channels, 4**rank) ** (1 / rank))
    groups = d.choice((1, 1, channels))
    x = d.array((images, *(side,) * rank, channels), dtype)
    w = d.array((*(window,) * rank, channels // groups, channels if groups > 1 else d.size(2, 96)), dtype)
    names = (f"N{'DHW'[-rank:]}C", f"{'DHW'[-rank:]}IO", f"N{'DHW'[-rank:]}C")

    def fn(x: jax.Array, w: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(x, w, (stride,) * rank, "SAME", None, None, names, groups)

    return Case(f"stride {stride}", fn, (x, w), 3e-3)


@kind
def pooling(d: Draw) -> Case:
    x = d.array(d.shape((2, 3, 4)), d.choice(("float32", "float32", "bfloat16")))
    axes, size = {d.axis(x.shape), d.axis(x.shape)}, d.choice((2, 3, 3, 7))
    (name, op, first), step = d.choice((("max", lax.max, -np.inf), ("sum", lax.add, 0.0))), d.choice((1, 2))
    window, strides = ([n if axis in axes else 1 for axis in range(x.ndim)] for n in (size, step))
    return Case(f"{name} {window} by {step}", lambda x: lax.reduce_window(x, first, op, window, strides, "SAME"), (x,))


@kind
def fft(d: Draw) -> Case:
    way, dtype = d.choice((("fft", "complex64"), ("rfft", "float32"), ("fft2", "complex64"), ("rfft2", "float32")))
    x = d.array(d.shape((2, 3) if "2" in way else (1, 2, 2, 3), d.elements / 4), dtype)
    return Case(way, getattr(jnp.fft, way), (x,), 1e-3)


@kind
def factorise(d: Draw) -> Case:
    ways: dict[str, Callable[[jax.Array], Any]] = {
        "cholesky": jnp.linalg.cholesky,
        "inv": jnp.linalg.inv,
        "slogdet": jnp.linalg.slogdet,
        "qr": lambda a: [jnp.abs(factor) for factor in jnp.linalg.qr(a)],
        "eigh": jnp.linalg.eigvalsh,
        "svd": jnp.linalg.svdvals,
    }
    way, order = d.choice(list(ways)), d.size(3, min(d.elements**0.5 / 4, 400))
    batch = d.near(max(d.elements / (128 if way in ("eigh", "svd", "qr") else 8) / order**2, 1))
    return Case(way, ways[way], (d.matrices(batch, order, d.choice(("float32", "float32", "float64"))),), 1e-3)


@kind
def solve(d: Draw) -> Case:
    way, dtype = d.choice(("solve", "triangular", "tridiagonal")), d.choice(("float32", "float32", "float64"))
    if way == "tridiagonal":
        shape = d.shape((1, 2), d.elements / 16)
        diagonals = (d.array(shape, dtype), 9 + d.array(shape, dtype), d.array(shape, dtype))
        diagonals[0][..., 0] = diagonals[2][..., -1] = 0
        return Case(way, lax.linalg.tridiagonal_solve, (*diagonals, d.array((*shape, 1), dtype)))
    order = d.size(3, min(d.elements**0.5 / 4, 400))
    a = d.matrices(d.near(max(d.elements / 8 / order**2, 1)), order, dtype)
    b = d.array((len(a), order, d.choice((1, d.size(2, order)))), dtype)
    return Case(way, jnp.linalg.solve if way == "solve" else jsp.linalg.solve_triangular, (a, b), 1e-3)


def draw(seed: int, powers: tuple[int, int]) -> Case:
    name = kind_of(seed)
    case = KINDS[name](Draw(seed, powers))
    types = [f"{arg.dtype}{list(arg.shape)}".replace(" ", "") for arg in case.args]
    case.name = f"{name}: {case.name}, of {' '.join(types[:3])}{f' and {len(types) - 3} more' * (len(types) > 3)}"
    return case


def kind_of(seed: int) -> str:
    return list(KINDS)[seed % len(KINDS)]
