"""Nothing depends on the calling thread's floating-point mode, which `torch.set_flush_denormal` changes, for one."""

import pytest
from support import python

MODES = {"flushing": 0x9FC0, "upward": 0x5F80, "toward zero": 0x7F80}

START = """
import ctypes, hashlib, struct, sys
import jax, jax.numpy as jnp, numpy as np

libm, environment = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(32)

def mode():
    '''MXCSR, without its flags.'''
    libm.fegetenv(environment)
    return struct.unpack_from("I", environment, 28)[0] & ~0x3F

def set_mode(value):
    libm.fegetenv(environment)
    struct.pack_into("I", environment, 28, value)
    libm.fesetenv(environment)
"""

# Frit's threads all start in the given mode. JAX traces in the default one, since its own constants are not Frit's.
RESULTS = """
def work(x, a):
    folded = jnp.float32(2.0**-70) * jnp.float32(2.0**-70), jnp.float32(1) / jnp.float32(3)
    narrowed = (x * 1e-10).astype(jnp.bfloat16)
    return x * 1e-10, x / 3, narrowed, *folded, jnp.exp(-90 - a), (a * 1e-20) @ (a * 1e-20), jnp.linalg.eigvalsh(a)

size = 1 << 20 if jax.devices()[0].device_kind == "cpu" else 1 << 10
random = np.random.default_rng(0).random
args = random(size, np.float32) * np.float32(1e-30), random((72, 72), np.float32)
lowered = jax.jit(work).lower(*args)
set_mode(int(sys.argv[1]))
results = [np.asarray(result) for result in lowered.compile()(*args)]
assert mode() == int(sys.argv[1])
set_mode(0x1F80)
assert results[0].any()
assert results[3] == 2.0**-140
print([hashlib.sha256(result.tobytes()).hexdigest()[:8] for result in results])
"""


def run(script, mode=0x1F80, **variables):
    done = python("-c", START + script, str(mode), **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def usual():
    return run(RESULTS)


@pytest.mark.parametrize("mode", MODES)
def test_results_and_cached_programs_have_the_same_bits(mode, usual, tmp_path):
    assert run(RESULTS, MODES[mode], FRIT_CACHE=str(tmp_path)) == usual
    if mode == "flushing":
        assert run(RESULTS, FRIT_CACHE=str(tmp_path)) == usual


def test_a_callback_has_the_caller_s_mode_and_may_change_it():
    run(f"""
def look(x):
    seen.append(mode())
    set_mode({MODES["flushing"]})
    return x

seen, x = [], np.float32(2.0**-70)
function = jax.jit(lambda x: jax.pure_callback(look, x, x) * x).lower(x).compile()
set_mode({MODES["upward"]})
square = np.asarray(function(x))
assert [*seen, mode()] == [{MODES["upward"]}, {MODES["flushing"]}]
assert square.view(np.uint32) == 1 << 9
""")
