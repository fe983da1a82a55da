"""Looking inside: explanations, profiles, dumps, replays, edited PTX, and faults that are worked round."""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import normal, on_frit, python

import frit

X = normal(40, 33)


def centred(x):
    squares = lax.optimization_barrier(x * 3)
    return squares - squares.max(0)


def test_an_explanation_says_why_fusion_stopped():
    plan = frit.explain(centred, X)
    assert "`barrier`" in plan.kernels[0].boundary and "leave the function" in plan.kernels[-1].boundary
    assert "Fusion stops after k0: a `barrier`" in repr(plan)
    assert plan.kernels[0].seconds is None and {"import", "simplify", "schedule", "load"} <= set(plan.timings)


def test_names_from_the_program_stay_text(tmp_path):
    hostile, names = '<script>"\\\n\x1b[2J/../é', {}
    exec(compile("def f(x): return x * x + 1", hostile, "exec"), names)
    names["f"].__name__ = hostile
    function = jax.jit(names["f"], compiler_options={"frit_dump": str(tmp_path / "dump")})
    plan = frit.explain(function, X)
    assert "<script>" not in plan._repr_html_() and "<table>" in plan._repr_html_() and "\x1b" not in repr(plan)
    assert all(re.fullmatch(r"[\w.-]+", path.name, re.ASCII) for path in tmp_path.rglob("*"))
    assert python("-m", "frit", "run", tmp_path / "dump").returncode == 0


@pytest.mark.devices("sim", "gpu")
def test_kernels_have_line_tables():
    first = centred.__code__.co_firstlineno
    for kernel, line in zip(frit.explain(centred, X).kernels[:2], (first + 1, first + 2), strict=True):
        assert f'.file 1 "{__file__}"' in kernel.code and f".loc 1 {line} " in kernel.code


def test_a_profile_times_every_launch_and_spares_donated_arguments():
    def repeated(x):
        return lax.fori_loop(0, 12, lambda _, x: lax.optimization_barrier(x * x), x)

    x = jnp.ones(5000)
    plan = frit.profile(jax.jit(repeated, donate_argnums=0), x)
    square = next(kernel for kernel in plan.kernels if "multiply" in kernel.name)
    assert square.runs == 12 and 0 < square.seconds < 10
    assert square.bandwidth >= 12 * 2 * x.nbytes / square.seconds * 0.999
    assert "GB/s" in repr(plan) and x[0] == 1


def test_a_profile_times_library_calls_and_copies():
    def solve(a, x):
        return jnp.linalg.cholesky(a), x.at[3].set(1.0)

    plan = frit.profile(solve, jnp.eye(100), jnp.zeros((64, 4096)))
    (copy,) = (copy for copy in plan.copies if copy.array == "f32[64,4096]")
    assert copy.runs == 1 and copy.bandwidth == pytest.approx(2 * 64 * 4096 * 4 / copy.seconds)
    assert "copy of f32[64,4096]" in repr(plan)
    assert len(plan.calls) == sum(" is a call to " in note for note in plan.notes) > 0
    for call in plan.calls:
        assert call.runs == 1 and call.seconds > 0 and f"{call.library}: {call.name}" in repr(plan)
        assert call.source == (f"{__file__}:{solve.__code__.co_firstlineno + 1}",)
    assert not frit.explain(solve, jnp.eye(100), jnp.zeros((64, 4096))).copies


def test_a_profile_shows_no_copy_of_what_is_donated():
    x = jnp.zeros((64, 4096))
    assert not frit.profile(jax.jit(lambda x: x.at[3].set(1.0), donate_argnums=0), x).copies
    assert not x.any()


def test_a_predicted_time_follows_the_work_and_is_unknown_where_data_decides():
    def predicted(function, size):
        (kernel,) = frit.explain(function, jax.ShapeDtypeStruct((size,), "f")).kernels
        return kernel.predicted_seconds

    def counted(steps):
        return lambda x: lax.fori_loop(0, steps, lambda _, x: jnp.sin(x), x)

    assert predicted(jnp.negative, 1 << 28) == pytest.approx(4 * predicted(jnp.negative, 1 << 26), rel=0.05)
    assert predicted(counted(40_000), 1024) == pytest.approx(4 * predicted(counted(10_000), 1024), rel=0.05)
    # No memory moves 2 GiB in 100 µs, and any does in 10 s.
    assert 1e-4 < predicted(jnp.negative, 1 << 28) < 10
    assert predicted(jax.vmap(lambda x: lax.while_loop(lambda x: x < 9, jnp.exp, x)), 1024) is None
    assert "predicted µs" in repr(frit.profile(jnp.negative, X))


def test_running_out_of_memory_names_the_arrays_and_their_lines():
    def outer(x):
        return lax.optimization_barrier(jnp.sin(x))[:, None] * x

    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED") as caught:
        on_frit(outer, np.ones(1 << 20, "f"))
    line = f"{__file__}:{outer.__code__.co_firstlineno + 1}"
    assert f"f32[1048576,1048576] ({4 << 40} bytes), from {line}" in str(caught.value)
    assert "(4194304 bytes), argument 0" in str(caught.value)


LOOPS = """
import jax, jax.numpy as jnp, numpy as np
def search(x, rows):
    def step(s):
        found = s[1].at[s[0] % 3].add(jnp.sort(rows)[s[0] % 5] * x)
        return s[0] + 1, jax.lax.cond(s[0] > 2, jnp.flip, jnp.negative, found)
    return jax.lax.while_loop(lambda s: s[0] < x, step, (0, jnp.zeros(3)))[1]
for n in 4, 5:
    args = np.arange(n, dtype="f") * 2, np.array([3, 1, 2, 5, 4], "f")
    got = jax.jit(jax.vmap(search, (0, None)))(*args)
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(got, jax.jit(jax.vmap(search, (0, None)))(*args))
"""


@pytest.mark.parametrize("stage", ["hoist", "schedule", "combine-stores"])
def test_a_faulty_stage_is_worked_round_with_one_warning_and_a_reproducer(stage, tmp_path):
    fault = {"_FRIT_BREAK": stage, "TMPDIR": str(tmp_path)}
    done = python("-c", LOOPS, FRIT_STRICT="0", **fault)
    assert done.returncode == 0, done.stderr
    (folder,) = re.findall(r"frit run (\S+)`", done.stderr)
    culprit = {"hoist": "the pass `hoist` broke", "schedule": "lowering broke"}.get(stage, f"the pass `{stage}`")
    replay = python("-m", "frit", "run", folder, **fault)
    assert replay.returncode == 1 and culprit in replay.stderr and culprit in done.stderr
    assert "result     f32[4,3]" in python("-m", "frit", "run", folder).stdout


def test_a_dump_has_the_plan_and_each_kernel_after_its_passes(dump):
    assert re.search(r"fusion with axes \[64\].*\n.*layout.*\n.*= add over \[64\]", (dump / "plan.txt").read_text())
    first, *later = sorted(dump.glob("k0.*.draft"))
    assert first.name == "k0.00-lower.draft" and all("kernel add" in draft.read_text() for draft in [first, *later])


def test_every_optional_pass_can_be_left_out(tmp_path, monkeypatch):
    def step(carry, x):
        carry = carry.at[x.argmax() % 3].add(jnp.sort(x)[:3].sum())
        return lax.while_loop(lambda c: c.sum() < 9, lambda c: c + 1, carry), carry[jnp.array([2, 0])]

    function, xs = jax.vmap(lambda xs: lax.scan(step, jnp.zeros(3), xs)), np.round(normal(5, 20, 6) * 4)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    want, refused = on_frit(function, xs), set()
    for stage in set(frit.explain(function, xs).timings) - {"import", "cache", "verify", "load", "assemble"}:
        try:
            got = on_frit(function, xs, frit__break=stage, frit_strict=False)
            jax.tree.map(np.testing.assert_array_equal, got, want)
        except jax.errors.JaxRuntimeError as error:
            assert f"the pass `{stage}` broke" in str(error) and "frit run" in str(error)
            refused.add(stage)
    expansions = {"expand", "expand-scatters", "block-scatters", "expand-gathers"}
    assert refused <= {"legalize", "simplify", "call-libraries", *expansions}


def plus_seven(x):
    return x + 7


@pytest.fixture
def dump(tmp_path):
    on_frit(plus_seven, np.arange(64, dtype="i"), frit_dump=str(tmp_path))
    return next(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_dump_that_was_saved_on_windows_is_replayed(dump, encoding):
    for path in dump.iterdir():
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert "i32[64] [7, 8, 7, 8, 7, 8] and more" in python("-m", "frit", "run", dump.parent).stdout


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("00-input.ir", "add(", "ad("),
        ("00-input.ir", "add(%0", "add(%1"),
        ("00-input.ir", "yield", "\0"),
        ("format", "dump 1", "dump 9"),
    ],
)
def test_a_damaged_dump_names_the_file_and_the_line(dump, file, old, new):
    text = (dump / file).read_text()
    at = text.rindex(old)
    (dump / file).write_text(text[:at] + new + text[at + len(old) :])
    done = python("-m", "frit", "run", dump)
    assert done.returncode == 1 and str(dump / file) in done.stderr
    assert re.search(rf"line {text.count(chr(10), 0, at) + 1}\b", done.stderr), done.stderr


def edited(dump, old, new):
    (path,) = dump.glob("*.ptx")
    text = path.read_text()
    path.write_text(text.replace(old, new), "utf-8-sig", newline="\r\n")
    return path, text.count("\n", 0, text.index(old)) + 1


def overridden(dump, size=64):
    jax.clear_caches()
    return on_frit(plus_seven, np.arange(size, dtype="i"), frit_ptx_override=str(dump.parent))[0]


@pytest.mark.devices("sim", "gpu")
def test_edited_ptx_runs_in_place_of_its_own_program_only(dump):
    assert overridden(dump) == 7
    edited(dump, ", 7;", ", 9;")
    assert overridden(dump, size=65) == 7
    if os.environ["FRIT_DEVICE"] == "gpu":
        assert overridden(dump) == 9
    else:
        with pytest.raises(jax.errors.JaxRuntimeError, match="only a real GPU"):
            overridden(dump)


@pytest.mark.devices("sim", "gpu")
@pytest.mark.parametrize(("old", "new"), [(", 7;", ", seven;"), ("add_0(", "add_0(.param .u64 more,")])
def test_damaged_ptx_names_the_file_and_the_line(dump, old, new):
    path, line = edited(dump, old, new)
    with pytest.raises(jax.errors.JaxRuntimeError, match=rf"(?s){re.escape(str(path))}.*line {line}\b"):
        overridden(dump)


def test_the_doctor_reports_and_runs_a_kernel():
    done = python("-m", "frit", "doctor")
    findings = dict(line.split(maxsplit=1) for line in done.stdout.splitlines())
    assert {"driver", "ptxas", "GPU", "cuBLAS", "cuBLASLt", "cuDNN", "cache"} <= set(findings)
    assert jax.__version__ in findings["JAX"] and "right result" in findings["kernel"]


@pytest.mark.devices("sim", "gpu")
def test_atomics_that_queue_for_few_cells_are_predicted_to_be_slow():
    def seconds(cells):
        shapes = (jax.ShapeDtypeStruct((size,), "int32") for size in (cells, 1 << 14, 1 << 14))
        plan = frit.explain(lambda table, at, x: table.at[at].max(x), *shapes)
        return sum(kernel.predicted_seconds for kernel in plan.kernels)

    assert seconds(1) > 2 * seconds(1 << 14)
