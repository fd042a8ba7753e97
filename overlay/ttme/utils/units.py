"""Human-readable formatting of durations, counts, sizes and FLOPs."""

from math import floor, log10


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.1f} min" if seconds < 600 else f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86_400:,.1f} days"


def format_quantity(number: float) -> str:
    """Return text such as "9,512" or "3.98 million"."""
    return f"{number:,.0f}" if number < 1e6 else _format_with_unit(number, ["", "", "million", "billion", "trillion"])


def format_bytes(size_bytes: float) -> str:
    return _format_with_unit(size_bytes, ["B", "kB", "MB", "GB", "TB"])


def format_flops(flop_count: float) -> str:
    return _format_with_unit(flop_count, [f"{prefix}FLOP" for prefix in ("", "k", "M", "G", "T", "P", "E", "Z")])


def _format_with_unit(number: float, unit_names: list[str]) -> str:
    number = float(f"{number:.3g}")
    power = min(floor(log10(max(number, 1)) / 3), len(unit_names) - 1)
    return f"{number / 1000**power:,g} {unit_names[power]}"
