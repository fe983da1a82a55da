"""A third suite, of whole programs and primitives: `bench.py cuda frit --full --suite bench/programs.py`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bench import Case, workload

Tree = Any
TF32 = 1e-2  # XLA:GPU multiplies float32 matrices in TF32 by default


def normal(*shape: int, scale: float = 1.0, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * np.float32(scale)


def integers(limit: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(0, limit, shape, dtype=np.int32)


@workload("whole")
def state_space(full: bool) -> Case:
    """The gradient of a selective state-space layer, whose recurrence is an associative scan."""
    batch, length, width, states = (8, 1024, 256, 16) if full else (2, 128, 32, 8)

    def loss(params: Tree, x: Array) -> Array:
        decay, into, out_of, step = params
        dt = jax.nn.softplus(x @ step)[..., None]
        a, b = jnp.exp(-dt * jnp.exp(decay)), dt * x[..., None] * (x @ into)[:, :, None]
        _, h = lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, b), axis=1)
        return ((h * (x @ out_of)[:, :, None]).sum(-1) ** 2).mean()

    scale = width**-0.5
    params = [normal(width, n, scale=scale, seed=i) for i, n in enumerate((states, states, states, width))]
    return Case(jax.value_and_grad(loss), (params, normal(batch, length, width)), TF32)


@workload("whole")
def spectral_step(full: bool) -> Case:
    """Ten steps of two-dimensional flow, by its vorticity."""
    n = 1024 if full else 128
    waves = np.meshgrid(np.fft.fftfreq(n, 1 / n), np.fft.rfftfreq(n, 1 / n), indexing="ij")
    kx, ky = (numbers.astype(np.float32) for numbers in waves)
    squares = np.maximum(kx**2 + ky**2, 1)

    def run(vorticity: Array) -> Array:
        def step(_: Array, w: Array) -> Array:
            u, v, wx, wy = (jnp.fft.irfft2(1j * f) for f in (ky * w / squares, -kx * w / squares, kx * w, ky * w))
            return (w - 1e-3 * jnp.fft.rfft2(u * wx + v * wy)) * jnp.exp(-1e-5 * squares)

        return jnp.fft.irfft2(lax.fori_loop(0, 10, step, jnp.fft.rfft2(vorticity)))

    return Case(run, (normal(n, n),), 1e-3)


@workload("whole")
def embedding_update(full: bool) -> Case:
    """Adagrad on a table whose rows are looked up very unevenly."""
    rows, width, batch = (262144, 128, 16384) if full else (4096, 32, 512)

    def step(table: Array, squares: Array, ids: Array, targets: Array) -> Tree:
        gradient = jax.grad(lambda table: ((table[ids].mean(1) - targets) ** 2).sum())(table)
        squares = squares + gradient**2
        return table - 0.1 * gradient * lax.rsqrt(squares), squares

    ids = (np.random.default_rng(0).zipf(1.2, (batch, 16)) % rows).astype(np.int32)
    return Case(step, (normal(rows, width), np.ones((rows, width), np.float32), ids, normal(batch, width)), 1e-3)


@workload("whole")
def k_means(full: bool) -> Case:
    points, width, clusters = (1048576, 16, 64) if full else (8192, 8, 16)

    def run(x: Array, centres: Array) -> Array:
        def step(_: Array, centres: Array) -> Array:
            nearest = ((x[:, None] - centres) ** 2).sum(-1).argmin(1)
            counts = jnp.bincount(nearest, length=clusters)
            return jax.ops.segment_sum(x, nearest, clusters) / jnp.maximum(counts, 1)[:, None]

        return lax.fori_loop(0, 10, step, centres)

    centres = normal(clusters, width, scale=4)
    return Case(run, (centres[integers(clusters, points)] + normal(points, width), centres), 1e-3)


@workload("whole")
def normalising_flow(full: bool) -> Case:
    """The gradient of the likelihood under eight affine coupling layers."""
    batch, half, hidden = (16384, 8, 128) if full else (512, 4, 32)

    def loss(layers: Tree, x: Array) -> Array:
        a, b, log_volume = x[:, :half], x[:, half:], jnp.zeros(batch)
        for first, bias, second in layers:
            shift, scale = jnp.split(jnp.tanh(a @ first + bias) @ second, 2, 1)
            a, b, log_volume = b * jnp.exp(jnp.tanh(scale)) + shift, a, log_volume + jnp.tanh(scale).sum(1)
        return ((a * a + b * b).sum(1) / 2 - log_volume).mean()

    shapes = (half, hidden), (hidden,), (hidden, 2 * half)
    layers = [[normal(*shape, scale=0.05, seed=i) for shape in shapes] for i in range(8)]
    return Case(jax.value_and_grad(loss), (layers, normal(batch, 2 * half)), TF32)


@workload("whole")
def residual_network(full: bool) -> Case:
    """A training step with batch normalisation."""
    batch, side, channels = (128, 32, 64) if full else (4, 16, 16)

    def layer(x: Array, kernel: Array, gain: Array) -> Array:
        x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return (x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * gain

    def loss(params: Tree, x: Array, labels: Array) -> Array:
        blocks, head = params
        for first, second in blocks:
            x = jax.nn.silu(x + layer(jax.nn.silu(layer(x, *first)), *second))
        return -jnp.take_along_axis(jax.nn.log_softmax(x.mean((1, 2)) @ head), labels[:, None], 1).mean()

    def step(params: Tree, x: Array, labels: Array) -> Tree:
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, x, labels))

    def weights(seed: int) -> tuple[np.ndarray, np.ndarray]:
        return normal(3, 3, channels, channels, scale=(9 * channels) ** -0.5, seed=seed), np.ones(channels, np.float32)

    params = [(weights(2 * i), weights(2 * i + 1)) for i in range(3)], normal(channels, 10, scale=0.1)
    return Case(step, (params, normal(batch, side, side, channels), integers(10, batch)), TF32)


@workload("parts")
def long_argsort(full: bool) -> Case:
    return Case(jnp.argsort, (normal(1 << 24 if full else 1 << 16),), 0.0)


@workload("parts")
def row_sort(full: bool) -> Case:
    return Case(jnp.sort, (normal(8192 if full else 64, 1000),), 0.0)


@workload("parts")
def top_k(full: bool) -> Case:
    return Case(lambda x: lax.top_k(x, 50), (normal(64 if full else 4, 128000),), 0.0)


@workload("parts")
def prefix_sums(full: bool) -> Case:
    n = 8192 if full else 512
    return Case(lambda x: (jnp.cumsum(x, 0), jnp.cumsum(x, 1), jnp.cumsum(x.ravel())), (integers(9, n, n),), 0.0)


@workload("parts")
def histogram(full: bool) -> Case:
    return Case(lambda x: jnp.bincount(x, length=16), (integers(16, 1 << 24 if full else 1 << 18),), 0.0)


@workload("parts")
def transpose(full: bool) -> Case:
    n = 8192 if full else 1024
    return Case(lambda x: x + x.T, (normal(n, n),), 0.0)


@workload("parts")
def stencil(full: bool) -> Case:
    n = 384 if full else 64
    return Case(lambda u: sum(jnp.roll(u, by, axis) for by in (1, -1) for axis in range(3)) - 6 * u, (normal(n, n, n),))
