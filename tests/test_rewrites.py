"""Ops that arrive whole, and loops whose work is moved: both must still give XLA's results."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import check, normal, on_frit, whole_numbers

import frit


def by_default(function, *args):
    """The function, as JAX expands it for a platform that has no rules of its own."""
    exported = jax.export.export(jax.jit(function), platforms=["other"])(*args)
    return jax.export.Exported(**vars(exported) | {"platforms": ("frit",)}).call


def dumped(function, args, folder, stage):
    jax.jit(function, compiler_options={"frit_dump": str(folder)}).lower(*args).compile()
    (file,) = folder.glob(f"*/*-{stage}.ir")
    return file.read_text()


def draws(seeds):
    return jax.vmap(lambda seed: jax.random.bits(jax.random.split(jax.random.PRNGKey(seed))[1], (3, 11)))(seeds)


def permutations(a):
    lu, pivots, rows = jax.vmap(lax.linalg.lu)(a)
    return lu, pivots, rows, lax.linalg.lu_pivots_to_permutation(pivots, a.shape[1])


@pytest.mark.both_versions
@pytest.mark.parametrize(
    ("function", "argument", "call"),
    [
        (draws, np.arange(5, dtype=np.int32), "frit.threefry"),
        (permutations, normal(3, 4, 4), "frit.lu"),
        (permutations, normal(2, 13, 10), "frit.lu"),
    ],
)
def test_an_op_arrives_whole_and_its_expansion_agrees(function, argument, call):
    assert call in jax.jit(function).lower(argument).as_text()
    check(function, argument, atol=1e-5)
    whole, expanded = (jax.tree.leaves(on_frit(f, argument)) for f in (function, by_default(function, argument)))
    for one, other in zip(whole, expanded, strict=True):
        np.testing.assert_allclose(one.astype(np.float64), other, rtol=0, atol=1e-5)


@pytest.mark.both_versions
@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"])
def test_cumulative_ops_are_scans(name, tmp_path):
    def function(x):
        return jax.vmap(getattr(lax, name), 1)(x), getattr(lax, name)(x, 1, reverse=True)

    check(function, normal(19, 5), rtol=1e-5, atol=1e-5)
    assert dumped(function, [normal(19, 5)], tmp_path, "simplify").count("= scan(") == 2


def collatz(n):
    def step(state):
        n, count, path = state
        return jnp.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1, path.at[count].set(n)

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0, jnp.zeros(20, jnp.int32)))


def test_mapped_loops_with_stacks():
    def nested(n):
        return lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] - 7, s[1] + collatz(s[0])[1]), (n, 0))

    check(jax.vmap(jax.vmap(lambda n: (collatz(n), nested(n)))), np.arange(33, dtype=np.int32).reshape(3, 11))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("width", [3, 33])
def test_products_and_sums_leave_a_scan(width, reverse, tmp_path):
    def loss(params, xs):
        def step(h, x):
            h = jnp.tanh(x @ params[0] + (params[1] @ x.T).T + h @ params[2] + params[3])
            return h, h.mean(0)

        means = lax.scan(step, jnp.zeros((9, width)), xs, reverse=reverse)[1]
        return (means**2).sum(), means

    params = [normal(*shape) / 6 for shape in [(32, width), (width, 32), (width, width), (width,)]]
    gradient, args = jax.grad(loss, has_aux=True), (params, normal(11, 9, 32))
    check(gradient, *args, rtol=1e-4, atol=1e-5)
    # The ops inside loops are indented twice. Every product there keeps the batch of 9, and nothing is reduced.
    inside = [line for line in dumped(gradient, args, tmp_path, "batch-steps").splitlines() if line.startswith("    %")]
    products = [line for line in inside if "= dot(" in line]
    assert all(re.search(r": f32\[[\d,]*9", line) for line in products), products
    assert not any("= reduce(" in line for line in inside)
    assert width < 32 or len(products) == 2


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(("steps", "reverse"), [(602, False), (601, True)])
def test_a_long_scan_runs_in_chunks(steps, reverse, tmp_path):
    def run(w, xs):
        def step(h, x):
            h = jnp.maximum(h - 1, x @ w)
            return h, h[:, 0].sum()

        return lax.scan(step, jnp.zeros((64, 1024)), xs, reverse=reverse)

    args = whole_numbers("float32", 16, 1024), whole_numbers("float32", steps, 64, 16)
    check(run, *args)
    after = dumped(run, args, tmp_path, "batch-steps")
    # A loop over chunks, one inside it, and one for the iterations that a prime count leaves over.
    assert after.count("= while(") == (3 if steps == 601 else 2)
    assert f"f32[{steps},64,1024]" not in after


def test_a_rare_callback_runs_once_and_costs_nothing_until_then():
    seen = []

    def run(x):
        def step(i, x):
            lax.cond(
                (x == 7).any(), lambda: jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True), lambda: None
            )
            return x + 1

        return lax.fori_loop(0, 100, step, x)

    for start, calls in [(8, []), (-20, list(range(18, 28)))]:
        x = np.arange(start, start + 10, dtype=np.int32)
        np.testing.assert_array_equal(on_frit(run, x), x + 100)
        jax.effects_barrier()
        assert seen == calls
    assert frit.explain(run, x).launches <= 5
