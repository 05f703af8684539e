"""Arithmetic on small matrices that calls neither BLAS nor LAPACK.

A search runs in the user's process, where the first such call would take a buffer of 32 MiB that is never freed.
"""

import numpy as np


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right`, for a matrix and a matrix or a vector."""
    return np.einsum("ij,j...->i...", left, right)


def inverse(matrix: np.ndarray) -> np.ndarray:
    """Invert a positive definite matrix by Gauss-Jordan elimination, which for those needs no pivoting."""
    size = len(matrix)
    both = np.hstack([matrix, np.eye(size)])
    for index in range(size):
        row = both[index] / both[index, index]
        both -= np.outer(both[:, index], row)
        both[index] = row
    return both[:, size:]
