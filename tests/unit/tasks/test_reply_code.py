"""Extracting the program from a reply, and merging it into evolve blocks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttme.tasks.evolve_blocks import is_fixed_code_unchanged, merge_evolve_blocks
from ttme.utils.code_blocks import extract_code_blocks, reindent_code, remove_code_blocks

PROGRAMS = [
    "x = 1",
    "x = '```'\ny = 2",
    "# use ```python fences\nx = 1",
    'x = """\n```python\nexample\n```\n"""\ny = 2',
    'x = """\n```\nexample\n```\n"""\ny = 2',
    'def f():\n    """Use:\n    ```\n    f()\n    ```\n    """\n    return 1',
]
FENCE_TEMPLATES = [
    "```python\n{}\n```",
    "````python\n{}\n````",
    "~~~py\n{}\n~~~",
    "Here it is: ```python\n{}\n```\nDone.",
    "<answer>\n```python\n{}\n```\n</answer>",
    "```python\n{}```\nDone, and that is all.",
    "```python\n{}",
]
# (program, scope, indent): each program has one evolve block, which sets `y`. `scope` is its enclosing definition.
PROGRAM_TEMPLATES = [
    ("import os\n\n{scope}\n\nresult = f(3)", 'def f(x):\n    """Doc."""\n    x += 1\n{block}\n    return y', "    "),
    ("{scope}\nresult = f(3)", "def f(\n    x,\n):\n    x += 1\n    for _ in [0]:\n{block}\n    return y", " " * 8),
    ("class A:\n{scope}\nresult = A().f(3)", "\tdef f(self, x):\n\t\tx += 1\n{block}\n\t\treturn y", "\t\t"),
    ("import os\n{scope}\nresult = y", "x = 4\n{block}", ""),
]
# (additions, block, expected): the code above the markers, the block's code, and the value of `y` for x = 4.
CHANGES = [
    ("", "y = 2 * x", 8),
    ("", "if x:\n    y = 5\n# a remark", 5),
    ("", 'y = len("""a\n  b\nc""")', 7),
    ("import math  # for sqrt\n", "y = math.sqrt(x)", 2),
    ("from math import (\n    floor,\n    sqrt as root,\n)\n", "y = floor(root(x))", 2),
    ("import os, json; import os.path\n", "y = json.loads(os.path.basename('a/6'))", 6),
    ("from math import *\n", "y = sqrt(x)", 2),
    ("SCALE = 3\n\n@staticmethod\ndef scale(x):\n    return SCALE * x\n", "y = scale(x)", 12),
]


def format_block(code, indent, *, has_markers):
    lines = [f"{indent}# EVOLVE-BLOCK-START", reindent_code(code, indent), f"{indent}# EVOLVE-BLOCK-END"]
    return "\n".join(lines if has_markers else lines[1:2])


def build_original_program(program, scope, indent):
    return program.format(scope=scope.format(block=format_block("y = x", indent, has_markers=True)))


@pytest.mark.parametrize("fence", FENCE_TEMPLATES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_complete_program_is_extracted(program, fence):
    assert extract_code_blocks(fence.format(program)) == [program]


def test_blocks_in_lists_and_after_nested_fences_are_extracted():
    reply = f"```python\n{PROGRAMS[-1]}\n```\n1. Then:\r\n   ```python\r\n   if x:\r\n       y()\r\n   ```"
    assert extract_code_blocks(reply) == ["if x:\n    y()", PROGRAMS[-1]]
    assert extract_code_blocks("```python\n# Corrected:\n```python\nx = 1\n```") == ["x = 1", "# Corrected:"]
    assert extract_code_blocks("- Do this:\n    ```py\nx = 1\n```") == ["x = 1"]
    assert remove_code_blocks(f"Try this.\n```python\n{PROGRAMS[1]}\n```\nThen stop.") == "Try this.\nThen stop."


@given(
    st.sampled_from(PROGRAM_TEMPLATES),
    st.sampled_from(CHANGES),
    st.sampled_from(["block", "scope", "program"]),
    st.booleans(),
    st.booleans(),
)
def test_every_reply_form_merges_to_an_equivalent_program(template, change, form, has_markers, is_dedented):
    (program, scope, indent), (additions, block, expected) = template, change
    original = build_original_program(*template)
    code = format_block(block, indent, has_markers=has_markers)
    if form != "block" and (indent or form == "program"):
        code = scope.format(block=code)
    if form == "program":
        code = program.format(scope=code)
    code = additions + reindent_code(code, "") if additions or is_dedented else code
    if additions == CHANGES[-2][0] and form == "block" and not has_markers and indent:
        return  # the reply itself puts `import *` in the function
    merged = merge_evolve_blocks(extract_code_blocks(f"```python\n{code}\n```")[0], original)
    exec(merged, namespace := {})
    assert is_fixed_code_unchanged(merged, original) and namespace["result"] == expected
    assert merge_evolve_blocks(merged, original) == merged


@given(
    st.lists(
        st.sampled_from(
            ["# EVOLVE-BLOCK-START", "  # EVOLVE-BLOCK-END", "def f(x):", "    y = 1", '"""', "\x0c", "import a", "("]
        )
    )
)
def test_malformed_reply_preserves_fixed_code_or_is_not_merged(lines):
    original = build_original_program(*PROGRAM_TEMPLATES[0])
    merged = merge_evolve_blocks(code := "\n".join(lines), original)
    assert is_fixed_code_unchanged(merged, original) or set(merged.split("\n")) <= {"", *code.split("\n")}


def test_function_with_changed_fixed_lines_is_not_nested_in_itself():
    original = build_original_program(*PROGRAM_TEMPLATES[0])
    assert not is_fixed_code_unchanged(merge_evolve_blocks("def f(x):\n    return 99", original), original)


def test_import_is_in_scope_for_methods_in_evolve_block():
    original = (
        "class A:\n" + format_block("def f(self):\n    return 1", "    ", has_markers=True) + "\nresult = A().f()"
    )
    reply = "import math\nclass A:\n    def f(self):\n        return math.sqrt(4)"
    exec(merge_evolve_blocks(reply, original), namespace := {})
    assert namespace["result"] == 2
