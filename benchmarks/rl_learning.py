"""Compares a real model's mean reward in the `ttt` and `none` arms, on a task with short replies."""

from statistics import mean

from benchmarks.real_server import MODEL
from tests.support.runner import query_rows, run_ttme
from ttme.frameworks.programs import compute_fitness

SEEDS = (0, 1, 2)
STEP_COUNT = 6
LEARNING_RATE = 5e-4  # upstream's 4e-5 is for 50 steps of 512 candidates
SEED_SCORE = 2
TASK = """
DESCRIPTION = "Return a list of different even numbers, each below 20. A longer list scores more."
MAXIMIZE = True
SEED_PROGRAM = "def solve(previous):\\n    return [2, 4]"


def score(numbers):
    if not numbers or len(set(numbers)) < len(numbers) or not set(numbers) <= set(range(0, 20, 2)):
        raise ValueError("expected different even numbers from 0 to 18")
    return len(numbers)
"""


def run_arm(work_directory, arm, seed):
    """Return the mean reward of each step. An invalid candidate's is 0."""
    (task := work_directory / "even_numbers.py").write_text(TASK)
    run_directory = work_directory / f"{arm}-{seed}"
    options = ["--task", task, "--model", MODEL, "--arm", arm, "--seed", seed, "--out", run_directory]
    options += ["--steps", STEP_COUNT, "--parents", 1, "--candidates", 16, "--set=reply_tokens=48"]
    if arm == "ttt":
        options += ["--set=training.backend=local", f"--set=training.learning_rate={LEARNING_RATE}"]
    run_ttme("run", "tttdiscover", *options)
    steps = [
        query_rows(run_directory, "SELECT score FROM candidates WHERE step = ?", step) for step in range(STEP_COUNT)
    ]
    return [
        mean(compute_fitness(row["score"], SEED_SCORE, True) if row["score"] else 0 for row in step) for step in steps
    ]


def compare_rewards(work_directory):
    for seed in SEEDS:
        frozen_reward, trained_reward = (mean(run_arm(work_directory, arm, seed)[1:]) for arm in ("none", "ttt"))
        yield (
            f"Mean reward after the first update, seed {seed}",
            frozen_reward,
            trained_reward,
            "",
            trained_reward / frozen_reward,
            "> 1",
        )
