from tests.unit.methods.fakes import PARENT
from ttme.methods.ttme.evidence import group_failures, select_successes
from ttme.methods.types import Outcome, Parent

IMPORTS = "".join(f"import module{n}  # needed\n" for n in range(200))
LONG_PROGRAM = "\n".join(f"x{n} = {n}" for n in range(1, 41))


def test_failures_are_grouped_by_cause_with_counts():
    errors = ["KeyError: 'a'", "IndexError: index 5 of 3", "IndexError: index 70 of 64"]
    groups = group_failures(Outcome("", PARENT, "", None, error) for error in errors)
    assert [(group.cause, group.count) for group in groups] == [(errors[1], 2), (errors[0], 1)]


def test_failure_example_has_error_context_and_output_tail():
    crash = Outcome(
        "", PARENT, LONG_PROGRAM, None, "KeyError", "line 3: call()\nline 20: x20 = 20", "noise " * 999 + "final line"
    )
    (failure,) = group_failures([crash])
    assert "x19 = 19\nx20 = 20  # <-- fails here\nx21 = 21" in failure.example
    assert "x3 " not in failure.example and failure.example.endswith("final line") and len(failure.example) < 500


def test_failure_without_a_line_number_shows_its_algorithm():
    (failure,) = group_failures([Outcome("", PARENT, IMPORTS + "while True:\n    pass", None, "time limit of 11 s")])
    assert failure.example == "while True:\n    pass"


def test_rewrite_shows_its_algorithm_and_small_edit_its_diff():
    parent = Parent("p", LONG_PROGRAM, 1.0)
    rewrite = Outcome("", parent, IMPORTS + "def anneal():\n    return 2", 3.0)
    edit = Outcome("", parent, LONG_PROGRAM.replace("x9 = 9", "x9 = 99"), 2.0)
    first, second = select_successes([edit, rewrite, rewrite], maximize=True)
    assert (first.diff, first.is_diff) == ("def anneal():\n    return 2", False)
    assert second.is_diff and "-x9 = 9\n+x9 = 99" in second.diff and "x30" not in second.diff
