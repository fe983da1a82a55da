"""Linear algebra, judged by residuals and orthogonality, since most results have several right forms."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import calls, numbers, on_frit, on_xla, python

import frit

pytestmark = pytest.mark.usefixtures("x64")


@dataclasses.dataclass(frozen=True)
class Case:
    libraries: str
    dtype: str
    batch: tuple[int, ...]
    order: int

    def __str__(self):
        return f"{self.libraries}-{self.dtype}-{'x'.join(map(str, (*self.batch, self.order)))}"

    def matrices(self, more_rows=0, more_columns=0, seed=0):
        return numbers(*self.batch, self.order + more_rows, self.order + more_columns, dtype=self.dtype, seed=seed)

    def run(self, function, *args):
        """The results in double precision, so that the checks add no error of their own."""
        results = on_frit(function, *args, frit_libraries=self.libraries)
        return jax.tree.map(lambda x: x if x.dtype.kind == "i" else x.astype(np.promote_types(x.dtype, "d")), results)

    def assert_close(self, got, want):
        """A stable method errs by a few roundings for each row."""
        tolerance = 4 * (self.order + 4) * np.finfo(self.dtype).eps * np.abs(want).max()
        np.testing.assert_allclose(got, np.broadcast_to(want, got.shape), rtol=0, atol=tolerance, equal_nan=False)

    def assert_orthonormal(self, q):
        self.assert_close(adjoint(q) @ q, np.eye(q.shape[-1]))


SMALL, OWN, CALLED = (
    Case("auto", "float32", (5,), 3),
    Case("off", "complex64", (2,), 10),
    Case("auto", "float32", (3,), 36),
)
CASES = [
    SMALL,
    OWN,
    CALLED,
    Case("auto", "float64", (), 35),
    Case("auto", "complex64", (), 34),
    Case("auto", "complex128", (2, 1), 33),
    # This is cut into blocks, and shared among threads.
    pytest.param(Case("auto", "float32", (), 270), marks=pytest.mark.devices("cpu", "gpu")),
]
every_case = pytest.mark.parametrize("case", CASES, ids=str)
every_path = pytest.mark.parametrize("case", [SMALL, OWN, CALLED], ids=str)


def with_blocks(two_panels):
    """Also Frit's own loops over blocks, which the simulator takes too long over."""
    blocked = [Case("off", "float32", (), two_panels), Case("off", "complex128", (2,), 260)]
    blocked = [pytest.param(case, marks=pytest.mark.devices("cpu", "gpu")) for case in blocked]
    return pytest.mark.parametrize("case", [*CASES, *blocked], ids=str)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def definite(a):
    return a @ adjoint(a) + a.shape[-1] * np.eye(a.shape[-1], dtype=a.dtype)


def spoil(a, unread):
    return np.where(unread, np.nan, a).astype(a.dtype)


def reflectors(packed, taus):
    """Their product, as a square matrix."""
    q, rows = np.eye(packed.shape[-2]), np.arange(packed.shape[-2])[:, None]
    for k in range(taus.shape[-1]):
        v = np.where(rows > k, packed[..., k : k + 1], rows == k)
        q = q - taus[..., k, None, None] * (q @ v) @ adjoint(v)
    return q


def bordered(q):
    """With a first row and column of the identity."""
    whole = np.pad(q, [(0, 0)] * (q.ndim - 2) + [(1, 0)] * 2)
    whole[..., 0, 0] = 1
    return whole


@with_blocks(two_panels=2050)
def test_cholesky(case):
    a = definite(case.matrices())
    lower = case.run(
        lambda a: lax.linalg.cholesky(a, symmetrize_input=False), spoil(a, ~np.tri(case.order, dtype=bool))
    )
    np.testing.assert_array_equal(np.triu(lower, 1), 0)
    case.assert_close(lower @ adjoint(lower), a)


@every_case
def test_lu(case):
    inputs = case.matrices(2, 0), case.matrices(0, 2)
    for a, (both, pivots, rows) in zip(inputs, case.run(lambda *x: [*map(lax.linalg.lu, x)], *inputs), strict=True):
        k = case.order
        lower, upper = np.tril(both, -1)[..., :k] + np.eye(a.shape[-2], k), np.triu(both)[..., :k, :]
        case.assert_close(lower @ upper, np.take_along_axis(a, rows[..., None], -2))
        assert np.abs(lower).max() <= (2**0.5 if a.dtype.kind == "c" else 1)
        np.testing.assert_array_equal(
            rows, on_xla(lambda p, m=a.shape[-2]: lax.linalg.lu_pivots_to_permutation(p, m), pivots)
        )


@with_blocks(two_panels=4100)
def test_triangular_solves(case):
    """The digits are the flags of the loop below. What a solve must not read is NaN."""
    flags = ["11001", "10101", "11111", "10010", "01100", "00111", "01000"]
    kinds = [[flag == "1" for flag in kind] for kind in flags]
    n, solves = case.order, []
    for left, lower, transpose, conjugate, single in kinds:
        unit, triangle = left != transpose and not single, np.tri(n, dtype=bool) if lower else np.tri(n, dtype=bool).T
        a = (case.matrices() / n + 2 * np.eye(n)).astype(case.dtype)
        b = case.matrices(seed=1)[..., : 1 if single else 2]
        options = dict(left_side=left, lower=lower, transpose_a=transpose, conjugate_a=conjugate, unit_diagonal=unit)
        read = triangle & ~(unit & np.eye(n, dtype=bool))
        solves.append((spoil(a, ~read), b if left else b.mT, np.where(read, a, np.eye(n)), options))

    def solve(operands):
        return [lax.linalg.triangular_solve(*pair, **each[3]) for pair, each in zip(operands, solves, strict=True)]

    for x, (_, b, a, options) in zip(case.run(solve, [each[:2] for each in solves]), solves, strict=True):
        a = a.conj() if options["conjugate_a"] else a
        a = a.mT if options["transpose_a"] else a
        case.assert_close(a @ x if options["left_side"] else x @ a, b)


@pytest.mark.devices("cpu", "gpu")
def test_blocks_are_stable_and_spare_the_batch():
    """A smooth kernel is nearly singular, and so are its diagonal blocks. The second member is not definite."""
    case, points = Case("off", "float64", (2,), 400), np.linspace(0, 3, 400)
    a = np.stack([np.exp(-((points[:, None] - points) ** 2)) + 1e-11 * np.eye(case.order)] * 2)
    a[1, 70, 70] = -1
    b = np.linalg.cholesky(a[0]) @ case.matrices()[..., :3]

    def factor_and_solve(a, b):
        lower = jnp.linalg.cholesky(a)
        return lower, jax.scipy.linalg.solve_triangular(lower, b, lower=True)

    lower, x = case.run(factor_and_solve, a, b)
    case.assert_close(lower[0] @ lower[0].T, a[0])
    case.assert_close(lower[0] @ x[0], b[0])
    assert np.isnan(lower[1][np.tril_indices(case.order)]).all() and np.isnan(x[1]).all()


@every_path
def test_tridiagonal_solve(case):
    a, b = np.triu(np.tril(case.matrices(), 1), -1), case.matrices(seed=1)[..., :2]
    below, on, above = (np.diagonal(np.roll(a, -offset, -1), 0, -2, -1) for offset in (-1, 0, 1))
    x = case.run(lax.linalg.tridiagonal_solve, below, on, above, b)
    case.assert_close(a @ x - b + np.abs(x).max(), np.abs(x).max())


@every_case
def test_qr(case):
    tall, wide = case.matrices(3, 0), case.matrices(0, 2)

    def factor(tall, wide):
        return jnp.linalg.qr(tall), jnp.linalg.qr(tall, mode="complete"), jnp.linalg.qr(wide)

    for a, (q, r) in zip((tall, tall, wide), case.run(factor, tall, wide), strict=True):
        case.assert_orthonormal(q)
        case.assert_close(q @ np.triu(r), a)


@every_path
def test_pivoted_qr(case):
    a = case.matrices(2, 0)
    q, r, columns = case.run(lambda a: lax.linalg.qr(a, pivoting=True, full_matrices=False), a)
    case.assert_orthonormal(q)
    case.assert_close(q @ np.triu(r), np.take_along_axis(a, columns[..., None, :], -1))
    assert (np.diff(np.abs(np.diagonal(r, 0, -2, -1))) <= 0).all()


@every_path
def test_hessenberg(case):
    a = case.matrices()
    packed, taus = case.run(lax.linalg.hessenberg, a)
    q = bordered(reflectors(packed[..., 1:, :], taus))
    case.assert_close(q @ np.triu(packed, -1) @ adjoint(q), a)


@every_case
def test_tridiagonal(case):
    a = definite(case.matrices())
    packed, on, below, taus = case.run(lax.linalg.tridiagonal, spoil(a, ~np.tri(case.order, dtype=bool)))
    q, band = bordered(reflectors(packed[..., 1:, :], taus)), np.triu(np.tril(packed, -1), -1)
    np.testing.assert_array_equal(np.diagonal(band, -1, -2, -1), below)
    case.assert_close(q @ (band + band.mT + on[..., None] * np.eye(case.order)) @ adjoint(q), a)


@every_case
@pytest.mark.parametrize("lower", [True, False])
def test_eigh(case, lower):
    a, read = case.matrices() + adjoint(case.matrices()), np.tri(case.order, dtype=bool)
    v, w = case.run(
        lambda a: lax.linalg.eigh(a, lower=lower, symmetrize_input=False), spoil(a, ~(read if lower else read.T))
    )
    assert (np.diff(w) >= 0).all()
    case.assert_orthonormal(v)
    case.assert_close(v * w[..., None, :] @ adjoint(v), a)


@every_case
@pytest.mark.parametrize(("more", "full"), [((3, 0), True), ((0, 2), True), ((1, 0), False), ((0, 1), False)], ids=str)
def test_svd(case, more, full):
    a, k = case.matrices(*more), case.order
    (u, s, vh), alone = case.run(lambda a: (jnp.linalg.svd(a, full), jnp.linalg.svdvals(a)), a)
    assert (np.diff(s) <= 0).all() and (s >= 0).all()
    case.assert_orthonormal(u)
    case.assert_orthonormal(adjoint(vh))
    case.assert_close(u[..., :k] * s[..., None, :] @ vh[..., :k, :], a)
    case.assert_close(alone, s)


@every_case
def test_eig(case):
    a = case.matrices()
    w, left, right = case.run(lax.linalg.eig, a)
    case.assert_close(a @ right, right * w[..., None, :])
    case.assert_close(adjoint(left) @ a, w[..., None] * adjoint(left))
    case.assert_close(np.linalg.norm([left, right], axis=-2), 1.0)
    case.assert_close(case.run(jnp.linalg.eigvals, a), w)


@every_case
def test_schur(case):
    a = case.matrices()
    t, z = case.run(lax.linalg.schur, a)
    np.testing.assert_array_equal(np.tril(t, -1 if a.dtype.kind == "c" else -2), 0)
    case.assert_orthonormal(z)
    case.assert_close(z @ t @ adjoint(z), a)


def awkward_matrices(n):
    """Repeated, zero, defective and far-flung eigenvalues, and numbers whose squares are out of range."""
    random, shift, scales = numbers(n, n, dtype="float64"), np.eye(n, k=1), np.logspace(-6, 6, n)
    plain = [np.zeros((n, n)), np.eye(n), np.ones((n, n)), shift, np.roll(np.eye(n), 1, 0), shift - shift.T]
    return np.array(
        [*plain, random[:, :2] @ random[:2], random * scales * scales[:, None], random * 1e200, random * 1e-200]
    )


@pytest.mark.parametrize("case", [Case("auto", "float64", (), 3), Case("auto", "float64", (), 90)], ids=str)
def test_awkward_matrices(case):
    def factor(a):
        return jnp.linalg.qr(a), jnp.linalg.eigh(a), jnp.linalg.svd(a), lax.linalg.schur(a)

    matrices = awkward_matrices(case.order)
    results = case.run(factor, matrices)
    for member, a in enumerate(matrices):
        (q, r), (w, v), (u, s, vh), (t, z) = jax.tree.map(lambda x, member=member: x[member], results)
        for basis in q, v, u, vh, z:
            case.assert_orthonormal(basis)
        for product in q @ r, u * s @ vh, z @ t @ z.T:
            case.assert_close(product, a)
        case.assert_close(v * w @ v.T, (a + a.T) / 2)


@every_path
def test_input_that_is_not_finite_gives_nan_and_spares_the_batch(case):
    def factor(a):
        iterative = jnp.linalg.eigh(a), jnp.linalg.svd(a), lax.linalg.eig(a), lax.linalg.schur(a)
        return jax.tree.leaves(iterative), [jnp.linalg.cholesky(a), jnp.linalg.inv(a), jnp.linalg.qr(a).R]

    case = dataclasses.replace(case, batch=(3,))
    a = definite(case.matrices())
    a[0, 1, 0], a[2, 1, 0] = np.nan, np.inf
    iterative, direct = case.run(factor, a)
    assert all(np.isnan(result[::2]).all() for result in iterative)
    assert all(np.isnan(result[0]).any() for result in direct)
    assert all(np.isfinite(result[1]).all() for result in iterative + direct)


@every_path
def test_singular_input(case):
    a = definite(case.matrices())
    a[0, :, 1] = a[0, 1, :] = 0
    lower, determinant, inverse = case.run(
        lambda a: (jnp.linalg.cholesky(a), jnp.linalg.slogdet(a), jnp.linalg.inv(a)), a
    )
    assert np.isnan(lower[0][np.tril_indices(case.order)]).all()
    assert (determinant.sign[0], determinant.logabsdet[0]) == (0, -np.inf)
    assert not np.isfinite(inverse[0]).all()
    assert np.isfinite(lower[1:]).all() and np.isfinite(inverse[1:]).all()


@pytest.mark.parametrize("case", [Case("off", "float64", (2,), 3), Case("auto", "complex128", (), 33)], ids=str)
def test_gradients(case):
    def loss(a, b):
        gram = a @ adjoint(a) + jnp.eye(case.order)
        w, v = jnp.linalg.eigh(gram)
        u, s, vh = jnp.linalg.svd(a, full_matrices=False)
        parts = jnp.linalg.cholesky(gram), jnp.linalg.solve(a, b), jnp.linalg.qr(a).R, v, u @ vh, jnp.linalg.eigvals(a)
        return sum(jnp.sum(jnp.abs(part) ** 3) for part in (*parts, w, s)) + jnp.linalg.slogdet(a)[1].sum()

    args, gradient = (case.matrices(), case.matrices(seed=1)), jax.grad(loss, (0, 1))
    for got, want in zip(case.run(gradient, *args), on_xla(gradient, *args), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-10 * np.abs(want).max())


@pytest.mark.parametrize("shape", [(0, 40, 40), (2, 0, 0), (2, 1, 1)], ids=str)
def test_matrices_of_no_and_one_element(shape):
    def factor(a):
        return jnp.linalg.inv(a), jnp.linalg.cholesky(a), jnp.linalg.eigvalsh(a), jnp.linalg.eig(a), lax.linalg.schur(a)

    a = np.full(shape, 4, np.float32)
    jax.tree.map(np.testing.assert_array_equal, on_frit(factor, a), on_xla(factor, a))


@pytest.mark.devices("cpu")
def test_the_bits_do_not_depend_on_the_threads():
    program = """
import hashlib, os, sys
if sys.argv[1] == "one": os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, jax.numpy as jnp, numpy as np
a = np.random.default_rng(0).standard_normal((400, 400), np.float32)
results = jax.jit(lambda a: (jnp.linalg.inv(a), jnp.linalg.qr(a), jnp.fft.rfft2(a)))(a)
print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(results))).hexdigest())
"""
    one, every = (python("-c", program, threads) for threads in ("one", "all"))
    assert one.stdout and one.stdout == every.stdout, one.stderr + every.stderr


def test_large_routines_are_calls_and_small_ones_kernels():
    large, small = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(100, 100), (1000, 4, 4)])
    plan = frit.explain(lambda a: lax.linalg.triangular_solve(a, a), large)
    assert (plan.launches, plan.kernels, len(calls(plan))) == (1, (), 1)
    assert f"{os.path.basename(__file__)}:" in str(plan)
    assert not calls(frit.explain(jnp.linalg.inv, small))
    assert not calls(frit.explain(jax.jit(jnp.linalg.cholesky, compiler_options={"frit_libraries": "off"}), large))


def test_a_call_keeps_its_loop_on_the_host():
    def iterate(a, x):
        return lax.fori_loop(0, 20, lambda _, x: jnp.tanh(jax.scipy.linalg.solve_triangular(a, x)), x)

    matrices = dataclasses.replace(CALLED, order=70).matrices()
    a, x = definite(matrices[0]) / 100, matrices[1, 0]
    plan = frit.explain(iterate, a, x)
    assert "runs at host scope: its `triangular_solve` is a call to" in plan.notes[0]
    assert plan.launches >= 40
    np.testing.assert_allclose(on_frit(iterate, a, x), on_xla(iterate, a, x), rtol=1e-4, atol=1e-6)


def test_a_routine_that_runs_on_the_host_says_so_once():
    run = python("-c", "import jax.numpy as jnp\nfor n in 2, 3: print(jnp.linalg.eigvals(jnp.eye(n)).real.sum())")
    assert run.stdout.split() == ["2.0", "3.0"], run.stderr
    assert run.stderr.count("`eig` has no kernel for the GPU, and runs on the host") == (
        os.environ["FRIT_DEVICE"] != "cpu"
    )
