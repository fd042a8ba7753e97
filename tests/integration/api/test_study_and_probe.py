"""Studies and probes that are started through the Python interface."""

import re
from pathlib import Path

import numpy as np

import ttme
from tests.conftest import require_checkout
from tests.support.latex import compile_latex
from tests.support.method_files import MINIMAL_METHOD, write_method_file

HINT_METHOD = MINIMAL_METHOD.replace("Brief()", """Brief(f"Depth {self.context.options['depth']}")""")


def test_sweep_over_a_method_option_ends_in_one_latex_table(server, model_directories, tmp_path, monkeypatch):
    require_checkout("tttdiscover")
    monkeypatch.chdir(tmp_path)
    write_method_file(tmp_path, HINT_METHOD, "my_hint.py")
    settings = {"model": model_directories["qwen3"], "endpoint": server.url, "steps": 1, "parents": 1, "candidates": 2}
    definition = {"framework": "tttdiscover", "tasks": ["demo"], "arms": [Path("my_hint.py")], "seeds": range(1)}
    study = ttme.study(**definition, sweep={"method.depth": np.array([10, 2])}, parallel=1, **settings)
    runs = {depth: study.runs[f"demo-my_hint-depth={depth}-0"] for depth in (2, 10)}
    assert study.folder == tmp_path / "runs/study"
    assert all(f"Depth {depth}" in call["prompt"] for depth, run in runs.items() for call in run.calls)

    latex = ttme.compare(study, summary=True, format="latex")
    rows = re.findall(r"^my\\_hint \(method.depth=(\d+)\) & 1 & \D*([\d.]+)", latex, re.MULTILINE)
    assert rows == [(str(depth), f"{run.best.score:#.7g}") for depth, run in runs.items()]
    assert latex.count(r"\begin{tabular}") == 1 and "Uncontrolled" not in latex

    request_count = len(server.requests)
    (tmp_path / "study.toml").write_text(
        'framework = "tttdiscover"\ntasks = ["demo"]\narms = ["none", "my_hint.py"]\nseeds = [0]\n'
        '[sweep]\n"method.depth" = [10, 2]\n'
    )
    assert ttme.study("study.toml", arms=["my_hint"], settings=settings) == study
    assert len(server.requests) == request_count
    compile_latex(latex, tmp_path)


def test_probe_returns_its_result(copy_baseline_run, server, tmp_path, capsys):
    run = ttme.load(copy_baseline_run("tttdiscover", steps=3, memory__interval=1))
    result = ttme.probe(run, parents=1, candidates=2, primary_only=True, endpoint=server.url, out=tmp_path / "probe")
    assert result.finished and result.parents == 1 and list(result.conditions) == ["none", "both"]
    assert len(ttme.load(result.folder).candidates) == 4
    progress = capsys.readouterr().err
    assert "Probing" in progress and '"conclusion"' not in progress
