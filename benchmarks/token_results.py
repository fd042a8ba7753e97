"""python -m benchmarks.token_results DIRECTORY [FIGURE.png]

Summarizes the JSON files of `benchmarks.token_runs`, and draws the best score against tokens.
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from tabulate import tabulate

from benchmarks.max_cut.evaluator import evaluate
from benchmarks.token_runs import ARMS, PEER, TASK_DIRECTORY

COLORS = dict(zip(ARMS, ("#555555", "#0072b2", "#009e73", "#d55e00"), strict=True))


def get_best_score(run, token_limit, seed_score):
    return max([seed_score, *(score for tokens, score in run["points"] if score and tokens <= token_limit)])


def format_difference(scores, peer_scores):
    """Return the difference of the means, with Welch's 95% interval."""
    difference = np.mean(scores) - np.mean(peer_scores)
    if not (np.ptp(scores) or np.ptp(peer_scores)):
        return f"{difference:+.3f} (no variance)"
    interval = stats.ttest_ind(scores, peer_scores, equal_var=False).confidence_interval()
    return f"{difference:+.3f} ({interval.low:+.3f} to {interval.high:+.3f})"


def format_table(runs_by_arm, seed_score):
    half_tokens = np.mean([run["tokens"] for run in runs_by_arm[PEER]]) / 2
    peer_scores = [get_best_score(run, np.inf, seed_score) for run in runs_by_arm[PEER]]
    rows = []
    for arm, runs in runs_by_arm.items():
        half_scores = [get_best_score(run, half_tokens, seed_score) for run in runs]
        rows.append(
            {
                "Search": arm,
                "Tokens": f"{np.mean([run['tokens'] for run in runs]):,.0f}",
                "In memory calls": f"{np.mean([run['memory_tokens'] for run in runs]):,.0f}",
                "Candidates above the seed": sum(
                    (score or 0) > seed_score for run in runs for _, score in run["points"]
                ),
                "Final score, by seed": ", ".join(f"{get_best_score(run, np.inf, seed_score):.3f}" for run in runs),
                f"Mean at {half_tokens:,.0f} tokens": f"{np.mean(half_scores):.3f}",
                "Less OpenEvolve's final": "" if arm == PEER else format_difference(half_scores, peer_scores),
            }
        )
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def draw_figure(runs_by_arm, seed_score, path):
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for arm, runs in sorted(runs_by_arm.items(), key=lambda item: -max(run["tokens"] for run in item[1])):
        token_counts = np.linspace(0, max(run["tokens"] for run in runs), 400)
        scores = np.array([[get_best_score(run, tokens, seed_score) for tokens in token_counts] for run in runs])
        axes.plot(token_counts, scores.mean(axis=0), color=COLORS[arm], label=f"{arm}: mean of {len(runs)} seeds")
        axes.fill_between(token_counts, scores.min(axis=0), scores.max(axis=0), color=COLORS[arm], alpha=0.12, lw=0)
        axes.plot(token_counts[-1], scores[:, -1].mean(), "|", color=COLORS[arm], markersize=14, markeredgewidth=2)
        points = np.array([point for run in runs for point in run["points"]], dtype=float)
        axes.scatter(*points.T, color=COLORS[arm], s=10, alpha=0.6)
    peer_score = np.mean([get_best_score(run, np.inf, seed_score) for run in runs_by_arm[PEER]])
    half_tokens = np.mean([run["tokens"] for run in runs_by_arm[PEER]]) / 2
    axes.plot(half_tokens, peer_score, "k*", markersize=12, label="target: OpenEvolve's score for half its tokens")
    axes.set(xlabel="Prompt and reply tokens, counted at the server", ylabel="Share of the weight cut")
    figure.legend(
        title="Lines: best so far. Bands: range of seeds. Dots: candidates", loc="outside lower center", ncols=2
    )
    figure.savefig(path, dpi=110)


def main(directory, figure_path=None):
    runs = [json.loads(path.read_bytes()) for path in sorted(Path(directory).glob("*.json"))]
    runs_by_arm = {arm: [run for run in runs if run["arm"] == arm] for arm in ARMS}
    seed_score = evaluate(TASK_DIRECTORY / "initial_program.py")["combined_score"]
    print(f"The seed scores {seed_score:.3f}.\n{format_table(runs_by_arm, seed_score)}")
    if figure_path:
        draw_figure(runs_by_arm, seed_score, figure_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
