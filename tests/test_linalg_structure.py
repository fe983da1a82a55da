"""Every factorisation on structured, rank-deficient, graded and badly scaled matrices, on both sides of each order at
which the algorithm changes. Each is judged by its residual, its orthogonality and its order."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import numbers, on_frit

pytestmark = pytest.mark.usefixtures("x64")


def families(m, n, dtype, seed=0):
    rng, k, info = np.random.default_rng([seed, m, n]), min(m, n), np.finfo(dtype)
    rows, columns, eye = np.arange(m)[:, None], np.arange(n), np.eye(m, n)

    def normal(*shape):
        return rng.normal(size=shape) + (1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else 0)

    def with_spectrum(values):
        left, right = (np.linalg.qr(normal(size, k))[0] for size in (m, n))
        return left * values @ adjoint(left if m == n else right)

    def grades(size):
        return 10.0 ** rng.uniform(-20, 0, size)

    return {
        "random": normal(m, n),
        "zero": np.zeros((m, n)),
        "identity": eye,
        "constant": np.full((m, n), normal(1)),
        "repeated columns": normal(m, 3)[:, rng.integers(0, 3, n)],
        "zero rows": normal(m, n) * (rows % 3 == 0),
        "periodic": (rows + columns) % 3,
        "one-hot rows": np.eye(n)[rng.integers(0, n, m)],
        "shift": np.eye(m, n, 1),
        "cycle": np.roll(eye, 1, 1),
        "circular differences": (eye - np.roll(eye, 1, 1)) * normal(1),
        "Wilkinson": eye * abs(columns % 21 - 10) + (abs(rows - columns) == 1),
        "Hilbert": 1 / (1 + rows + columns),
        "smooth kernel": np.exp(-((np.sort(rng.uniform(0, 10, m))[:, None] - np.sort(rng.uniform(0, 10, n))) ** 2)),
        "Kahan": 0.9**rows * (eye - 0.4 * (columns > rows)),
        "orthogonal": np.linalg.qr(normal(max(m, n), max(m, n)))[0][:m, :n],
        "clusters": with_spectrum(np.arange(k) % 3 + 4 * info.eps * rng.normal(size=k)),
        "decaying spectrum": with_spectrum(np.logspace(0, -20, k)),
        "nearly equal columns": normal(m, 1) + 30 * m * info.eps * normal(m, n),
        "graded columns": normal(m, n) * grades(n),
        "graded rows": normal(m, n) * grades(m)[:, None],
        "rising grades": normal(m, n) * np.logspace(-15, 0, m)[:, None] * np.logspace(-15, 0, n),
        "graded bidiagonal": (eye + np.eye(m, n, 1)) * normal(m, n) * grades((m, n)),
        "huge": normal(m, n) * float(info.max) ** 0.75,
        "tiny": normal(m, n) * float(info.tiny) ** 0.75,
    }


@dataclasses.dataclass(frozen=True)
class Case:
    libraries: str
    dtype: str
    order: int
    together: int = 100
    """How many matrices make a batch, which has a say in the algorithm too."""

    def __str__(self):
        return f"{self.libraries}-{self.dtype}-{self.order}"

    def judge(self, factor, errors, prepare=lambda a: a, more_rows=0):
        """`errors` is passed a matrix and its factors in double precision. A stable method errs by a few roundings
        for each row."""
        named = families(self.order + more_rows, self.order, self.dtype)
        matrices = np.stack([prepare(a.astype(self.dtype)) for a in named.values()]).astype(self.dtype)
        batches = np.split(matrices, range(self.together, len(matrices), self.together))
        results = [on_frit(factor, batch, frit_libraries=self.libraries) for batch in batches]
        results = [widened(np.concatenate(parts)) for parts in zip(*map(jax.tree.leaves, results), strict=True)]
        limit, faults = 4 * (self.order + more_rows + 4) * np.finfo(self.dtype).eps, {}
        for name, a, *factors in zip(named, widened(matrices), *results, strict=True):
            with np.errstate(all="ignore"):
                faults |= {(name, what): float(x) for what, x in errors(a, *factors).items() if not x <= limit}
        assert not faults, faults


def large(*args, devices=("cpu", "gpu"), **options):
    return pytest.param(Case(*args, **options), marks=pytest.mark.devices(*devices))


# Frit's own routines are unrolled up to order 8, and have panels of 64 columns.
OWN = [Case("off", "float32", 5), large("off", "float64", 8), Case("off", "complex64", 9), large("off", "float32", 66)]
# On the CPU the library starts at order 9. Its `svd` divides from 17 on, its `eigh` from 128, and its Cholesky
# factorisation from 193. On a GPU the library starts at 33, for a batch that is small.
CALLED = [
    large("auto", "float64", 11, devices=["cpu"]),
    large("auto", "complex128", 16, devices=["cpu"]),
    large("auto", "float64", 17, devices=["cpu"]),
    large("auto", "float32", 32, together=1, devices=["gpu"]),
    large("auto", "complex64", 33, together=1),
    large("auto", "float32", 127, together=5),
    large("auto", "complex128", 130, together=5),
    large("auto", "float64", 200, together=5),
]
# Frit's own Cholesky factorisation and triangular solve go by blocks from order 257, in batches of up to 16.
BLOCKED = [large("off", "float64", 256, together=5), large("off", "float32", 300, together=5)]
every_case = pytest.mark.parametrize("case", OWN + CALLED, ids=str)
with_blocks = pytest.mark.parametrize("case", OWN + CALLED + BLOCKED, ids=str)
# These have no routine of Frit's own, and always run on the host.
on_the_host = pytest.mark.parametrize("case", [Case("auto", "float64", 5), *CALLED[:-2]], ids=str)


def widened(x):
    return x if x.dtype.kind == "i" else x.astype(np.promote_types(x.dtype, "d"))


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def hermitian(a):
    return a + adjoint(a)


def size(a):
    """The spectral norm, or 1 for a matrix of zeros."""
    return np.linalg.norm(a, 2) or 1


def residual(product, a):
    return abs(product - a).max() / size(a)


def skew(q):
    return abs(adjoint(q) @ q - np.eye(q.shape[1])).max()


def disorder(rising):
    return not (np.diff(rising) >= 0).all()


def is_graded(a):
    return any(0 < x.min() < 1e-6 * x.max() for x in (abs(a).max(0), abs(a).max(1)))


def similarity(packed, taus):
    """The product of the reflectors below a subdiagonal."""
    q, rows = np.eye(len(packed), dtype=packed.dtype), np.arange(len(packed))
    for k, tau in enumerate(taus):
        v = np.where(rows > k + 1, packed[:, k], rows == k + 1)
        q -= np.outer(tau * (q @ v), v.conj())
    return q


def svd_errors(a, u, s, vh, alone):
    exact = np.linalg.svdvals(a)
    return {
        "residual": residual(u[:, : len(s)] * s @ vh[: len(s)], a),
        "values": abs(np.array([s, alone]) - exact).max() / size(a),
        "orthogonality": np.max([skew(u), skew(adjoint(vh))]),
        "order": disorder([0, *s[::-1]]) or disorder([0, *alone[::-1]]),
    }


@every_case
def test_svd(case):
    case.judge(lambda a: (jnp.linalg.svd(a), jnp.linalg.svdvals(a)), svd_errors)


@pytest.mark.parametrize(
    ("case", "more_rows", "wide", "full"),
    [
        (Case("off", "float64", 3), 9, True, True),
        pytest.param(Case("off", "float32", 4), 20, False, False, marks=pytest.mark.devices("cpu", "gpu")),
        *(
            pytest.param(Case("auto", dtype, 40, 5), more_rows, wide, full, marks=pytest.mark.devices("cpu", "gpu"))
            # From 5 rows to 3 columns, the CPU's library starts with a QR factorisation.
            for dtype, more_rows, wide, full in [
                ("float64", 26, True, False),
                ("complex128", 26, False, True),
                ("complex128", 27, True, True),
                ("float64", 260, False, False),
            ]
        ),
    ],
    ids=str,
)
def test_svd_of_oblong_matrices(case, more_rows, wide, full):
    def factor(a):
        return jnp.linalg.svd(a, full), jnp.linalg.svdvals(a)

    case.judge(factor, svd_errors, np.transpose if wide else np.asarray, more_rows)


@pytest.mark.devices("cpu")
def test_small_singular_values_keep_their_digits():
    """The product of a triangular matrix's singular values is that of its diagonal."""
    diagonal = np.logspace(0, -100, 40)
    for a in np.diag(diagonal), (np.eye(40) + np.eye(40, k=-1)) * diagonal[:, None]:
        np.testing.assert_allclose(np.prod(on_frit(jnp.linalg.svdvals, a) / diagonal), 1, rtol=1e-13)


@every_case
def test_eigh(case):
    def errors(a, w, v):
        return {"residual": residual(v * w @ adjoint(v), a), "orthogonality": skew(v), "order": disorder(w)}

    case.judge(jnp.linalg.eigh, errors, hermitian)


@on_the_host
def test_eig(case):
    """Balancing a graded matrix serves its values, and costs its vectors digits. It does so in LAPACK too."""

    def misfit(a, w, v):
        return abs(a @ v - v * w).max() / size(a)

    def errors(a, w, left, right):
        allowance = 100 * max(misfit(x, *np.linalg.eig(x)) for x in (a, adjoint(a))) if is_graded(a) else 0
        return {
            "left": misfit(adjoint(a), w.conj(), left) - allowance,
            "right": misfit(a, w, right) - allowance,
            "norms": abs(np.linalg.norm([left, right], axis=1) - 1).max(),
        }

    case.judge(lax.linalg.eig, errors)


@on_the_host
def test_schur(case):
    def errors(a, t, z):
        below = np.tril(t, -1 if a.dtype.kind == "c" else -2)
        return {"residual": residual(z @ t @ adjoint(z), a), "orthogonality": skew(z), "form": below.any()}

    case.judge(lax.linalg.schur, errors)


@every_case
def test_qr(case):
    def errors(a, q, r):
        return {"residual": residual(q @ np.triu(r), a), "orthogonality": skew(q)}

    case.judge(jnp.linalg.qr, errors, more_rows=3)


@every_case
def test_pivoted_qr(case):
    def errors(a, q, r, columns):
        rise = np.diff(abs(np.diag(r))).max() / size(a)
        return {"residual": residual(q @ np.triu(r), a[:, columns]), "orthogonality": skew(q), "order": rise}

    case.judge(lambda a: lax.linalg.qr(a, pivoting=True), errors)


@every_case
def test_lu(case):
    def errors(a, both, _, rows):
        lower = np.tril(both, -1) + np.eye(len(a))
        growth = abs(lower).max() / (2**0.5 if a.dtype.kind == "c" else 1) - 1
        return {"residual": residual(lower @ np.triu(both), a[rows]), "pivots": growth}

    case.judge(lax.linalg.lu, errors)


@every_case
def test_hessenberg(case):
    def errors(a, packed, taus):
        q = similarity(packed, taus)
        return {"residual": residual(q @ np.triu(packed, -1) @ adjoint(q), a), "orthogonality": skew(q)}

    case.judge(lax.linalg.hessenberg, errors)


@every_case
def test_tridiagonal(case):
    def errors(a, packed, on, below, taus):
        q, band = similarity(packed, taus), np.diag(on) + np.diag(below, 1) + np.diag(below, -1)
        return {"residual": residual(q @ band @ adjoint(q), a), "orthogonality": skew(q)}

    case.judge(lax.linalg.tridiagonal, errors, hermitian)


@with_blocks
def test_cholesky(case):
    """The matrices are barely definite. Each element's error is small beside the diagonal in its row and its column."""

    def gram(a):
        a = widened(a)
        largest = abs(a).max() or 1
        product = (a / largest) @ adjoint(a / largest)
        floor = 1e-30 if largest > 1e-20 else 1e-8
        lift = 4 * len(a) * np.finfo(case.dtype).eps * np.diag(product).real + floor
        return (product + np.diag(lift)) * largest

    def errors(a, lower):
        roots = np.sqrt(np.diag(a).real)
        return {"residual": (abs(np.tril(lower @ adjoint(lower) - a)) / roots / roots[:, None]).max()}

    case.judge(lambda a: lax.linalg.cholesky(a, symmetrize_input=False), errors, gram)


def backward_error(a, x, b):
    """Row by row, so that it does not depend on how the equations are scaled."""
    return (abs(a @ x - b) / (abs(a).sum(1, keepdims=True) * abs(x).max(0))).max()


def sides(a):
    """The right-hand sides of two tame solutions."""
    return jnp.matmul(a, jnp.cos(jnp.arange(2 * a.shape[-1])).reshape(-1, 2).astype(a.dtype), precision="highest")


@with_blocks
def test_triangular_solve(case):
    def triangle(a):
        """The diagonal is just large enough that no error grows out of range."""
        below = np.tril(a, -1)
        sums = abs(below).sum(1)
        return below + np.diag(np.where(sums > 1e-30 * sums.max(), 0.9 * sums, sums.max() or 1))

    def solve(a):
        return lax.linalg.triangular_solve(a, sides(a), left_side=True, lower=True), sides(a)

    case.judge(solve, lambda a, x, b: {"residual": backward_error(a, x, b)}, triangle)


@every_case
def test_solve(case):
    def regular(a):
        return a + 1e-3 * size(widened(a)) * np.linalg.qr(numbers(*a.shape, dtype=case.dtype))[0]

    def errors(a, x, b):
        return {"residual": abs(a @ x - b).max() / size(a) / abs(x).max()}

    case.judge(lambda a: (jnp.linalg.solve(a, sides(a)), sides(a)), errors, regular)


@pytest.mark.parametrize("libraries", ["off", pytest.param("auto", marks=pytest.mark.devices("cpu"))])
@pytest.mark.parametrize("lower", [True, False])
def test_a_solve_is_exact_where_substitution_is(libraries, lower):
    """The inverses of these matrices overflow. What follows an infinity spoils nothing before it."""
    n, order = 300, slice(None, None, 1 if lower else -1)
    a = np.float32([np.eye(n) - 3 * np.eye(n, k=-1), np.eye(n) - np.tri(n, k=-1)])
    b = np.stack([a.sum(2)] * 2, 2)
    b[:, 200, 1] = np.inf

    def solve(a, b):
        return lax.linalg.triangular_solve(a, b, left_side=True, lower=lower)

    x = on_frit(solve, a[:, order, order], b[:, order], frit_libraries=libraries)[:, order]
    np.testing.assert_array_equal(x[..., 0], 1)
    np.testing.assert_array_equal(x[:, :200, 1], 1)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("shape", [(256,), (3, 301), (2500,)])
def test_long_tridiagonal_systems_that_need_pivots_have_small_residuals(shape, dtype, x64):
    below, on, above = (numbers(*shape, dtype=dtype, seed=seed) for seed in range(3))
    on[..., ::3] = 0
    on[..., 1::7] *= 1e-6
    b = numbers(*shape, 2, dtype=dtype)
    x = on_frit(lax.linalg.tridiagonal_solve, below, on, above, b).astype(np.complex128)
    product = on[..., None] * x
    product[..., 1:, :] += below[..., 1:, None] * x[..., :-1, :]
    product[..., :-1, :] += above[..., :-1, None] * x[..., 1:, :]
    assert np.abs(product - b).max() < 100 * np.finfo(dtype).eps * np.abs(x).max()


@pytest.mark.parametrize("column", [0, 137, 599])
def test_a_long_tridiagonal_system_with_a_column_of_zeros_gives_nan(column):
    below, on, above = np.ones((3, 2, 600), np.float32) * np.float32([1, 4, 1])[:, None, None]
    above[1, column - 1] = on[1, column] = below[1, (column + 1) % 600] = 0
    x = on_frit(lax.linalg.tridiagonal_solve, below, on, above, np.ones((2, 600, 1), np.float32))
    assert np.isfinite(x[0]).all() and np.isnan(x[1]).all()


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("shape", [(140, 33), (33, 140)])
def test_the_svd_of_an_oblong_matrix(shape, dtype):
    a = numbers(*shape, dtype=dtype)
    u, s, vh = on_frit(lambda a: jnp.linalg.svd(a, full_matrices=False), a)
    np.testing.assert_allclose(s, np.linalg.svd(a, compute_uv=False), rtol=1e-5)
    np.testing.assert_allclose(u * s @ vh, a, atol=1e-4)
    np.testing.assert_allclose(u.conj().T @ u, np.eye(33), atol=1e-5)
