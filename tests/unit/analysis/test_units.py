from ttme.utils import units


def test_duration_is_formatted_in_largest_suitable_unit():
    durations = [units.format_duration(seconds) for seconds in (1.26, 163.5, 7200, 40 * 86_400)]
    assert durations == ["1.3 s", "2.7 min", "2.0 h", "40.0 days"]


def test_quantities_are_rounded_and_scaled():
    assert units.format_quantity(9512) == "9,512"
    assert units.format_quantity(3_984_000) == "3.98 million"
    assert units.format_bytes(999_999) == "1 MB"
    assert units.format_flops(4.15e18) == "4.15 EFLOP"
