"""Compiles a bin-packing heuristic, runs it on each instance, and checks its packings.

Both sets of instances are samples of one Weibull distribution (scale 45, shape 3), with one instance on each line.
"""

import math
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

CAPACITY = 100
TASK_DIRECTORY = Path(__file__).parent


def count_bins(executable, sizes):
    items = " ".join(map(str, sizes))
    bins = subprocess.run([executable], input=items, capture_output=True, text=True, check=True).stdout.split()
    if len(bins) != len(sizes):
        raise ValueError("the program should print only one bin index for each item")
    loads = Counter()
    for index, size in zip(bins, sizes, strict=True):
        loads[int(index)] += size
    if max(loads.values()) > CAPACITY:
        raise ValueError(f"a bin holds {max(loads.values())}, which exceeds the capacity of {CAPACITY}")
    return len(loads)


def score_program(program_path, instance_file):
    lines = instance_file.read_text(encoding="utf-8-sig").splitlines()
    instances = [list(map(int, line.split())) for line in lines if line.strip()]
    with tempfile.TemporaryDirectory() as directory:
        executable = Path(directory, "pack")
        subprocess.run(["g++", "-std=c++17", "-O1", program_path, "-o", executable], capture_output=True, check=True)
        bin_counts = [count_bins(executable, sizes) for sizes in instances]
    lower_bound = sum(math.ceil(sum(sizes) / CAPACITY) for sizes in instances)
    return {
        "combined_score": lower_bound / sum(bin_counts),
        "bins": sum(bin_counts),
        "private": {"bins_by_instance": bin_counts},
    }


def evaluate(program_path):
    return score_program(program_path, TASK_DIRECTORY / "instances.txt")


def evaluate_holdout(program_path):
    return score_program(program_path, TASK_DIRECTORY / "holdout" / "instances.txt")
