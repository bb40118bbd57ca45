"""Detection of constant and collinear columns of a design matrix, invariant to their units."""

from collections.abc import Mapping

import numpy as np

TOLERANCE = 1e-7  # on the residual norm of a unit-norm column


def find_redundant_columns(columns: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Map each column that is a linear function of the earlier columns to a message that names them."""
    messages: dict[str, str] = {}
    independent_columns: dict[str, np.ndarray] = {}
    basis: list[np.ndarray] = []
    for name, values in columns.items():
        normalized = values - values.mean()
        if np.abs(normalized).max() <= 1e-13 * abs(values[0]):
            messages[name] = f"{name} is constant"
            continue
        normalized /= np.abs(normalized).max()
        normalized /= np.sqrt(normalized @ normalized)
        residual = normalized
        for direction in basis:
            residual = residual - (residual @ direction) * direction
        norm = np.sqrt(residual @ residual)
        if norm > TOLERANCE:
            independent_columns[name] = normalized
            basis.append(residual / norm)
        else:
            weights = np.linalg.lstsq(np.column_stack(list(independent_columns.values())), normalized)[0]
            pairs = zip(independent_columns, weights, strict=True)
            others = [other for other, weight in pairs if abs(weight) > 10 * TOLERANCE]
            messages[name] = f"{name} is collinear with {' and '.join(others)}"
    return messages
