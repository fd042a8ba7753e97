"""What each installation needs. scripts/check_wheel.sh covers the built wheel."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import has_python, require_checkout
from tests.support import fake_llm
from tests.support.runner import build_run_argv, query_rows, run_ttme
from ttme.exceptions import TtmeError
from ttme.execution import paper_environment
from ttme.store import Store
from ttme.utils import installation

ROOT = Path(__file__).parents[2]
OPTIONAL_MODULES = sorted(
    {module for modules in installation.MODULES_BY_EXTRA.values() for module in modules} - {"tqdm"}
)
SLIME_PINS = ("numpy<2", "transformers==4.57.1", "llguidance<0.8")


def run_uv(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "uv", *arguments], text=True, check=True, stdout=subprocess.PIPE, **options
    )


def run_without_optional_modules(*argv):
    code = f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL_MODULES})); from ttme.cli.main import main; main()"
    return subprocess.run([sys.executable, "-c", code, *map(str, argv)], capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("name", "task"), [("tttdiscover", "demo"), ("tttdiscover", "ac1"), ("thetaevolve", "ac3")])
def test_frozen_arm_on_a_server_needs_no_extra(name, task, build_short_run, build_chat_run):
    for argv, directory in (
        build_short_run(name, task, steps=1, parents=1),
        build_chat_run(name, task, steps=1, parents=1),
    ):
        finished = run_without_optional_modules(*argv)
        assert finished.returncode == 0 and "Warning: " not in finished.stderr and "PyTorch" not in finished.stderr, (
            finished.stderr
        )
        assert query_rows(directory, "SELECT id FROM candidates WHERE score NOT NULL")


@pytest.mark.parametrize(
    ("options", "extra"),
    [
        (["--set=serving=embedded"], "demo"),
        (["--set=serving=embedded", "--arm=ttt", "--set=training.backend=local"], "training"),
        (["--arm=ttt", "--set=training.url=127.0.0.1:9"], "tinker"),
        (["--endpoint=127.0.0.1:9", "--ray=127.0.0.1:9", "--set=wandb_project=p"], "ray,wandb"),
    ],
)
def test_missing_extra_error_gives_the_install_command(options, extra, model_directories, tmp_path):
    argv = ["run", "tttdiscover", "--model", model_directories["qwen3"], "--out", tmp_path / "run", *options]
    refused, planned = run_without_optional_modules(*argv), run_without_optional_modules(*argv, "--dry-run")
    assert (refused.returncode, planned.returncode) == (1, 0) and not (tmp_path / "run").exists()
    for text in (refused.stderr, planned.stdout):
        assert f"Run: {installation.format_install_command(*extra.split(','))}" in text


def test_install_command_uses_pip_outside_a_checkout(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert re.search(r" -m pip install 'ttme\[demo,ray\]==\d", installation.format_install_command("demo", "ray"))


def test_vllm_resolves_with_every_other_extra():
    arguments = ["pyproject.toml", "--all-extras", "--only-binary=:all:", "--python-platform=x86_64-manylinux_2_39"]
    assert re.search(r"^vllm==", run_uv("pip", "compile", *arguments, cwd=ROOT).stdout, re.MULTILINE)


def test_lock_file_names_no_registry():
    assert "://" not in (ROOT / "requirements.lock").read_text()


def test_ttme_resolves_beside_slimes_pins():
    arguments = ["pyproject.toml", "-", "--extra=thetaevolve", "--only-binary=:all:", "--python-version=3.12"]
    assert "numpy==1." in run_uv("pip", "compile", *arguments, cwd=ROOT, input="\n".join(SLIME_PINS)).stdout


def test_ttme_runs_beside_slimes_pins(model_directories, server, tmp_path):
    require_checkout("thetaevolve", "ac3")
    if not has_python("3.12"):
        pytest.skip("uv finds no Python 3.12")
    run_uv("venv", "--python=3.12", tmp_path / "venv", cwd=tmp_path)
    run_uv("pip", "install", "--python", tmp_path / "venv", f"{ROOT}[thetaevolve]", *SLIME_PINS, cwd=tmp_path)
    argv = build_run_argv("thetaevolve", "ac3", tmp_path / "run", model_directories["qwen3"], server.url, steps=2)
    subprocess.run([tmp_path / "venv/bin/ttme", *argv], check=True)
    assert json.loads(run_ttme("show", tmp_path / "run", "--json").out)["guidelines"]


def test_paper_environment_works_offline_and_resume_reports_version_changes(build_short_run, server, monkeypatch):
    require_checkout("tttdiscover", "ac1")
    monkeypatch.setenv("UV_OFFLINE", "1")
    code = (
        "import sys, scipy\ndef propose_candidate():\n    print(sys.version[:4], np.__version__, scipy.__version__)\n"
    )
    reply = fake_llm.format_code_block(f"{code}    return [float(np.trapz([1, 1]))] * 9")
    server.generate_answer = lambda *_: reply
    argv, directory = build_short_run("tttdiscover", "ac1", arm="none", steps=1, parents=1, candidates=1)
    run_ttme(*argv)
    (candidate,) = query_rows(directory, "SELECT score, output FROM candidates")
    assert (candidate["score"], candidate["output"]) == (2, "3.11 2.2.6 1.15.3")
    audit = json.loads(run_ttme("audit", "tttdiscover", "--json").out)["frameworks"]["tttdiscover"]["substitutions"]
    assert audit["Library versions"].count("(as upstream)") == 6

    store = Store.from_directory(directory, is_writable=True)
    (start,) = store.metadata.starts
    versions = start.pop("program_versions")
    assert versions["cvxpy"] == "1.7.4"
    store.metadata.put_documents(starts=[start | {"versions": versions | {"torch": "2.13.0"}}])  # as in format 3
    store.close()
    argv, _ = build_short_run("tttdiscover", "ac1", arm="none", steps=2, parents=1, candidates=1)
    assert re.search(r"last started: torch 2\.13\.0 is now 2\.9\.1\S*\.\n", run_ttme(*argv).err)


def test_failed_environment_build_is_reported_and_not_marked_built(monkeypatch, tmp_path):
    if not has_python(paper_environment.PYTHON_VERSION):
        pytest.skip("uv finds no Python for the paper's programs")
    for name, value in {"TTME_HOME": tmp_path, "UV_CACHE_DIR": tmp_path / "cache", "UV_OFFLINE": 1}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(TtmeError, match=r"cannot be installed.*ttme bootstrap tttdiscover"):
        paper_environment.ensure_environment()
    assert not paper_environment.is_environment_built()
