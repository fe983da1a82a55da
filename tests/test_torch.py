"""Frit and PyTorch on one GPU. A capture that is spoiled spoils its process, so each test has one of its own."""

import pytest
from support import python

pytestmark = pytest.mark.devices("gpu")
MODES = ["global", "thread_local", "relaxed"]

START = """
import contextlib, ctypes, gc, sys, threading, time
import jax, jax.numpy as jnp, numpy as np, torch

def held():
    return jax.devices()[0].memory_stats()["pool_bytes"] >> 20

def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)

counter, side = torch.zeros(8, device="cuda"), torch.cuda.Stream()
counter.add_(0).add_(counter).copy_(counter.clone())
torch.cuda._sleep(1000)

@contextlib.contextmanager
def capture():
    graph, before = torch.cuda.CUDAGraph(), counter[0].item()
    with torch.cuda.graph(graph, capture_error_mode=sys.argv[1]):
        counter.add_(1)
        yield
        counter.add_(1)
    graph.replay()
    assert counter[0].item() == before + 2

def occupy_side_stream():
    '''For about a second.'''
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000_000)
"""


def run(script, mode="global"):
    pytest.importorskip("torch")
    done = python("-c", START + script, mode)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("mode", MODES)
def test_a_sweep_leaves_a_capture_valid(mode):
    script = """
exported = torch.from_dlpack(jnp.ones(1 << 24))
step = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: jax.lax.optimization_barrier(x + 1), x))
assert step(jnp.zeros(1 << 24))[0] == 50
with capture():
    del exported
    assert held() >= 128
    wait_until(lambda: held() < 8)
"""
    run(script, mode)


def test_giving_back_local_memory_leaves_a_capture_valid():
    run("""
def stack_bytes():
    bytes = ctypes.c_size_t()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetLimit(ctypes.byref(bytes), 0) == 0
    return bytes.value

@jax.jit(compiler_options={"frit__group": 1})
@jax.vmap
def histograms(keys):
    def count(i, tables):
        return [table.at[keys[i]].add(table[keys[i - 1]] + k) for k, table in enumerate(tables, 1)]

    return sum(table.max() for table in jax.lax.fori_loop(0, len(keys), count, [jnp.zeros(256, int)] * 3))

jnp.zeros(1).block_until_ready()
usual = stack_bytes()
assert (histograms(np.zeros((256, 16), np.int32)) == 6 * ((1 << 16) - 1)).all()
assert stack_bytes() > usual
with capture():
    wait_until(lambda: stack_bytes() == usual)
""")


@pytest.mark.parametrize("mode", MODES)
def test_destructors_leave_a_capture_valid(mode):
    script = """
def work(x):
    image = jax.lax.conv(x.reshape(16, 64, 32, 32), jnp.ones((64, 64, 3, 3)), (1, 1), "SAME")
    return (x @ x).sum() + jnp.fft.fft(x).real.sum() + image.sum()

x = jnp.ones((1024, 1024))
function = jax.jit(work).lower(x).compile()
things = [function, function(x), torch.from_dlpack(x + 1), x.__dlpack__(), jnp.from_dlpack(counter.clone())]
del x, function
with capture():
    things.clear()
    jax.clear_caches()
    gc.collect()
    time.sleep(0.2)
"""
    run(script, mode)


@pytest.mark.parametrize("mode", MODES)
def test_frit_works_during_a_capture_in_its_thread_and_in_another(mode):
    script = """
def work(size):
    x = jax.device_put(np.ones((size, size), np.float32))
    sums.append(float((x @ x)[0].sum()))

sums = []
with capture():
    work(512)
    thread = threading.Thread(target=work, args=[2048])
    thread.start()
    thread.join()
    exported = torch.from_dlpack(jnp.zeros(8))
    counter.add_(exported)
assert sums == [512**2, 2048**2]
"""
    run(script, mode)


def test_a_dropped_tensor_does_not_stall_frit_behind_other_streams():
    run("""
step, x = jax.jit(lambda x: x * 2 + 1), jnp.ones(1 << 24)
for _ in range(3):
    step(x).block_until_ready()
tensors = [torch.from_dlpack(x), torch.from_dlpack(step(x))]
occupy_side_stream()
tensors.clear()
for _ in range(10):
    step(x).block_until_ready()
assert not side.query()
""")


@pytest.mark.parametrize("size", [8, 1 << 22])
@pytest.mark.parametrize("reuse", ["donation", "new arrays", "many exports"])
def test_a_dropped_tensor_keeps_its_data_for_work_that_is_queued_in_any_stream(size, reuse):
    run(f"""
size, reuse = {size}, {reuse!r}
make, clear = jax.jit(lambda value: jnp.full(size, value)), jax.jit(lambda x: x - 7, donate_argnums=0)
clear(make(0.0)).block_until_ready()
ours, copy = make(7.0), torch.zeros(size, device="cuda")
theirs, address = torch.from_dlpack(ours), ours.unsafe_buffer_pointer()
occupy_side_stream()
with torch.cuda.stream(side):
    copy.copy_(theirs)
del theirs
if reuse == "donation":
    clear(ours).block_until_ready()
del ours
if reuse == "many exports":
    assert any(torch.from_dlpack(make(0.0)).data_ptr() == address for _ in range(10_000))
jax.block_until_ready([make(0.0) for _ in range(8)])
torch.cuda.synchronize()
assert (copy == 7).all()
""")
