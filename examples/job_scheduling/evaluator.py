"""Scores a scheduling rule by the share of the cost that it saves, against doing the jobs as they are listed."""

import csv
import runpy
from collections import defaultdict
from pathlib import Path

from costs import total_cost


def read_instances():
    instances = defaultdict(list)
    with Path(__file__).with_name("jobs.csv").open(encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            instances[row["instance"]].append((int(row["duration"]), int(row["due"]), int(row["weight"])))
    return instances


def evaluate(program_path):
    instances = read_instances()
    schedule = runpy.run_path(program_path)["schedule"]
    costs = {}
    for name, jobs in instances.items():
        order = list(schedule(list(jobs)))
        if sorted(order) != list(range(len(jobs))):
            raise ValueError(f"the order should hold each index from 0 to {len(jobs) - 1} once")
        costs[name] = total_cost(jobs, order)
    as_listed = sum(total_cost(jobs, range(len(jobs))) for jobs in instances.values())
    return {"combined_score": 1 - sum(costs.values()) / as_listed, "total_cost": sum(costs.values())}
