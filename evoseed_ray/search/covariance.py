"""pycma's full covariance at a fraction of its cost, for seeds of hundreds of dimensions and more.

It learns the same matrix, and takes it up at the same generations, but as a Cholesky factor and not as eigenvectors.
Samples have the same distribution and lengths are the same. A whitened vector differs by a slight rotation. Under the
two-point step-size rule, pycma's own at these sizes, that reaches only a threshold on the length of their sum.
"""

from typing import Any

import numpy as np
from cma.interfaces import StatisticalModelSamplerWithZeroMeanBaseClass
from numpy.typing import NDArray

Array = NDArray[Any]
_BAND = 128  # rows


class Factor:
    """The lower Cholesky factor of a matrix, both kept as bands of rows that end at the diagonal.

    NumPy has no triangular product or solver, and the full matrices would take twice the memory and time.
    """

    def __init__(self, bands: list[Array]) -> None:
        self.bands: list[Array] = []
        self.inverses: list[Array] = []  # of each band's block on the diagonal
        for band in bands:
            left, corner = np.hsplit(band, [-len(band)])
            left = self.solve(left.T).T
            corner = np.linalg.cholesky(corner - left @ left.T)
            self.bands.append(np.hstack([left, corner]))
            self.inverses.append(np.linalg.inv(corner))

    def times(self, columns: Array) -> Array:
        return np.concatenate([band @ columns[: band.shape[1]] for band in self.bands])

    def solve(self, columns: Array) -> Array:
        solved = np.empty(columns.shape)
        for band, inverse in zip(self.bands, self.inverses, strict=True):
            first, end = band.shape[1] - len(band), band.shape[1]
            solved[first:end] = inverse @ (columns[first:end] - band[:, :first] @ solved[:first])
        return solved


class FullCovariance(StatisticalModelSamplerWithZeroMeanBaseClass):
    """Until it is first taken up the covariance is diagonal, so a short search never makes an n×n matrix."""

    covariance_matrix = B = None  # pycma only passes them on

    def __init__(self, dimension: int, rng: np.random.Generator) -> None:
        self.dimension, self.rng = dimension, rng
        self.lazy_update_gap = 0.0  # generations
        self.diagonal = np.exp(1e-4 / dimension * np.arange(dimension))  # as pycma, which wants no eigenvalues alike
        self.D = np.sqrt(self.diagonal)  # the first spreads
        self.bands: list[Array] = []  # of the matrix, when it was last taken up
        self.factor: Factor | None = None
        self.pending: list[tuple[float, Array, Array]] = []

    @property
    def variances(self) -> Array:
        return self.diagonal

    def sample(self, number: int, update: None = None) -> Array:
        self.update_now()
        normals = self.rng.standard_normal((number, self.dimension))
        return self.factor.times(normals.T).T if self.factor else normals * self.D

    def transform_inverse(self, x: Array) -> Array:
        return self.factor.solve(x.T).T if self.factor else x / self.D

    def norm(self, x: Array) -> Any:
        return np.linalg.norm(self.transform_inverse(x), axis=-1)

    def update(self, vectors: Any, weights: Any) -> None:
        """Hansen 2016, equations 46 and 47."""
        vectors, weights = np.array(vectors), np.array(weights)
        decay, negative = 1 - weights.sum(), weights < 0
        weights[negative] *= self.dimension / (self.norm(vectors[negative]) + 1e-9) ** 2
        self.diagonal = decay * self.diagonal + weights @ vectors**2
        self.pending.append((decay, weights, vectors))

    def update_now(self) -> None:
        """Takes up the generations since the last time, once there are enough, in one pass over the matrix."""
        if not self.pending or len(self.pending) < self.lazy_update_gap:
            return
        decay, weights = 1.0, np.zeros(0)
        for step, added, _ in self.pending:
            decay, weights = decay * step, np.append(weights * step, added)
        vectors = np.concatenate([vectors for _, _, vectors in self.pending])
        self.pending, self.factor = [], None
        if not self.bands:
            variances = self.D**2
            parts = ((first, variances[first : first + _BAND]) for first in range(0, self.dimension, _BAND))
            self.bands = [np.pad(np.diag(part), ((0, 0), (first, 0))) for first, part in parts]
        for band in self.bands:
            reach = vectors[:, : band.shape[1]]
            band *= decay
            band += (weights * reach[:, -len(band) :].T) @ reach
        self.factor = Factor(self.bands)
