"""Correctly rounded functions of a convolution of floats, in integer arithmetic.

Floats are dyadic rationals, so one scale factor converts them all to integers. With both 1e-300 and 1.0, those are
thousands of bits wide, so the first pass uses only the leading bits, with a proven bound on the error. The full width
is needed only when that bound straddles the midpoint of two floats.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from flint import fmpz_poly

LEADING_BITS = 128
MAX_BITS = 2**28  # in one factor; the widest 65,536 floats take about half of it

Interval = tuple[Fraction, Fraction]


@dataclass(frozen=True)
class Convolution:
    """An approximate convolution. Each exact term lies within `error * unit` of `term * unit`."""

    terms: list[int]
    error: int
    unit: int

    def get_peak_bounds(self) -> tuple[int, int]:
        """Return lower and upper bounds on the largest absolute term."""
        peak = max(map(abs, self.terms))
        return (peak - self.error) * self.unit, (peak + self.error) * self.unit


def to_integers(values: Sequence[float]) -> tuple[list[int], int]:
    """Return the numerators of `values` over one common denominator, and that denominator."""
    ratios = [value.as_integer_ratio() for value in values]
    width = max(denominator.bit_length() for _, denominator in ratios)
    return [numerator << (width - denominator.bit_length()) for numerator, denominator in ratios], 1 << (width - 1)


def round_convolution_value(
    left: list[int], right: list[int], compute_bounds: Callable[[Convolution], Interval]
) -> float:
    """Return the float nearest to the value that `compute_bounds` bounds from the convolution of `left` and `right`."""
    width = max(map(int.bit_length, left + right))
    for bits in LEADING_BITS, MAX_BITS // len(left):
        low, high = compute_bounds(_compute_convolution(left, right, dropped_bits=max(width - bits, 0)))
        if float(low) == float(high):
            break
    # If MAX_BITS cannot resolve a near tie, this is one of the two floats adjacent to the value.
    return float(low)


def _compute_convolution(left: list[int], right: list[int], dropped_bits: int) -> Convolution:
    left = [item >> dropped_bits for item in left]
    right = [item >> dropped_bits for item in right]
    factor = fmpz_poly(left)
    product = factor * (factor if left == right else fmpz_poly(right))  # FLINT squares faster
    terms = list(map(int, product.coeffs()))
    terms += [0] * (len(left) + len(right) - 1 - len(terms))
    # Each factor lost less than 1, and (x + d)(y + e) - xy = xe + yd + de.
    error = sum(map(abs, left + right)) + len(left) if dropped_bits else 0
    return Convolution(terms, error, 1 << 2 * dropped_bits)
