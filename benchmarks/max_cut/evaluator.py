"""Scores a maximum-cut heuristic. It runs the program in a limited subprocess, because OpenEvolve sets no limits."""

import itertools
import json
import random
import subprocess
import sys

NODE_COUNT, EDGE_COUNT, GRAPH_COUNT = 100, 400, 3
RUNNER = """
import json, random, resource, runpy, sys
import numpy
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (4, 4))
random.seed(0)
numpy.random.seed(0)
node_count, graphs = json.load(sys.stdin)
partition = runpy.run_path(sys.argv[1])["partition"]
print("\\n" + json.dumps([[int(side) for side in partition(node_count, list(map(tuple, edges)))] for edges in graphs]))
"""


def generate_graph(seed):
    rng = random.Random(seed)
    pairs = rng.sample(list(itertools.combinations(range(NODE_COUNT), 2)), EDGE_COUNT)
    return [(u, v, rng.randint(1, 20)) for u, v in pairs]


def run_program(program_path, graphs):
    argv, graphs_json = [sys.executable, "-c", RUNNER, program_path], json.dumps([NODE_COUNT, graphs])
    process = subprocess.run(argv, input=graphs_json, capture_output=True, text=True, timeout=15)
    if process.returncode:
        raise ValueError("the program ran out of time" if process.returncode < 0 else process.stderr.splitlines()[-1])
    partitions = json.loads(process.stdout.splitlines()[-1])
    if any(len(sides) != NODE_COUNT or not set(sides) <= {0, 1} for sides in partitions):
        raise ValueError(f"partition should return {NODE_COUNT} values, each 0 or 1")
    return partitions


def evaluate(program_path):
    graphs = [generate_graph(seed) for seed in range(GRAPH_COUNT)]
    try:
        partitions = run_program(program_path, graphs)
    except (ValueError, IndexError, subprocess.TimeoutExpired) as error:
        return {"combined_score": 0.0, "error": str(error)[-300:]}
    edges = [
        (weight, sides[u] != sides[v])
        for graph, sides in zip(graphs, partitions, strict=True)
        for u, v, weight in graph
    ]
    return {"combined_score": sum(weight for weight, is_cut in edges if is_cut) / sum(weight for weight, _ in edges)}
