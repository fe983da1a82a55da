#!/usr/bin/env python3
"""Compare random spellings of attention, and look-alikes, with NumPy in f64, on the device that FRIT_DEVICE names.

    attention.py --count 2000 --jobs 16     seeds 0 to 1999
    attention.py --seed 731 --count 1       one program

A program scales, masks, biases, caps and casts its scores in any order, turns them into weights in one of several
ways, and may drop or scale those. Most have gradients. The allowed error is what the program's own roundings could
cause, and is carried through the reference beside the values.
"""

from __future__ import annotations

import argparse
import copy
import dataclasses
import faulthandler
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from frit import _native

type Array = Any
type Data = dict[str, Array]

HANG_SECONDS = 300
# Programs are small, so that many can be run; a private option streams them all the same.
OPTIONS = {"frit__budgets": "scores=1"}
TF32_ROUNDING = 2.0**-11
# Exponentials may flush what is below this, relative to a row's largest weight.
FLUSHED = 2.0**-116
# How many times the estimated effect of rounding a result may be off by.
MARGIN = 4


def rounding(dtype: str) -> float:
    return float(jnp.finfo(dtype).eps) / 2


def rounded(x: Array, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(x).astype(jnp.dtype(dtype)).astype(np.float64)


def root_sum_square(a: Array, b: Array) -> Array:
    """The size of a matmul's elements when its terms do not conspire to cancel."""
    return np.sqrt(np.square(a) @ np.square(b))


def largest(dtype: str) -> float:
    return float(jnp.finfo(dtype).max)


class Scores:
    """Scores in f64 on their way through a program, with bounds on what its roundings may have done to them."""

    def __init__(self, value: Array, error: Array, dtype: str) -> None:
        self.value, self.error, self.dtype = value, error, dtype
        # The derivative by the product of queries and keys.
        self.slope, self.slope_error = np.ones(value.shape), np.zeros(value.shape)
        self.may_overflow = np.zeros(value.shape, bool)
        self.become(value)

    def become(self, value: Array, slope: float = 1.0) -> None:
        """Takes the result of an operation that has a constant derivative."""
        is_finite = np.isfinite(value)
        self.error = np.where(is_finite, self.error * slope + 2 * rounding(self.dtype) * np.abs(value), 0)
        self.may_overflow |= is_finite & (np.abs(value) + self.error > largest(self.dtype))
        self.value, self.slope, self.slope_error = value, self.slope * slope, self.slope_error * slope

    def fill(self, mask: Array, fill: float) -> None:
        self.value, self.may_overflow = np.where(mask, self.value, fill), self.may_overflow & mask
        self.error, self.slope, self.slope_error = (x * mask for x in (self.error, self.slope, self.slope_error))

    def minimum(self, limits: Array, fill: float) -> None:
        is_close = limits & (np.abs(self.value - fill) <= self.error)
        self.slope_error = self.slope_error + is_close * self.slope
        self.fill(~limits | is_close | (self.value < fill), fill)

    def cap(self, cap: float) -> None:
        tanh, last_place = np.tanh(self.value / cap), 8 * rounding(self.dtype)
        steepest = 1 - np.tanh(np.maximum(np.abs(self.value) - self.error, 0) / cap) ** 2
        flattest = 1 - np.tanh((np.abs(self.value) + self.error) / cap) ** 2
        self.slope_error = self.slope_error * steepest + self.slope * (steepest - flattest + last_place)
        self.error = np.minimum(self.error * steepest, 2 * cap) + last_place * cap * np.abs(tanh)
        self.value, self.slope = cap * tanh, self.slope * (1 - tanh**2)
        self.may_overflow[:] = False

    def softmax(self) -> tuple[Array, Array]:
        """The weights, and their error. They are NaN in a row whose maximum may overflow."""
        place = self.value.argmax(-1, keepdims=True)
        peak, peak_error, is_lost = (
            np.take_along_axis(x, place, -1) for x in (self.value, self.error, self.may_overflow)
        )
        distance = np.where(is_lost, np.nan, self.value - peak)
        # Scores with one value and one history, such as fills, are rounded alike.
        is_twin = (distance == 0) & (self.error == peak_error)
        error = np.where(is_twin | np.isinf(distance), 0, self.error + peak_error - rounding(self.dtype) * distance)
        weights, high, low = (np.exp(np.minimum(distance + shift, 300)) for shift in (0, error, -error))
        spread = np.minimum(high / total(low), 1) - low / total(high)
        return weights / total(weights), spread


def total(x: Array) -> Array:
    return x.sum(-1, keepdims=True)


def shifted(s: Array) -> Array:
    return s - lax.stop_gradient(s.max(-1, keepdims=True))


def normalised(e: Array) -> Array:
    return e / total(e)


def with_saved_maximum(s: Array) -> Array:
    return normalised(jnp.exp(s - checkpoint_name(lax.stop_gradient(s.max(-1, keepdims=True)), "maximum")))


SOFTMAXES: dict[str, Callable[[Array], Array]] = {
    "softmax": jax.nn.softmax,
    "log_softmax": lambda s: jnp.exp(jax.nn.log_softmax(s)),
    "logsumexp": lambda s: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True)),
    "differentiated maximum": lambda s: normalised(jnp.exp(s - s.max(-1, keepdims=True))),
    "reciprocal": lambda s: jnp.exp(shifted(s)) * (1 / total(jnp.exp(shifted(s)))),
    "base 2": lambda s: normalised(jnp.exp2(shifted(s) * np.log2(np.e).item())),
    "saved maximum": with_saved_maximum,
}


@dataclasses.dataclass
class Expected:
    value: Array
    """NaN where the program leaves it open, unless `is_nan` says that it must be."""
    error: Array
    is_nan: Array = False


class Program:
    """A random program, its arguments, and its meaning in f64."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.words: list[str] = []
        self.data: Data = {}
        self.steps: list[Callable[[Array, Data], Array]] = []
        self.choose_operands()
        chances = [(self.add_scale, 0.7), (self.add_scale, 0.3), (self.add_mask, 0.9), (self.add_mask, 0.3)]
        chances += [(self.add_bias, 0.25), (self.add_cap, 0.15), (self.add_cast, 0.2)]
        for add, chance in (chances[k] for k in self.rng.permutation(len(chances))):
            if self.rng.random() < chance:
                add()
        self.choose_softmax()
        self.choose_factors()
        self.has_gradient = self.rng.random() < 0.65
        self.has_mean_score = not self.has_gradient and self.rng.random() < 0.3
        self.is_checkpointed = self.has_gradient and (self.softmax == "saved maximum" or self.rng.random() < 0.1)
        flags = {"gradient": self.has_gradient, "checkpoint": self.is_checkpointed, "mean score": self.has_mean_score}
        self.words += [word for word, is_set in flags.items() if is_set]

    def pick[T](self, *choices: T) -> T:
        return choices[self.rng.integers(len(choices))]

    def argument(self, array: Array, dtype: str = "bool") -> str:
        name = f"x{len(self.data)}"
        self.data[name] = np.asarray(array).astype(jnp.dtype(dtype))
        return name

    def choose_operands(self) -> None:
        self.queries = self.pick(64, 130, 192, 200)
        self.keys = self.pick(self.queries, self.queries, self.queries, 70, 250)
        width, heads = self.pick(8, 16, 16, 16, 24, 32, 32, 64, 128), self.pick(1, 1, 2)
        self.dtype = self.pick(*["float32"] * 5, *["bfloat16"] * 3, "float16", "float16", "float64")
        wide = "float64" if self.dtype == "float64" else "float32"
        self.scores_dtype = self.pick(wide, wide, self.dtype)
        self.values_dtype = self.pick(self.dtype, self.dtype, "float16") if self.dtype == "float32" else self.dtype
        self.precision = self.pick(None, "highest")
        limit = 3e2 if self.scores_dtype == "float16" else 1e7 if self.dtype == "float16" else 1e11
        size = min(self.pick(1, 1, 1, 3, 3, 15, 1e4, 1e7, 1e11), limit)
        self.words.append(f"{self.dtype}{[heads, self.queries, self.keys, width]} to {self.scores_dtype} of {size:g}")
        self.words.append(f"{self.values_dtype} values, precision {self.precision}")
        q, k, v, g = (
            self.rng.standard_normal((heads, n, width)) for n in (self.queries, self.keys, self.keys, self.queries)
        )
        if self.rng.random() < 0.1:
            q, k, size = np.abs(q), -np.abs(k), size / width**0.5
            self.words.append("all negative")
        self.q, self.k = ((x * (size / width**0.5) ** 0.5).astype(jnp.dtype(self.dtype)) for x in (q, k))
        self.v, self.g = (x.astype(jnp.dtype(self.values_dtype)) for x in (v, g))

        q, k = self.q.astype(np.float64), self.k.astype(np.float64)
        uses_tf32 = self.dtype == "float32" and self.precision is None and jax.devices()[0].device_kind != "cpu"
        self.factor_rounding = TF32_ROUNDING * uses_tf32
        self.dtypes = {self.dtype, self.scores_dtype, self.values_dtype}
        error = 2 * self.factor_rounding * root_sum_square(q, k.mT) + 4 * rounding(wide) * (np.abs(q) @ np.abs(k.mT))
        self.scores = Scores(q @ k.mT, error, self.scores_dtype)

    def mask(self) -> tuple[Callable[[Data], Array], Array]:
        """A mask as the program makes it, and as an array."""
        offset, cut = self.pick(0, 0, 0, -1, 5, self.keys - self.queries), int(self.rng.integers(1, 100))
        query, key = np.arange(self.queries)[:, None], np.arange(self.keys)
        of_positions: dict[str, Callable[[Array], Array]] = {
            "causal": lambda ahead: ahead <= offset,
            "window": lambda ahead: (ahead <= offset) & (ahead > offset - cut),
            "backward": lambda ahead: ahead >= offset,
        }
        of_data = {
            "left padding": key >= cut,
            "right padding": key < self.keys - cut,
            "padded queries": (key < self.keys - cut) & (query < self.queries - cut),
            "documents": key // cut == query // cut,
            "holes": self.rng.random((len(self.q), self.queries, self.keys)) < 0.7,
        }
        shape, padding = self.pick("causal", "causal", *of_positions), self.pick("left padding", *of_data)
        kinds = self.pick((shape,), (shape,), (padding,), (shape, padding))
        self.words.append(" and ".join(kinds) + f" ({offset}, {cut})")
        test = of_positions[shape] if shape in kinds else lambda _: True
        name = self.argument(of_data[padding]) if padding in kinds else None

        def make(data: Data, xp: Any = jnp) -> Array:
            mask = test(xp.arange(self.keys) - xp.arange(self.queries)[:, None])
            return mask if name is None else mask & data[name]

        return make, make(self.data, np)

    def add_scale(self) -> None:
        scores, how = self.scores, self.pick("times", "times", "over", "over", "over an argument")
        number = float(rounded(self.pick(0.7, 0.125, 32**-0.5, 1.3, 4.0, 1e-3 if how == "times" else 3), scores.dtype))
        name = self.argument(number, scores.dtype)
        self.words.append(f"{how} {number:g}")
        spellings: dict[str, Callable[[Array, Data], Array]] = {
            "times": lambda s, _: s * number,
            "over": lambda s, _: s / number,
            "over an argument": lambda s, data: s / data[name],
        }
        self.steps.append(spellings[how])
        slope = number if how == "times" else 1 / number
        scores.become(scores.value * slope, slope)

    def add_mask(self) -> None:
        scores, (make, mask), lowest = self.scores, self.mask(), -largest(self.scores.dtype)
        # Beyond the range of f32, the reference itself would overflow.
        lowest = max(lowest, -largest("float32"))
        fill = self.pick(*np.maximum([-1e4, -1e9, -1e9, -1e20, -1e30, 0.7 * lowest, lowest], lowest), -np.inf)
        fill = float(rounded(fill, scores.dtype))
        how = self.pick(
            "where", "where", "where", "argument", "added", "minimum", "added" if fill < lowest else "blend"
        )
        name = self.argument(fill, scores.dtype)
        self.words.append(f"{how} {fill:g}")
        spellings: dict[str, Callable[[Array, Data], Array]] = {
            "where": lambda s, data: jnp.where(make(data), s, fill),
            "argument": lambda s, data: jnp.where(make(data), s, data[name]),
            "added": lambda s, data: s + jnp.where(make(data), 0, fill).astype(s.dtype),
            "blend": lambda s, data: s + (1 - make(data).astype(s.dtype)) * fill,
            "minimum": lambda s, data: jnp.minimum(s, jnp.where(make(data), np.inf, fill).astype(s.dtype)),
        }
        self.steps.append(spellings[how])
        if how in ("added", "blend"):
            scores.become(scores.value + np.where(mask, 0, fill))
        elif how == "minimum":
            scores.minimum(~mask, fill)
        else:
            scores.fill(mask, fill)

    def add_bias(self) -> None:
        shape = self.pick((self.keys,), (self.queries, self.keys), (len(self.q), 1, self.keys))
        name = self.argument(self.rng.standard_normal(shape) * self.pick(1, 10), self.scores.dtype)
        self.words.append(f"bias {list(shape)}")
        self.steps.append(lambda s, data: s + data[name])
        self.scores.become(self.scores.value + self.data[name].astype(np.float64))

    def add_cap(self) -> None:
        cap = self.pick(4.0, 30.0)
        self.words.append(f"cap {cap:g}")
        self.steps.append(lambda s, _: cap * jnp.tanh(s / cap))
        self.scores.cap(cap)

    def add_cast(self) -> None:
        if self.dtype != "float64":
            self.scores.dtype = dtype = self.pick("float32", "float32", "bfloat16")
            self.dtypes.add(dtype)
            self.words.append(f"cast to {dtype}")
            self.steps.append(lambda s, _: s.astype(dtype))
            self.scores.become(self.scores.value)

    def choose_softmax(self) -> None:
        self.softmax = self.pick("softmax", "softmax", "softmax", "where", "where", "renormalised", *SOFTMAXES)
        if self.softmax == "renormalised" and self.scores.dtype == "float16":
            self.softmax = "where"
        self.words.append(self.softmax)
        self.make_visible: Callable[[Data], Array] | None = None
        self.visible: Array = np.True_
        if self.softmax not in SOFTMAXES:
            self.make_visible, self.visible = self.mask()

    def choose_factors(self) -> None:
        """What is done to the weights before they are cast to the type of the values."""
        self.after = self.pick("", "", "", "", "dropout", "multiplied dropout", "factors")
        if self.after == "factors" and self.dtypes - {self.values_dtype} != {"float32"}:
            self.after = ""
        self.words += [self.after] if self.after else []
        self.kept: Array = np.True_
        self.factor: Array = np.ones((1, 1))
        if self.after == "factors":
            sizes, shapes = self.pick((1, 1), (1e5, 1e-4), (1e-8, 1e8)), [(self.keys,), (self.queries, 1)]
            for name, size, shape in zip(("per key", "per query"), sizes, shapes, strict=True):
                self.data[name] = (size * self.rng.uniform(0.5, 2, shape)).astype(np.float32)
                self.factor = self.factor * self.data[name]
        elif self.after:
            self.data["kept"] = self.kept = self.rng.random((len(self.q), self.queries, self.keys)) < 0.75
            self.factor = self.kept / 0.75

    def attend(self, q: Array, k: Array, v: Array, data: Data) -> tuple[Array, Array]:
        s = jnp.einsum("hqd,hkd->hqk", q, k, precision=self.precision, preferred_element_type=self.scores_dtype)
        for step in self.steps:
            s = step(s, data)
        if self.make_visible is None:
            weights = SOFTMAXES[self.softmax](s)
        elif self.softmax == "where":
            weights = jax.nn.softmax(s, where=self.make_visible(data))
        else:
            weights = normalised(jnp.where(self.make_visible(data), jnp.exp(shifted(s)), 0))
        mean_score = total(weights * s)
        if self.after == "dropout":
            weights = jnp.where(data["kept"], weights / 0.75, 0)
        elif self.after == "multiplied dropout":
            weights = weights * data["kept"] / 0.75
        elif self.after == "factors":
            weights = weights * data["per key"] * data["per query"]
        return jnp.einsum("hqk,hkd->hqd", weights.astype(v.dtype), v, precision=self.precision), mean_score

    def __call__(self, q: Array, k: Array, v: Array, g: Array, data: Data) -> Data:
        if not self.has_gradient:
            out, mean_score = self.attend(q, k, v, data)
            return {"out": out} | ({"mean score": mean_score} if self.has_mean_score else {})

        def attend(q: Array, k: Array, v: Array) -> Array:
            return self.attend(q, k, v, data)[0]

        policy = jax.checkpoint_policies.save_only_these_names("maximum")
        out, pull = jax.vjp(jax.checkpoint(attend, policy=policy) if self.is_checkpointed else attend, q, k, v)
        return dict(zip(("out", "dq", "dk", "dv"), (out, *pull(g)), strict=True))

    def weights(self, last_place: float) -> tuple[Array, Array, Array]:
        """The softmax, the error of each weight, and the relative error that the weights of a row share."""
        scores = copy.copy(self.scores)
        scores.fill(self.visible, -np.inf)
        weights, error = scores.softmax()
        peak, shared = scores.value.max(-1, keepdims=True), np.full((1, 1), 4 * last_place)
        if self.softmax == "where":
            weights, error = np.where(self.visible, weights, 0), np.where(self.visible, error, 0)
        elif self.softmax == "renormalised":
            # The program's exponentials, or the square of their sum, may underflow.
            highest = (self.scores.value + self.scores.error).max(-1, keepdims=True)
            lowest = (scores.value - scores.error).max(-1, keepdims=True)
            is_lost = ~(highest - lowest < 35) | self.scores.may_overflow.all(-1, keepdims=True)
            weights, error = np.where(is_lost, np.nan, weights), error + weights * last_place * (highest - lowest)
        elif self.softmax == "logsumexp":
            # It adds the logarithm of the sum to the maximum, and rounds.
            lost = np.minimum(rounding(scores.dtype) * np.abs(peak), np.log(self.keys))
            shared = shared + np.expm1(lost)
        return weights, error + shared * (weights + error), shared

    def expected(self) -> dict[str, Expected]:
        q, k, v, g = (x.astype(np.float64) for x in (self.q, self.k, self.v, self.g))
        of_sums = rounding("float64" if self.dtype == "float64" else "float32") * max(self.queries, self.keys) ** 0.5
        last_place = max(self.factor_rounding, of_sums, *map(rounding, self.dtypes))
        underflow = max(float(jnp.finfo(dtype).smallest_subnormal) for dtype in self.dtypes) + FLUSHED
        scores, (p, p_error, shared) = self.scores, self.weights(last_place)
        is_dropped = ~self.kept & (self.after == "dropout")
        w, w_error = (
            np.where(is_dropped, 0, p * self.factor),
            np.where(is_dropped, 0, p_error * self.factor) + underflow,
        )

        out = w @ v
        is_empty = np.where(self.visible, scores.value, -np.inf).max(-1, keepdims=True) == -np.inf
        is_nan = is_empty & np.isnan(out) & ~scores.may_overflow.any()
        results = {"out": Expected(out, root_sum_square(w_error, v) + shared * np.abs(out), is_nan)}
        if self.has_mean_score:
            # A score that overflows makes this NaN, even with no weight.
            s = np.where(scores.may_overflow, np.nan, scores.value)
            error = total(p_error * np.abs(s) + (p + p_error) * scores.error) + underflow
            results["mean score"] = Expected(total(p * s), error)
        if self.has_gradient:
            dp, size = g @ v.mT * self.factor, (root_sum_square(g, v.mT) + np.abs(g @ v.mT)) * self.factor
            mean = total(p * dp)
            mean_error = np.sqrt(total(np.square(p_error * size))) + shared * np.abs(mean) + underflow * self.keys
            ds, steepest = p * (dp - mean) * scores.slope, scores.slope + scores.slope_error
            ds_error = (p_error * steepest + p * scores.slope_error) * (size + np.abs(mean)) + underflow * (
                1 + steepest
            )
            # The error of the mean is shared by a row, and a differentiated maximum gives all of it to one key.
            is_peak = scores.value + scores.error >= (scores.value - scores.error).max(-1, keepdims=True)
            drift = mean_error * steepest * (p + p_error + is_peak * (self.softmax == "differentiated maximum"))
            results |= {
                "dq": Expected(ds @ k, root_sum_square(ds_error, k) + drift @ np.abs(k) + shared * np.abs(ds @ k)),
                "dk": Expected(ds.mT @ q, root_sum_square((ds_error + drift).mT, q)),
                "dv": Expected(w.mT @ g, root_sum_square(w_error.mT, g)),
            }
        return results


def fault(name: str, result: jax.Array, want: Expected) -> str | None:
    got, dtype = np.asarray(result).astype(np.float64), result.dtype.name
    allowed = MARGIN * (want.error + rounding(dtype) * np.abs(want.value)) + float(jnp.finfo(dtype).smallest_subnormal)
    is_known = np.abs(want.value) + allowed < largest(dtype)
    wrong = np.argwhere(is_known & ~(np.abs(got - want.value) <= allowed) | want.is_nan & ~np.isnan(got))
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    return (
        f"{name} is wrong in {len(wrong)} places: {list(at)} is {got[at]:g}, not {want.value[at]:g} ± {allowed[at]:g}"
    )


@dataclasses.dataclass
class Outcome:
    faults: list[str]
    is_streamed: bool
    description: str


def is_streamed(compiled: Any) -> bool:
    kernels = _native.inspect("report", compiled.runtime_executable().fingerprint)["kernels"]
    return any("grid" in kernel["name"] for kernel in kernels)


def run(seed: int) -> Outcome:
    with np.errstate(all="ignore"):
        program = Program(seed)
        args, description = (program.q, program.k, program.v, program.g, program.data), "; ".join(program.words)
        try:
            with jax.enable_x64(program.dtype == "float64"):
                compiled: Any = jax.jit(program).lower(*args).compile(OPTIONS)
                results = jax.block_until_ready(compiled(*args))
        except jax.errors.JaxRuntimeError as failure:
            return Outcome([str(failure).strip().partition("\n")[0][:300]], False, description)
        faults = [fault(name, results[name], want) for name, want in program.expected().items()]
    return Outcome(list(filter(None, faults)), is_streamed(compiled), description)


def test(seed: int) -> Outcome:
    """Runs one program in a worker, which ends if the program hangs."""
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    try:
        return run(seed)
    finally:
        faulthandler.cancel_dump_traceback_later()
        jax.clear_caches()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=100, help="how many programs")
    parser.add_argument("--seed", type=int, default=0, help="the first program's seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    options = parser.parse_args()
    os.environ |= {"JAX_PLATFORMS": "frit", "FRIT_CACHE": "off", "FRIT_STRICT": "1", "OPENBLAS_NUM_THREADS": "1"}
    if os.environ.get("FRIT_DEVICE") == "sim":
        # The simulator has no driver, so this keeps it from assembling kernels only to report their names.
        os.environ["FRIT_ASSEMBLER"] = "driver"

    start, seeds = time.monotonic(), range(options.seed, options.seed + options.count)
    failed, streamed = [], 0
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as workers:
        for seed, outcome in zip(seeds, workers.map(test, seeds), strict=True):
            streamed += outcome.is_streamed
            if outcome.faults:
                failed.append(seed)
                print(f"seed {seed}: {outcome.description}", *outcome.faults, sep="\n    ", flush=True)
    print(f"{len(seeds) - len(failed)} of {len(seeds)} programs pass, in {time.monotonic() - start:.0f} s")
    print(f"{streamed} were streamed")
    if failed:
        print("failing seeds:", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
