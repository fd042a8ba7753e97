import re

from ttme.frameworks.thetaevolve.diffs import build_diff_pattern
from ttme.tasks.demo import SEED_PROGRAM

LINE = "    x = f(a[0] ** 2) - {1: '\\\\'}.get(b | c, 0) ^ 1"


def is_diff_allowed(code, search, replace):
    diff = f"<<<<<<< SEARCH\n{search}\n=======\n{replace}\n>>>>>>> REPLACE"
    return bool(re.fullmatch(build_diff_pattern(code), diff))


def test_pattern_allows_only_one_changed_number():
    code = f"def f():\n{LINE}\n"
    assert is_diff_allowed(code, LINE, LINE.replace("2", "3")) and is_diff_allowed(code, LINE, LINE.replace("2", "20"))
    assert not any(
        is_diff_allowed(code, LINE, replacement)
        for replacement in (LINE, LINE + "  # note", LINE.replace("0", "5"), "    x = 1")
    )
    assert not is_diff_allowed(code, "    y = 1", "    y = 2")


def test_pattern_rejects_changing_one_occurrence_of_repeated_size():
    line = "        trial = best + np.random.normal(0, 0.01, 50)"
    assert is_diff_allowed(SEED_PROGRAM, line, line.replace("0.01", "0.05"))
    assert not is_diff_allowed(SEED_PROGRAM, line, line.replace("50", "500"))


def test_pattern_allows_change_if_all_numbers_are_repeated():
    assert is_diff_allowed("a = 2\nb = 2", "a = 2", "a = 3")
