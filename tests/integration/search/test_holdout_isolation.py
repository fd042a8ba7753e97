"""Held-out data and private metrics reach no prompt, memory, archive or reward of any arm."""

import shutil
from functools import partial

import pytest

from tests.integration.execution.conftest import get_sandbox_error
from tests.integration.frameworks.test_slime_training import slime_environment  # noqa: F401 (a fixture)
from tests.integration.training.test_tinker_training import KEY, health_server  # noqa: F401 (a fixture)
from tests.support import fake_tinker, holdout_tasks
from tests.support.ray_cluster import isolate_test
from tests.support.runner import build_run_argv, query_rows, run_ttme
from tests.support.server import ScriptedServer
from ttme.core.arms import ARMS
from ttme.frameworks.programs import compute_fitness

FROZEN_ARMS = [name for name, arm in ARMS.items() if not arm.has_training]
RL_ARMS = [name for name, arm in ARMS.items() if arm.has_training]
SIZES = {"steps": 3, "parents": 1, "candidates": 4}


@pytest.mark.parametrize(("arm", "kind"), [*((arm, "directory") for arm in FROZEN_ARMS), ("ttme", "file")])
def test_frozen_arm_never_sees_marked_values(framework, arm, kind, build_short_run, server, tmp_path):
    task = holdout_tasks.write_task(tmp_path / "task", kind)
    server.generate_answer = partial(holdout_tasks.generate_answer, tmp_path / "task")
    sandbox = {"sandbox": "landlock"} if kind == "file" and framework == "thetaevolve" and has_landlock() else {}
    argv, directory = build_short_run(framework, task, arm=arm, history=True, **SIZES, **sandbox)
    run_ttme(*argv)
    holdout_tasks.assert_marks_are_hidden(directory)


def has_landlock():
    return not get_sandbox_error("landlock")


def install_fake_tinker(model, task, log):
    server = ScriptedServer(model)
    server.generate_answer = partial(holdout_tasks.generate_answer, task)

    def generate_reply(prompt, parameters):
        return server.generate_reply(prompt, parameters.seed, parameters.max_tokens, parameters.stop)

    fake_tinker.install_fake_sdk(generate_reply, log, model_names=[str(model)])


@pytest.mark.parametrize("arm", RL_ARMS)
def test_rl_arm_on_tttdiscover_never_sees_marked_values(arm, health_server, model_directories, tmp_path):  # noqa: F811
    task, model = holdout_tasks.write_task(tmp_path / "task"), model_directories["qwen3"]
    argv = build_run_argv("tttdiscover", task, tmp_path / "run", model, None, arm=arm, **SIZES)
    environment = {"TINKER_API_KEY": KEY, "TINKER_BASE_URL": health_server.url}
    run_ttme(*argv, env=environment, initializer=partial(install_fake_tinker, model, task, tmp_path / "log"))
    holdout_tasks.assert_marks_are_hidden(tmp_path / "run")
    assert len(fake_tinker.read_events(tmp_path / "log", "step")) == SIZES["steps"]


@pytest.mark.parametrize("arm", RL_ARMS)
@isolate_test
def test_rl_arm_on_thetaevolve_never_sees_marked_values(arm, slime_environment, model_directories, tmp_path):  # noqa: F811
    task = holdout_tasks.write_task(tmp_path / "task")
    model = shutil.copytree(model_directories["deepseek"], tmp_path / "Qwen3-8B")
    with ScriptedServer(model) as server:
        server.generate_answer = partial(holdout_tasks.generate_answer, task)
        settings = SIZES | {"arm": arm, "megatron": str(tmp_path / "site"), "parents": 2}
        argv = build_run_argv("thetaevolve", task, tmp_path / "run", model, None, **settings)
        run_ttme(*argv, env=slime_environment | {"FAKE_SLIME_PORT": server.port})
    holdout_tasks.assert_marks_are_hidden(tmp_path / "run")
    rewards = [reward for batch in fake_tinker.read_events(tmp_path / "log", "train") for reward in batch["rewards"]]
    candidates = query_rows(tmp_path / "run", "SELECT score FROM candidates ORDER BY step, position")
    for reward, row in zip(rewards, candidates, strict=True):
        assert (
            reward < 0 if row["score"] is None else reward == pytest.approx(compute_fitness(row["score"], 0.75, True))
        )
