"""Calls from a compiled program back into Python."""

import functools
import gc
import itertools
import time
import weakref

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from support import assert_still_works, on_frit, python, whole_numbers

import frit

pytestmark = pytest.mark.both_versions


def test_a_pure_callback_takes_and_gives_arrays():
    def host(x, flags):
        return np.asarray(x).T * 2, ~np.asarray(flags)

    def f(x):
        shapes = jax.ShapeDtypeStruct((3, 2), x.dtype), jax.ShapeDtypeStruct((2,), bool)
        doubled, flags = jax.pure_callback(host, shapes, x + 1, x[:, 0] > 0)
        return doubled - 1, flags

    x = whole_numbers("float32", 2, 3)
    doubled, flags = on_frit(f, x)
    np.testing.assert_array_equal(doubled, 2 * x.T + 1)
    np.testing.assert_array_equal(flags, x[:, 0] <= 0)


def test_ordered_effects_keep_their_order_in_loops_and_across_calls():
    seen = []

    def note(value):
        io_callback(lambda value: seen.append(int(value)), None, value, ordered=True)

    @jax.jit
    def count(start):
        note(-start)
        lax.fori_loop(0, 3, lambda i, _: note(start + i), None)

    count(10)
    count(20)
    jax.effects_barrier()
    assert seen == [-10, 10, 11, 12, -20, 20, 21, 22]


def test_only_the_taken_branch_calls_back():
    seen = []

    @jax.jit
    def f(x):
        lax.cond(x > 0, lambda: jax.debug.callback(lambda x: seen.append(int(x)), x), lambda: None)

    for x in 3, -4, 5:
        f(x)
    jax.effects_barrier()
    assert seen == [3, 5]


def test_an_exception_keeps_its_message():
    def host(x):
        raise ValueError("the sensor is offline")

    with pytest.raises(Exception, match="the sensor is offline"):
        on_frit(lambda x: jax.pure_callback(host, x, x), np.float32(1))
    assert_still_works()


def test_a_result_of_the_wrong_shape_is_refused():
    with pytest.raises(Exception, match="Incorrect output shape"):
        on_frit(lambda x: jax.pure_callback(lambda x: np.zeros(5, np.float32), x, x), np.ones(3, np.float32))
    assert_still_works()


def test_an_equinox_error_fires_only_when_it_should():
    root = jax.jit(lambda x: jnp.sqrt(equinox.error_if(x, x < 0, "no root of a negative number")))
    assert root(4.0) == 2
    with pytest.raises(Exception, match="no root of a negative number"):
        root(-4.0).block_until_ready()
    assert root(9.0) == 3


def test_printing_works_when_only_frit_is_selected():
    done = python("-c", "import jax; jax.jit(lambda x: jax.debug.print('x is {}', x + 1))(2)", JAX_PLATFORMS="frit")
    assert (done.returncode, done.stdout) == (0, "x is 3\n"), done.stderr


def test_printing_from_loops_branches_batches_and_gradients(capsys):
    def show(label, x):
        jax.debug.print(label + " {}", x, ordered=True)
        return x

    def f(x):
        x = lax.while_loop(lambda x: show("test", x) < 3, lambda x: x + 2, x)
        x, _ = lax.scan(lambda x, i: (lax.switch(i, [lambda: show("even", x), lambda: -x]), None), x, jnp.arange(2))
        return jax.vmap(lambda k: show("each", k * x))(jnp.arange(1, 3)), jax.grad(lambda y: show("grad", y * y))(3.0)

    batch, slope = on_frit(f, 0)
    jax.effects_barrier()
    assert (list(batch), slope) == ([-4, -8], 6)
    lines = ["test 0", "test 2", "test 4", "even 4", "each -4", "each -8", "grad 9.0"]
    assert capsys.readouterr().out.splitlines() == lines


def test_a_callback_with_effects_is_neither_dropped_nor_merged_nor_hoisted():
    counter = itertools.count()

    def draw():
        return io_callback(lambda: np.int32(next(counter)), jax.ShapeDtypeStruct((), np.int32))

    def f():
        draw()
        return lax.scan(lambda *_: (None, draw() + draw()), None, length=3)[1]

    assert len(set(on_frit(f))) == 3
    assert next(counter) == 7


def test_a_pure_callback_steers_a_loop():
    def steps_to_one(n):
        step = functools.partial(jax.pure_callback, lambda n: np.int32(3 * n + 1 if n % 2 else n // 2), n)
        return lax.while_loop(lambda state: state[0] > 1, lambda state: (step(state[0]), state[1] + 1), (n, 0))[1]

    assert on_frit(steps_to_one, np.int32(6)) == 8


@pytest.mark.parametrize("dtype", ["bool", "int4", "float8_e4m3fn", "bfloat16", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_a_callback_passes_every_kind_of_array(dtype, shape):
    x = whole_numbers(dtype, *shape)
    x = x * np.complex64(1 + 2j) if dtype == "complex64" else x
    flipped = on_frit(lambda x: jax.pure_callback(lambda x: np.flip(np.asarray(x)), x, x), x)
    np.testing.assert_array_equal(flipped, np.flip(x), strict=True)


def test_a_callback_may_itself_compile_and_call():
    def host(x):
        return jax.jit(jnp.cumsum)(jax.device_put(x, jax.devices("frit")[0]))

    np.testing.assert_array_equal(on_frit(lambda x: jax.pure_callback(host, x, x + 1), np.arange(3)), [1, 3, 6])


def test_ordered_effects_go_on_after_one_has_failed():
    seen = []

    def note(value):
        if value == 2:
            raise KeyError("no second sample")
        seen.append(int(value))

    @jax.jit
    def count(start):
        lax.fori_loop(0, 3, lambda i, _: io_callback(note, None, start + i, ordered=True), None)

    with pytest.raises(jax.errors.JaxRuntimeError, match="no second sample"):
        count(1)
    count(10)
    jax.effects_barrier()
    assert seen == [1, 10, 11, 12]


def test_a_callback_is_freed_with_its_function():
    def host(x):
        return x

    function, alive = jax.jit(lambda x, host=host: jax.pure_callback(host, x, x)), weakref.ref(host)
    assert function(1) == 1
    del function, host
    jax.clear_caches()
    gc.collect()
    assert alive() is None


def check_at(step, i):
    def fail():
        raise ValueError("diverged")

    lax.cond(jnp.any(i == step), lambda: io_callback(fail, None), lambda: None)


def checked(i, x):
    check_at(3, i)
    return jnp.sin(x) + 0.5


def check_of_data(_, carry):
    check_at(3, carry[0])
    return carry[0] + 1, jnp.sin(carry[1])


def error_if_late(_, carry):
    t, x = carry
    return t + 1, equinox.error_if(jnp.sin(x), t > 3, "diverged")


def nested(x):
    return lax.fori_loop(0, 10**5, lambda i, x: lax.fori_loop(0, 10**5, lambda j, x: checked(i + j, x), x), x)


# Each would take hours.
ENDLESS = {
    "counted": lambda x: lax.fori_loop(0, 2 * 10**9, checked, x),
    "prime": lambda x: lax.fori_loop(0, 2**31 - 1, checked, x),
    "stacked": lambda x: lax.scan(
        lambda x, i: (lax.fori_loop(0, 20_000, lambda _, x: jnp.sin(x), checked(i, x)), x[0]), x, jnp.arange(10**6)
    ),
    "nested": nested,
    "few epochs": lambda x: lax.fori_loop(
        0, 4, lambda e, x: lax.fori_loop(0, 5 * 10**8, lambda j, x: checked(e * 5 * 10**8 + j, x), x), x
    ),
    "batch": lambda x: lax.fori_loop(0, 2 * 10**9, check_of_data, (-jnp.arange(len(x)), x)),
    "vmap": jax.vmap(lambda x: lax.fori_loop(0, 2 * 10**9, error_if_late, (x, x))),
    "switch": lambda x: lax.fori_loop(
        0, 2 * 10**9, lambda i, x: lax.switch(i % 4, [jnp.sin, jnp.cos, jnp.tanh, functools.partial(checked, i)], x), x
    ),
    "while": lambda x: lax.while_loop(lambda c: c[1][0] < 9, lambda c: (c[0] + 1, checked(*c)), (0, x)),
    "branch": lambda x: lax.cond(x[0] > 0, nested, lambda x: x, x),
}


@pytest.mark.devices("cpu", "gpu")
@pytest.mark.parametrize("name", ENDLESS)
def test_a_long_loop_leaves_at_the_first_callback_that_is_due(name):
    x = jnp.ones(1024)
    compiled = jax.jit(ENDLESS[name]).lower(x).compile()
    start = time.monotonic()
    with pytest.raises(Exception, match="diverged"):
        jax.block_until_ready(compiled(x))
    assert time.monotonic() - start < 5


@pytest.mark.devices("cpu", "gpu")
@pytest.mark.parametrize("steps", [12_000_000, 12_000_017])
@pytest.mark.parametrize("period", [2_500_000, 20_000_000])
def test_a_long_loop_with_a_progress_bar_takes_each_step_once(steps, period):
    seen = []

    def step(x, i):
        lax.cond((i + 1) % period == 0, lambda: io_callback(lambda i: seen.append(int(i)), None, i), lambda: None)
        return x + i, x

    total, partial = on_frit(lambda x: lax.scan(step, x, jnp.arange(steps)), np.int32(0))
    assert seen == list(range(period - 1, steps, period))
    np.testing.assert_array_equal(np.append(partial[1:], total), np.cumsum(np.arange(steps), dtype=np.int32))


def test_a_loop_goes_on_as_a_kernel_between_callbacks():
    seen = []

    def step(i, x):
        lax.cond(i % 400 == 399, lambda: io_callback(lambda x: seen.append(int(x)), None, x[0]), lambda: None)
        return x + 1

    def run(x):
        return lax.fori_loop(0, 1000, step, x)

    x = np.arange(8, dtype=np.int32)
    np.testing.assert_array_equal(on_frit(run, x), x + 1000)
    assert seen == [399, 799]
    assert sum(kernel.runs for kernel in frit.profile(run, x).kernels) < 40
