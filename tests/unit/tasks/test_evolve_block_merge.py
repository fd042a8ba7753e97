"""Merging the code of a reply into the EVOLVE-BLOCK of a program."""

import pytest

from tests.support.user_tasks import (
    PROGRAM,
    make_guess_program,
)
from ttme.tasks.evolve_blocks import is_fixed_code_unchanged, merge_evolve_blocks


@pytest.mark.parametrize(
    "reply_code",
    [
        "def guess():\n    return 5",
        "def guess():\n    return 5\n\ndef answer():\n    return guess()",
        make_guess_program("return 5"),
        make_guess_program("return 5").replace("return guess()", "return 10**6"),
        "# EVOLVE-BLOCK-START\ndef guess():\n    return 5",
    ],
)
def test_merge_replaces_only_the_evolve_block(reply_code):
    assert merge_evolve_blocks(reply_code, PROGRAM) == make_guess_program("return 5")


def test_merge_handles_indented_block_and_import_above_markers():
    original = "def f(x):\n    # EVOLVE-BLOCK-START\n    y = x\n    # EVOLVE-BLOCK-END\n    return y"
    assert merge_evolve_blocks("y = 2 * x", original) == original.replace("= x", "= 2 * x")
    assert "START\nimport math\ndef guess" in merge_evolve_blocks("import math\n" + PROGRAM, PROGRAM)
    assert is_fixed_code_unchanged(original + "\n# a comment", original) and not is_fixed_code_unchanged(
        original + " + 1", original
    )
