"""Memory that nothing uses goes back to the device, and programs work as before afterwards."""

import pytest
from support import ROOT, python

START = """
import os, time
import jax, jax.numpy as jnp, numpy as np

def held():
    return jax.devices()[0].memory_stats()["pool_bytes"] >> 20

def falls_below(mib):
    deadline = time.monotonic() + 5
    while held() >= mib and time.monotonic() < deadline:
        time.sleep(0.05)
    return held() < mib
"""


def run(script):
    done = python("-c", START + script)
    assert done.returncode == 0, done.stderr


def test_live_arrays_stay_and_a_repeated_call_follows_its_new_addresses():
    run("""
@jax.jit
def steps(x):
    for _ in range(8):
        x = jax.lax.optimization_barrier(x * 2 + 1)
    return x

live, large = jnp.arange(1000), jax.device_put(np.ones(96 << 20, np.uint8))
before = [np.asarray(steps(live)) for _ in range(5)]
del large
assert held() >= 96 and falls_below(8), held()
for result in before + [steps(live) for _ in range(5)]:
    np.testing.assert_array_equal(result, np.arange(1000) * 256 + 255)
""")


def test_the_constants_of_a_loaded_program_leave_and_return():
    run("""
table = np.random.default_rng(0).integers(1000, size=5 << 20, dtype=np.int32)
look_up = jax.jit(lambda i: jnp.asarray(table)[i]).lower(0).compile()
assert int(look_up(77)) == table[77]
assert held() >= 20 and falls_below(1), held()
assert int(look_up(5_000_000)) == table[5_000_000]
""")


@pytest.mark.devices("cpu", "sim")
def test_children_that_are_forked_around_a_sweep_can_allocate_and_end():
    run("""
jax.block_until_ready([jax.device_put(np.ones(1 << 20, np.uint8)) for _ in range(64)])
deadline = time.monotonic() + 20
while held() > 0:
    assert time.monotonic() < deadline
    if not os.fork():
        os._exit(3 * int(np.asarray(jax.device_put(np.int32(1)))))
    assert os.wait()[1] == 3 << 8
""")


@pytest.mark.devices("cpu")
def test_arrays_of_many_sizes_take_little_more_than_the_largest():
    run("""
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

sizes = [int(1e7 * 1.2**k) for k in range(10)]
before, largest = resident(), 4 * sizes[-1] >> 20
for size in sizes + sizes[::-1] + sizes:
    assert jnp.ones(size).block_until_ready().size == size
    assert held() < 1.6 * largest + 64 and resident() - before < 2.5 * largest + 64
""")


@pytest.mark.devices("cpu")
def test_a_steady_loop_over_many_sizes_faults_no_memory_in():
    run("""
import resource

def faults_in_one_round():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for k in range(8):
        arrays = [jnp.full(int(2e6 * 1.3**k), k, jnp.float32) for _ in range(4 - k // 2)]
        assert all(np.from_dlpack(array)[[0, -1]].tolist() == [k, k] for array in arrays)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

faults = [faults_in_one_round() for _ in range(8)]
assert min(faults[4:]) < 20, faults
""")


def test_calls_repeat_their_addresses():
    run("""
@jax.jit
def step(xs):
    return [jax.lax.optimization_barrier(x + y) * 2 for x, y in zip(xs, xs[::-1])]

xs, seen = [jnp.ones(100 + 200 * (k % 2)) for k in range(21)], []
for _ in range(12):
    results = step(xs)
    seen.append(tuple(x.unsafe_buffer_pointer() for x in results))
assert len(set(seen[6:])) <= 2
""")


@pytest.mark.devices("cpu", "gpu")
def test_the_benchmark_finds_a_workload_within_its_limits():
    done = python(ROOT / "bench/memory.py", "cpu", "frit", "--only", "softmax", "--jobs", "2")
    assert "softmax" in done.stdout and "1 of 1 within the limits" in done.stdout, done.stdout + done.stderr
