"""The paper's five scores, correctly rounded. Each raises ValueError for an invalid construction."""

import math
from fractions import Fraction
from operator import mul
from typing import Any

from flint import fmpz_mat

from ttme.tasks.convolution import Convolution, Interval, round_convolution_value, to_integers
from ttme.tasks.numbers import check_numbers

ERDOS_SUM_TOLERANCE = Fraction(1, 10**6)
HADAMARD_ORDER = 29
HADAMARD_BOUND = 2**28 * 7**12 * 342


def ac1(construction: Any) -> float:
    """Return the AC1 score (Eq. 10)."""
    return _compute_peak_ratio(_validate_heights(construction, minimum=0))


def compute_ac2_score(construction: Any) -> float:
    """Return Eq. 11. The autoconvolution is piecewise linear and is 0 at both ends; its width cancels."""
    heights, total = _to_integers_with_sum(_validate_heights(construction, minimum=0))

    def compute_bounds(convolution: Convolution) -> Interval:
        terms, error = convolution.terms, convolution.error
        squares = 2 * sum(map(mul, terms, terms)) + sum(map(mul, terms, terms[1:]))
        squares_error = 3 * len(terms) * error * (2 * max(terms) + error)
        low_peak, high_peak = convolution.get_peak_bounds()
        scale = Fraction(convolution.unit**2, 3 * total**2)
        return scale * (squares - squares_error) / high_peak, scale * (squares + squares_error) / low_peak

    return round_convolution_value(heights, heights, compute_bounds)


def compute_ac3_score(construction: Any) -> float:
    """Return Eq. 13, which uses the maximum of the absolute convolution, not the absolute value of its maximum."""
    try:
        return _compute_peak_ratio(_validate_heights(construction))
    except OverflowError:
        raise ValueError("the heights sum so nearly to 0 that the score overflows a float") from None


def compute_erdos_score(construction: Any) -> float:
    """Return Eq. 15, after rescaling the heights exactly so that they are feasible."""
    heights, denominator = to_integers(_validate_heights(construction, minimum=0, maximum=1))
    n = len(heights)
    total = Fraction(sum(heights), denominator)
    if abs(2 * total / n - 1) > ERDOS_SUM_TOLERANCE:
        raise ValueError(f"the heights sum to {float(total)!r}, not to n/2 = {n / 2}")
    # h and 1 - h have the same score. Scaling down the one with the larger sum keeps both within [0, 1].
    larger = heights if 2 * total >= n else [denominator - height for height in heights]
    denominator = 2 * sum(larger)
    rescaled = [n * height for height in larger]
    complement = [denominator - height for height in reversed(rescaled)]
    return _compute_scaled_peak(rescaled, complement, Fraction(2, n * denominator**2))


def compute_hadamard_score(construction: Any) -> float:
    """Return the absolute determinant divided by HADAMARD_BOUND (Eq. 16)."""
    check_numbers(construction)
    order = HADAMARD_ORDER
    rows = construction if isinstance(construction, list) else [construction]
    if len(rows) != order:
        raise ValueError(f"the matrix needs {order} rows, and has {len(rows)}")
    for i, row in enumerate(rows):
        if not isinstance(row, list) or len(row) != order:
            raise ValueError(f"row [{i}] is not a list of {order} numbers")
        for j, entry in enumerate(row):
            if entry not in (1, -1):
                raise ValueError(f"item [{i}][{j}] is not 1 or -1")
    determinant = int(fmpz_mat([list(map(int, row)) for row in rows]).det())
    return abs(determinant) / HADAMARD_BOUND


def _validate_heights(construction: Any, minimum: float = -math.inf, maximum: float = math.inf) -> list[float]:
    check_numbers(construction)
    if not isinstance(construction, list) or any(isinstance(item, list) for item in construction):
        raise ValueError("the construction is not a flat list of step heights")
    for index, height in enumerate(construction):
        if not minimum <= height <= maximum:
            violation = "negative" if height < minimum else f"above {maximum}"
            raise ValueError(f"item [{index}] is {height}: a height must not be {violation}")
    return construction


def _to_integers_with_sum(values: list[float]) -> tuple[list[int], int]:
    heights, _ = to_integers(values)  # the autocorrelation scores do not depend on scale
    if not (total := sum(heights)):
        raise ValueError("the heights sum to 0")
    return heights, total


def _compute_peak_ratio(values: list[float]) -> float:
    heights, total = _to_integers_with_sum(values)
    return _compute_scaled_peak(heights, heights, Fraction(2 * len(heights), total**2))


def _compute_scaled_peak(left: list[int], right: list[int], scale: Fraction) -> float:
    def compute_bounds(convolution: Convolution) -> Interval:
        low, high = convolution.get_peak_bounds()
        return scale * low, scale * high

    return round_convolution_value(left, right, compute_bounds)
