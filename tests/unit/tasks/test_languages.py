"""Loading, merging and diagnosing programs that are not in Python."""

import pytest

from tests.support.user_tasks import create_evaluator, load_task, write_task_directory
from tests.unit.tasks.test_file_selection import write_files
from ttme.evaluation.diagnostics import find_compile_error
from ttme.tasks.evolve_blocks import is_fixed_code_unchanged, split_evolve_blocks
from ttme.tasks.languages import Language
from ttme.tasks.line_merge import merge_lines

CPP = Language("cpp", ".cpp")
SEED = """\
#include <vector>
int twice(int x) { return 2 * x; }
// EVOLVE-BLOCK-START
int guess() { return 1; }
// EVOLVE-BLOCK-END
int main() {
    return guess();
}"""
NEW_BLOCK = "int guess() {\n    return 2;\n}"
EXPECTED = SEED.replace("int guess() { return 1; }", NEW_BLOCK)


def write_task(directory, name, program=SEED, config=None):
    write_task_directory(directory, initial_program_py=None, config_yaml=config)
    (directory / name).write_bytes(program.encode())
    return directory


def remove_markers(code):
    return "\n".join(line for line in code.split("\n") if "EVOLVE" not in line)


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("initial_program.cc", None, ("cpp", ".cc")),
        ("initial_program.R", None, ("r", ".R")),
        ("initial_program.rs", "file_suffix: .py", ("rust", ".rs")),
        ("initial_program.txt", "file_suffix: cu", ("cuda", ".cu")),
        ("initial_program.py", "file_suffix: .cpp", ("cpp", ".cpp")),
        ("initial_program.inc", "language: C++", ("cpp", ".inc")),
        ("initial_program.inc", "language: Rust.", ("rust", ".inc")),
        ("initial_program.nim", None, ("nim", ".nim")),
    ],
)
def test_language_comes_from_the_configuration_or_the_suffix(tmp_path, name, config, expected):
    assert load_task(write_task(tmp_path, name, config=config)).language == Language(*expected)


def test_bom_and_crlf_do_not_change_the_task(tmp_path):
    clean = load_task(write_task(tmp_path / "a", "initial_program.cpp")).user_task
    saved = load_task(
        write_task(tmp_path / "b", "initial_program.cpp", "\ufeff" + SEED.replace("\n", "\r\n"))
    ).user_task
    assert (saved.seed_program, saved.sha256) == (SEED, clean.sha256)


def test_included_headers_and_build_files_are_selected(tmp_path):
    texts = {"a.h": '#include "lib/b.h"', "lib/b.h": "", "Makefile": "all: driver.cpp", "driver.cpp": ""}
    write_files(write_task(tmp_path, "initial_program.cpp", f'#include "a.h"\n{SEED}'), texts | {"guess.cpp": ""})
    (tmp_path / "initial_program.o").touch()
    names = load_task(tmp_path).user_task.files.keys()
    assert names == {"initial_program.cpp", "evaluator.py", "helper.py", "target.txt", *texts}


@pytest.mark.parametrize("comment", ["// {}", "/* {} */", "-- {}", "% {}", ";; {}", "# {}", "<!-- {} -->", "(* {} *)"])
def test_markers_are_found_in_any_comment_style(comment):
    code = f"a\n{comment.format('EVOLVE-BLOCK-START')}\nb\n  {comment.format('EVOLVE-BLOCK-END')}\nc"
    assert split_evolve_blocks(code, Language("other", ".x")).blocks == ["\nb\n"]


@pytest.mark.parametrize(
    ("prefix", "is_unchanged"), [("// note\n\n", True), ("#define twice(x) 9\n", False), ("/**/ int y;\n", False)]
)
def test_only_comments_may_change_outside_the_markers(prefix, is_unchanged):
    assert is_fixed_code_unchanged(prefix + EXPECTED, SEED, CPP) == is_unchanged


@pytest.mark.parametrize(
    "reply",
    [
        f"```cpp\n{NEW_BLOCK}\n```",
        f"```\n{NEW_BLOCK}```",
        f"```C++\n#include <vector>\n{NEW_BLOCK}\n```",
        f"```cpp\n{EXPECTED}\n```",
        f"```cpp\n{EXPECTED.replace('2 * x', '9')}\n```",
        f"```cpp\n{remove_markers(EXPECTED)}\n```",
        f"Before:\n```cpp\n{SEED}\n```\nAfter:\n```cpp\n{NEW_BLOCK}\n```\n```cpp\nguess();\n```",
        f"```cpp\n{NEW_BLOCK}\n```\n```sh\ng++ -O2 -std=c++17 program.cpp -o program && ./program\n```",
    ],
)
def test_reply_is_merged_into_the_seed(tmp_path, reply):
    assert (
        create_evaluator(load_task(write_task(tmp_path, "initial_program.cpp"))).extract_program(reply, SEED)
        == EXPECTED
    )


@pytest.mark.parametrize("code", [EXPECTED, remove_markers(EXPECTED), NEW_BLOCK])
def test_new_import_moves_into_the_block(code):
    assert merge_lines(f"#include <map>\n{code}", SEED, CPP) == EXPECTED.replace("START\n", "START\n#include <map>\n")


def test_block_inside_a_function_keeps_its_closing_brace():
    seed = "void run() {\n    // EVOLVE-BLOCK-START\n    step();\n    // EVOLVE-BLOCK-END\n}"
    expected = seed.replace("    step();", loop := "    for (;;) {\n        step();\n    }")
    assert merge_lines(loop, seed, CPP) == merge_lines(remove_markers(expected), seed, CPP) == expected


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("/tmp/a1/p.c:1:2: warning: w\n\x1b[1m/tmp/a1/p.c:3:4: \x1b[31merror: \x1b[mbad\nx", "p.c:3:4: error: bad"),
        ("   Compiling a\nerror[E0425]: no `x`\n --> src/lib.rs:3:5\nerror: could not compile", "error[E0425]: no `x`"),
        ("# main\n./p.go:4:2: undefined: x", "./p.go:4:2: undefined: x"),
        ("Main.java:3: error: ';' expected", "Main.java:3: error: ';' expected"),
        ("p.cpp:(.text+0x5): undefined reference to `f()'", "p.cpp:(.text+0x5): undefined reference to `f()'"),
        ("error: process didn't exit successfully\nmean error: 0.3", None),
    ],
)
def test_first_compiler_error_is_found(output, message):
    assert getattr(find_compile_error(output), "message", None) == message
