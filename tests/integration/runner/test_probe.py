"""`ttme probe`: its conditions, prompts, resumption and results."""

import json
import re
import signal
from collections import Counter
from pathlib import Path

import pytest

from tests.conftest import EXAMPLE_METHOD_PATHS, REAL_RUN
from tests.support import fake_llm
from tests.support.runner import query_rows, read_candidate_prompts, run_ttme, start_ttme, wait_until
from tests.support.user_tasks import generate_guess_answer, write_task_directory
from ttme import compare, load

MEMORY_TOML = '[[guidelines]]\ntext = "Keep calm"\n'
GUIDELINE_PATTERN = re.compile(r"^- w\d[\w >-]*", re.MULTILINE)
DIRECTION_PATTERN = re.compile(r"# Direction for this attempt\n([\w ]*)")


def run_probe_command(run_directory, server, *extra_argv, **options):
    return json.loads(run_ttme("probe", run_directory, "--endpoint", server.url, "--json", *extra_argv, **options).out)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_prompt(run_directory, candidate_id):
    (call,) = query_rows(run_directory, "SELECT prompt FROM calls WHERE candidate = ?", candidate_id)
    return call["prompt"]


def test_each_condition_gets_its_part_of_the_memory_at_the_parents_step(framework, copy_baseline_run, server, tmp_path):
    run_directory = copy_baseline_run(framework, steps=3, memory__interval=1)
    original_files = read_files(run_directory)
    dry_run_argv = ["probe", run_directory, "--endpoint", server.url, "--dry-run"]
    assert "parents of" in run_ttme(*dry_run_argv).out
    stdout = run_ttme(*dry_run_argv, "--parents", 1).out
    assert "1 parent of" in stdout and "It takes 6 parents to show any difference" in stdout
    assert not server.requests and not list(tmp_path.glob(f"{run_directory.name}-*"))

    options = ["--parents", 3, "--candidates", 2]
    result = run_probe_command(run_directory, server, *options)
    probe_directory, conditions = result["folder"], result["conditions"]
    assert read_files(run_directory) == original_files
    assert list(conditions) == ["none", "guidelines", "strategy", "both", "placebo"]
    primary_pairs = [(pair["a"], pair["b"], pair["measure"]) for pair in result["pairs"] if pair["primary"]]
    assert primary_pairs == [("both", "none", "improved")]
    assert conditions["both"]["tokens"] > conditions["none"]["tokens"]

    picks = json.loads(query_rows(probe_directory, "SELECT value FROM meta WHERE key = 'probe'")[0]["value"])["picks"]
    parent_programs = {row["code"] for row in query_rows(probe_directory, "SELECT code FROM parents")}
    assert len(parent_programs) == len(picks) == result["parents"]
    assert {step for step, _ in picks} == {1, 2}  # these steps have different memories
    for parent_index, (step, slot) in enumerate(picks):
        prompts = [read_prompt(probe_directory, f"0-{parent_index * 10 + 2 * index}") for index in range(5)]
        expected = GUIDELINE_PATTERN.findall(read_prompt(run_directory, f"{step}-{slot * 4}"))
        assert expected and list(map(GUIDELINE_PATTERN.findall, prompts)) == [[], expected, [], expected, []]
        directions = list(map(DIRECTION_PATTERN.findall, prompts))
        assert directions[:2] == [[], []] and directions[2] == directions[3] != directions[4] != []

    labels = [candidate["condition"] for candidate in load(probe_directory).candidates]
    assert labels == [name for name in conditions for _ in range(2)] * len(picks)
    assert "direct, in the condition guidelines" in run_ttme("show", probe_directory, "0-13").out

    request_count = len(server.requests)
    assert run_probe_command(run_directory, server, *options) == result and len(server.requests) == request_count
    assert list(compare(tmp_path).experiments[0].cost) == ["ttme"]
    run_ttme("report", run_directory, "--out", tmp_path / "report.html")
    assert "It does not measure the final score" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("framework_name", "task"),
    [("tttdiscover", "demo"), ("tttdiscover", "ac1"), ("tttdiscover", "erdos"), ("thetaevolve", "ac3")],
)
def test_condition_none_reproduces_the_prompt_from_the_run(framework_name, task, build_short_run, server, tmp_path):
    argv, run_directory = build_short_run(framework_name, task, arm="none", steps=3, candidates=2, budget=20)
    run_ttme(*argv)
    assert "--memory-from" in run_ttme("probe", run_directory, "--endpoint", server.url, expected_code=2).err
    (tmp_path / "memory.toml").write_text(MEMORY_TOML)
    result = run_probe_command(run_directory, server, "--candidates", 1, "--memory-from", tmp_path / "memory.toml")
    assert list(result["conditions"]) == ["none", "guidelines"] and result["parents"] > 1

    def normalize_prompt(prompt):
        if framework_name == "thetaevolve":  # it samples the wording outside the parent's section at random
            return re.search(r"- Current Program -.*?\n```\n", prompt, re.DOTALL)[0]
        return prompt.replace("\n", "")

    prompts = [prompt for prompt in read_candidate_prompts(result["folder"]) if "Keep calm" not in prompt]
    assert len(prompts) == result["parents"]
    assert set(map(normalize_prompt, prompts)) <= set(map(normalize_prompt, read_candidate_prompts(run_directory)))


def test_probe_resumes_after_sigkill_and_detects_effective_memory(build_short_run, server, tmp_path):
    server.generate_answer = generate_guess_answer
    task_directory = write_task_directory(tmp_path / "problem")
    argv, run_directory = build_short_run("tttdiscover", task_directory, arm="none", steps=4, parents=3, candidates=2)
    run_ttme(*argv)
    (tmp_path / "memory.toml").write_text(MEMORY_TOML)
    server.generate_answer = lambda prompt, rng: fake_llm.format_code_block(
        f"def guess():\n    return {950 if 'Keep calm' in prompt else 1}"
    )
    server.requests.clear()
    options = ["--candidates", 2, "--memory-from", tmp_path / "memory.toml", "--set=concurrency=2"]
    server.get_delay_seconds = lambda: 0.05
    process = start_ttme("probe", run_directory, "--endpoint", server.url, *options)
    wait_until(lambda: len(server.requests) > 12)
    (probe_directory,) = tmp_path.glob("run-probe-*")
    wait_until(lambda: query_rows(probe_directory, "SELECT key FROM calls"))
    process.process.kill()
    process.wait_for_exit(-signal.SIGKILL)
    unsaved_count = len(server.requests) - len(query_rows(probe_directory, "SELECT key FROM calls"))
    result = run_probe_command(run_directory, server, *options)
    assert result["conclusion"].startswith("The memory helps: 100.0%") and result["pairs"][0]["difference"] == 1
    request_counts = Counter(request["seed"] for request in server.requests)
    assert sum(count > 1 for count in request_counts.values()) <= unsaved_count + 2  # and two in transit


@pytest.mark.parametrize(
    "arm", [*EXAMPLE_METHOD_PATHS, "ttme-release", "ttme-adaptive"], ids=lambda arm: Path(arm).stem
)
def test_black_box_method_is_probed_with_its_briefs_from_the_run(arm, build_short_run, server):
    argv, run_directory = build_short_run(arm=arm, steps=3, candidates=2)
    run_ttme(*argv)
    server.requests.clear()
    result = run_probe_command(run_directory, server, "--candidates", 2)
    assert list(result["conditions"]) == ["none", "method"]
    assert len(server.requests) == 4 * result["parents"]
    query = "SELECT prompt FROM calls JOIN candidates ON id = candidate WHERE position % 4 > 1"
    method_prompts = {call["prompt"] for call in query_rows(result["folder"], query)}
    assert method_prompts <= set(read_candidate_prompts(run_directory))


def test_untrusted_stored_method_requires_the_arm_option(build_short_run, server, tmp_path):
    argv, run_directory = build_short_run(arm=EXAMPLE_METHOD_PATHS[-1], steps=1, parents=1, candidates=2)
    run_ttme(*argv)
    other_user_env = {"TTME_HOME": tmp_path / "another user"}
    stderr = run_ttme("probe", run_directory, "--endpoint", server.url, env=other_user_env, expected_code=2).err
    assert "has not been run here" in stderr and "--arm FILE.py" in stderr
    result = run_probe_command(run_directory, server, "--candidates", 1, "--arm", EXAMPLE_METHOD_PATHS[0])
    assert result["arm"] == "fixed_hints"


def test_recorded_probe_matches_the_documented_results():
    result = json.loads(run_ttme("show", REAL_RUN.with_name("real_run-probe"), "--json").out)
    counts = [(round(40 * rates["valid"]), round(40 * rates["improved"])) for rates in result["conditions"].values()]
    assert counts == [(35, 31), (18, 13), (36, 26), (27, 17), (27, 13)]
    assert result["pairs"][0]["p"] == 6 / 128 and result["conclusion"].startswith("The memory hurts")
