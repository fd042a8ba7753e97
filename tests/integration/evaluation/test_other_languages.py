"""Task directories whose programs are not in Python."""

import json
import math
import shutil
from pathlib import Path

import pytest

from tests.integration.execution.conftest import get_sandbox_error
from tests.support import fake_llm
from tests.support.runner import query_rows, read_candidate_prompts, run_ttme
from tests.support.user_tasks import create_evaluator, evaluate_code, load_task, write_task_directory
from ttme import load
from ttme.evaluation.sandbox_runner import SandboxRunner
from ttme.exceptions import UsageError
from ttme.store import open_store

EXAMPLE = Path(__file__).parents[3] / "examples" / "bin_packing"
FIRST_FIT = "        if (free_space[bin] >= size) return bin;"
BEST_FIT = """\
        int best = bin;
        for (int other = bin; other < bin_count; ++other) {
            if (free_space[other] >= size && free_space[other] < free_space[best]) best = other;
        }
        if (free_space[bin] >= size) return best;"""

requires_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")


def compute_score(file_name, choose_space):
    """Pack the example's instances in Python, independently of its evaluator."""
    bound = bin_count = 0
    for line in (EXAMPLE / file_name).read_text().splitlines():
        spaces = []
        for size in (sizes := list(map(int, line.split()))):
            if fitting := [space for space in spaces if space >= size]:
                spaces[spaces.index(choose_space(fitting))] -= size
            else:
                spaces.append(100 - size)
        bound, bin_count = bound + math.ceil(sum(sizes) / 100), bin_count + len(spaces)
    return bound / bin_count


@requires_compiler
def test_cpp_example_is_searched_and_scored_on_its_holdout(framework, build_short_run, server, tmp_path):
    seed_code = (EXAMPLE / "initial_program.cpp").read_text()
    edits = iter([BEST_FIT, "        return undeclared_name;"])

    def generate_answer(prompt, rng):
        if fake_llm.detect_operation(prompt) != "generate":
            return fake_llm.generate_answer(prompt, rng)
        edit = next(edits, None)
        if not edit:
            return "I have no idea."
        if framework == "thetaevolve":
            return fake_llm.format_diff(FIRST_FIT, edit)
        block = seed_code.split("// EVOLVE-BLOCK-")[1].removeprefix("START").replace(FIRST_FIT, edit)
        return f"```c++{block}```\nBuild it with\n```sh\ng++ program.cpp\n```"

    server.generate_answer = generate_answer
    argv, directory = build_short_run(framework, EXAMPLE, arm="guidelines", steps=2, parents=1, candidates=2)
    run_ttme(*argv)

    records = list(load(directory).iter_candidates())
    (best,) = (record for record in records if record["valid"])
    assert best["score"] == compute_score("instances.txt", min)
    assert best["holdout_score"] == compute_score("holdout/instances.txt", min) != best["score"]
    assert sum(best["private_metrics"]["bins_by_instance"]) == best["metrics"]["bins"] and best["language"] == "cpp"
    with open_store(directory) as store:
        assert store.metadata.seed_score == compute_score("instances.txt", lambda spaces: spaces[0])
        seed_holdout = store.holdouts.find_holdout(store.metadata.seed["id"])
        assert seed_holdout.score == compute_score("holdout/instances.txt", lambda spaces: spaces[0])
    assert (directory / "best_program.cpp").read_text() == seed_code.replace(FIRST_FIT, BEST_FIT)
    assert not (directory / "best_program.py").exists()

    prompts = {call["key"]: call["prompt"] for call in query_rows(directory, "SELECT key, prompt FROM calls")}
    assert "```cpp\n#include <cstdio>" in prompts["0/generate/0-0/1"]
    assert not [key for key, prompt in prompts.items() if "generate" in key and "```python" in prompt]
    assert any("program.cpp:10:16: error: ‘undeclared_name’ was not declared" in text for text in prompts.values())  # noqa: RUF001

    assert json.loads(run_ttme("rerun", directory, "--json").out)["score"] == best["score"]
    start = tmp_path / "start.cpp"
    start.write_bytes(b"\xef\xbb\xbf" + (directory / "best_program.cpp").read_bytes().replace(b"\n", b"\r\n"))
    sizes = {"arm": "none", "steps": 1, "parents": 1, "candidates": 1}
    argv, warm_directory = build_short_run(framework, EXAMPLE, "--start-from", start, name="warm", **sizes)
    run_ttme(*argv)
    assert (warm_directory / "best_program.cpp").read_bytes() == (directory / "best_program.cpp").read_bytes()
    with open_store(warm_directory) as store:
        assert [record.score for record in store.holdouts.list_holdouts().values()] == [best["holdout_score"]]


BUILD = 'subprocess.run(["g++", path, "-o", "main"], {})'
RUN = 'subprocess.run(["./main"], capture_output=True, check=True)'


@requires_compiler
@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])
@pytest.mark.parametrize(
    "statement",
    [
        BUILD.format("capture_output=True, check=True"),
        BUILD.format("check=True"),
        f"if {BUILD.format('capture_output=True')}.returncode: return {{'combined_score': 0}}",
        f"if {BUILD.format('capture_output=True')}.returncode: return {{'combined_score': -1e9}}",
        "import os; text = os.popen(f'g++ {path} 2>&1').read()\n    return {'a': 0, 'error': 'no', 'stderr': text}",
    ],
)
def test_compiler_error_is_reported_however_the_evaluator_handles_it(tmp_path, sandbox, statement):
    evaluator = f"import subprocess\ndef evaluate(path):\n    {statement}"
    files = {"initial_program_py": None, "initial_program_cpp": "int main() {}", "evaluator_py": evaluator}
    task = load_task(write_task_directory(tmp_path / "task", **files))
    result = evaluate_code(task, "#warning first\nint main() { return x; }", sandbox=require_sandbox(sandbox))
    assert result.score is None and result.error.startswith("CompileError: program.cpp:2:21: error: ")
    assert "int main() { return x; }" in result.detail


def require_sandbox(sandbox):

    if error := get_sandbox_error(sandbox):
        pytest.skip(error)
    return sandbox


@pytest.mark.parametrize(
    ("code", "score", "error", "detail"),
    [
        ("echo 3", 3, "", ""),
        ("echo 0", 0, "", ""),
        ("echo oops >&2; exit 4", None, "The command sh exited with code 4", "oops"),
        ("kill -SEGV $$", None, "The command sh died: Segmentation fault", ""),
    ],
)
def test_crash_is_a_failure_when_the_evaluator_returns_zero(tmp_path, code, score, error, detail):
    evaluator = (
        "import subprocess\ndef evaluate(path):\n    assert path.endswith('.bash')\n"
        "    return {'combined_score': int(subprocess.run(['sh', path], capture_output=True).stdout or 0)}"
    )
    files = {"initial_program_py": None, "initial_program_sh": "echo 1", "config_yaml": "file_suffix: bash"}
    result = evaluate_code(load_task(write_task_directory(tmp_path / "task", evaluator_py=evaluator, **files)), code)
    assert (result.score, result.error, result.detail) == (score, error, detail)


def test_seed_that_a_checker_rejects_keeps_its_score_and_one_that_crashes_fails(tmp_path):
    evaluator = (
        "import subprocess\ndef evaluate(path):\n    subprocess.run(['sh', path])\n    return {'combined_score': 0}"
    )
    files = {"initial_program_py": None, "initial_program_sh": "true", "evaluator_py": evaluator}
    task_evaluator = create_evaluator(load_task(write_task_directory(tmp_path / "task", **files)))

    def evaluate_seed(code):
        return SandboxRunner().run_attempt(lambda attempt: task_evaluator.evaluate_seed(attempt, code, None))

    result = evaluate_seed("exit 1")
    assert (result.score, result.feedback) == (0, "Invalid result: The command sh exited with code 1")
    with pytest.raises(UsageError, match=r"(?s)exited with code 127.*no_such_compiler.*sandbox_paths"):
        evaluate_seed("no_such_compiler")


def test_text_that_contains_a_fence_survives_prompt_and_reply(build_short_run, server, tmp_path):
    seed = "Answer as in:\n```json\n{}\n```\nBe brief."
    evaluator = "def evaluate(path):\n    return {'combined_score': len(open(path).read())}"
    files = {"initial_program_py": None, "initial_program_md": seed, "evaluator_py": evaluator}
    server.generate_answer = lambda *_: f"````markdown\n{seed} Check it.\n````"
    task = write_task_directory(tmp_path / "task", **files)
    argv, directory = build_short_run("tttdiscover", task, arm="none", steps=1, parents=1, candidates=1)
    run_ttme(*argv)
    (prompt,) = read_candidate_prompts(directory)
    assert f"````markdown\n{seed}\n````" in prompt and "in one ````markdown block" in prompt
    assert (directory / "best_program.md").read_text() == f"{seed} Check it.\n"
