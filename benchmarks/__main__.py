"""python -m benchmarks [NAME...]

Each benchmark takes a work directory and yields rows, which are the arguments of `format_row`.
"""

import operator
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import (
    adaptive,
    full_cache,
    host,
    probe_power,
    real_server,
    rl_learning,
    rl_update,
    scale,
    schedules,
    small_jobs,
)
from ttme.runner.launch import disable_telemetry
from ttme.upstream.checkout import find_checkout

BENCHMARKS = {
    "thetaevolve-step": partial(schedules.compare_step_times, framework="thetaevolve"),
    "tttdiscover-step": partial(schedules.compare_step_times, framework="tttdiscover"),
    "thetaevolve-study": partial(schedules.compare_study_times, framework="thetaevolve"),
    "tttdiscover-study": partial(schedules.compare_study_times, framework="tttdiscover"),
    "small-jobs": small_jobs.compare_with_openevolve,
    "first-request": partial(small_jobs.compare_with_openevolve, should_measure_rate=False),
    "full-cache": full_cache.compare_lost_tokens,
    "adaptive": adaptive.compare_improved_shares,
    "probe": probe_power.measure_probe_power,
    "host": host.compare_host_costs,
    "memory": host.measure_peak_memory,
    "start": host.compare_startup_times,
    "long": scale.measure_long_run,
    "commands": scale.time_commands,
    "real-server": real_server.compare_schedules,
    "rl-update": rl_update.compare_update_times,
    "rl-memory": rl_update.measure_long_sample,
    "rl-learning": rl_learning.compare_rewards,
}
COMPARISON_OPERATORS = {">=": operator.ge, "<=": operator.le, "<": operator.lt, ">": operator.gt}


def format_row(name, baseline, measured, unit, ratio, target):
    """Format one result. `target`, such as ">= 2", applies to `ratio`, or to `measured` if `ratio` is None."""
    cells = ["" if value is None else f"{value:,.{0 if value >= 100 else 2}f} {unit}" for value in (baseline, measured)]
    if target:
        relation, bound = target.split()
        target += " met" if COMPARISON_OPERATORS[relation](ratio or measured, float(bound)) else " MISSED"
    return f"{name:<72}{cells[0]:>11}{cells[1]:>11}{f'{ratio:.2f}x' if ratio else '':>9}  {target}"


def main(names):
    if not set(names) <= BENCHMARKS.keys():
        sys.exit(f"Unknown benchmark. Choose from: {', '.join(BENCHMARKS)}")
    if not (find_checkout("tttdiscover") and find_checkout("thetaevolve")):
        sys.exit("The benchmarks need both clones. Run `python bootstrap.py`.")
    disable_telemetry()
    print(f"{'':<72}{'baseline':>11}{'TTME':>11}{'ratio':>9}  target", flush=True)
    for name in names or BENCHMARKS:
        with TemporaryDirectory() as work_directory:
            for row in BENCHMARKS[name](Path(work_directory)):
                print(format_row(*row), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
