#!/usr/bin/env python3
"""A seeded sweep of matmuls, in Pallas kernels and in plain programs, against NumPy.

    JAX_PLATFORMS=frit FRIT_DEVICE=sim FRIT_LIBRARIES=off conformance/products.py --count 500

It varies the element type, the sizes from 1 to 256, which operands are transposed or computed, and whether a second
product follows. The elements are small whole numbers, so every result is exact whatever unit computes it.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import frit

TYPES = ["float16", "bfloat16", "bfloat16", "float32", "float32", "float64", "int32"]
INSTRUCTIONS = ["wgmma.mma_async", "mma.sync", "ldmatrix", "cp.async"]


@dataclass(frozen=True)
class Case:
    style: str
    dtype: str
    sizes: tuple[int, ...]
    """The rows and columns of each matrix in turn."""
    transposed: tuple[bool, ...]
    computed: tuple[bool, ...]
    highest: bool
    from_the_left: bool
    """Whether the first product is the left factor of the second."""
    repeats: int
    """The iterations of a loop, the programs of a grid, or a batch."""

    @staticmethod
    def draw(seed: int) -> Case:
        rng = np.random.default_rng(seed)

        def size() -> int:
            return int(rng.choice([rng.integers(1, 257), 8 * rng.integers(1, 33), 2 ** rng.integers(4, 9), 64]))

        def flags(chance: float) -> tuple[bool, ...]:
            return tuple(bool(flag) for flag in rng.random(factors) < chance)

        factors, style = int(rng.integers(2, 4)), str(rng.choice(["kernel", "kernel loop", "plain", "plain loop"]))
        sizes, (highest, from_the_left) = tuple(size() for _ in range(factors + 1)), rng.random(2) < (0.2, 0.7)
        repeats = int(rng.choice([1, 2, 5]))
        return Case(
            style, str(rng.choice(TYPES)), sizes, flags(0.5), flags(0.25), bool(highest), bool(from_the_left), repeats
        )

    def chain(self, matrices: Sequence[Any], multiply: Callable[[Any, Any], Any]) -> Any:
        matrices = [x.T if flip else x for x, flip in zip(matrices, self.transposed, strict=True)]
        first, *rest = (x * x - 1 if made else x for x, made in zip(matrices, self.computed, strict=True))
        if len(rest) == 1:
            return multiply(first, rest[0])
        if self.from_the_left:
            return multiply(multiply(first, rest[0]).clip(-7, 7).astype(first.dtype), rest[1])
        return multiply(first, multiply(*rest).clip(-7, 7).astype(first.dtype))

    def function(self) -> Callable[..., jax.Array]:
        """From stacks of matrices to the stack of their products, or in a loop to the sum of those."""
        wide = jnp.dtype(self.dtype if self.dtype in ("float64", "int32") else "float32")
        shape, precision = (self.sizes[0], self.sizes[-1]), "highest" if self.highest else None

        def product(*matrices: jax.Array) -> jax.Array:
            return jnp.asarray(
                self.chain(matrices, lambda a, b: jnp.dot(a, b, precision=precision, preferred_element_type=wide))
            )

        def total(*stacks: Any) -> jax.Array:
            def step(k: jax.Array, sums: jax.Array) -> jax.Array:
                return sums + product(*(stack[k] for stack in stacks))

            return jnp.asarray(lax.fori_loop(0, self.repeats, step, jnp.zeros(shape, wide)))

        def each(*references: Any) -> None:
            references[-1][pl.program_id(0)] = product(*(stack[pl.program_id(0)] for stack in references[:-1]))

        def summed(*references: Any) -> None:
            references[-1][...] = total(*references[:-1])

        functions: dict[str, Callable[..., jax.Array]] = {
            "kernel": pl.pallas_call(each, jax.ShapeDtypeStruct((self.repeats, *shape), wide), grid=(self.repeats,)),
            "kernel loop": pl.pallas_call(summed, jax.ShapeDtypeStruct(shape, wide)),
            "plain": jax.vmap(product),
            "plain loop": total,
        }
        return functions[self.style]


def check(seed: int) -> set[str]:
    """Raises if a case is wrong. Otherwise gives the matrix instructions that it used."""
    case, rng = Case.draw(seed), np.random.default_rng(seed)
    shapes = [case.sizes[k : k + 2][:: -1 if flip else 1] for k, flip in enumerate(case.transposed)]
    stacks = [rng.integers(-2, 3, (case.repeats, *shape)).astype(np.float64) for shape in shapes]
    want = np.stack([case.chain(matrices, np.matmul) for matrices in zip(*stacks, strict=True)])
    with jax.enable_x64(case.dtype == "float64"):
        function, args = jax.jit(case.function()), [stack.astype(jnp.dtype(case.dtype)) for stack in stacks]
        np.testing.assert_array_equal(function(*args), want.sum(0) if "loop" in case.style else want, str(case))
        code = "".join(kernel.code for kernel in frit.explain(function, *args).kernels)
    return {instruction for instruction in INSTRUCTIONS if instruction in code}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options, used, failures = parser.parse_args(), Counter[str](), 0
    for seed in range(options.first, options.first + options.count):
        try:
            used.update(check(seed))
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {Case.draw(seed)}\n{str(error)[:500]}", flush=True)
    print(f"{options.count - failures} of {options.count} pass; instructions used: {dict(used)}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
