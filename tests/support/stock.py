"""Runs unpatched upstream code on the replies that a TTME run recorded, for differential tests."""

import asyncio
import io
import json
import os
import subprocess
import sys
from concurrent.futures import Executor, Future
from contextlib import redirect_stdout
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

from tokenizers import Tokenizer

from tests.support import fake_tinker
from ttme.frameworks.imports import use_checkout
from ttme.upstream.lock import read_lock


def copy_unpatched_tree(checkout, output_directory, *paths):
    """Copy `paths` from the working tree with the patches reverted. A partial clone lacks blobs for `git archive`."""

    def run_git(*argv):
        return subprocess.run(["git", "-C", checkout.path, *argv], capture_output=True, check=True).stdout

    original_blobs = read_lock()[checkout.framework].blobs
    for name in run_git("ls-files", "-z", "--", *paths).decode().split("\0"):
        if (checkout.path / name).is_file():
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            original = (
                run_git("cat-file", "blob", original_blobs[name])
                if name in original_blobs
                else (checkout.path / name).read_bytes()
            )
            (output_directory / name).write_bytes(original)
    return output_directory


class EventLoopExecutor(Executor):
    """Runs each call in a later iteration of the event loop, so that children finish in submission order."""

    def submit(self, function, *arguments):
        future = Future()

        def call_function():
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)

        asyncio.get_running_loop().call_soon(call_function)
        return future


def install_in_process_evaluator():
    """Patch upstream's evaluator to run each program in this process instead of on Ray."""
    from ttt_discover import SandboxRewardEvaluator
    from ttt_discover.tinker_utils import dataset_builder

    def initialize_evaluator(self, problem_type, **_):
        self.problem_type, self.fail_score, self.worst_perf_log = problem_type, 0.0, 0.0

    def run_eval_code(self, code):
        namespace, stdout = {}, io.StringIO()
        exec(code, namespace)
        namespace["print"] = lambda *values: print(*values, file=stdout)
        result = namespace[self.get_program_entrypoint()]()
        self._last_stdout = stdout.getvalue()
        return result

    SandboxRewardEvaluator.__init__, SandboxRewardEvaluator.run_eval_code = initialize_evaluator, run_eval_code
    dataset_builder.SAFE_GRADE_EXECUTOR = EventLoopExecutor()


def run_tttdiscover(tree, task, model_directory, replies, output_directory):
    use_checkout(tree)
    from examples.ac_inequalities.env import AutoCorrInequalityEnv
    from examples.erdos_min_overlap.env import ErdosMinOverlapEnv
    from ttt_discover.rl import train
    from ttt_discover.tinker_utils import dataset_builder, ml_log
    from ttt_discover.tinker_utils.sampler import PUCTSampler

    from ttme.frameworks.tttdiscover.archive import seed_generators

    output_directory.mkdir()
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    reply_iterator, archives = iter(replies), []
    fake_tinker.install_fake_sdk(
        lambda *_: (tokenizer.encode(next(reply_iterator)).ids, "stop"), output_directory / "events"
    )
    install_in_process_evaluator()

    def wrap_with_seed(method, get_seed_name):
        def wrapper(self, *args, **kwargs):
            with seed_generators(0, get_seed_name(self)):
                return method(self, *args, **kwargs)

        return wrapper

    PUCTSampler.__init__ = wrap_with_seed(PUCTSampler.__init__, lambda _: "initial states")
    PUCTSampler.sample_states = wrap_with_seed(
        PUCTSampler.sample_states, lambda sampler: f"refresh {sampler._current_step}"
    )
    # Stock upstream needs a third logger, which is W&B's.
    logger = SimpleNamespace(loggers=[None] * 3, log_metrics=lambda *_, **__: None, close=lambda: None)
    shared_config = {
        "env_type": ErdosMinOverlapEnv if task == "erdos" else AutoCorrInequalityEnv,
        "problem_type": task,
        "log_path": str(output_directory),
    }
    dataset = dataset_builder.DatasetConfig(
        **shared_config,
        batch_size=2,
        group_size=4,
        model_name_for_tokenizer=str(model_directory),
        renderer_name="qwen3",
    )
    config = train.Config(
        **shared_config,
        dataset_builder=dataset_builder.get_single_problem_dataset_builder(dataset),
        model_name="scripted",
        local_model_path=str(model_directory),
        learning_rate=4e-5,
        num_epochs=len(replies) // 8,
        phase1_max_tokens=150_000,
    )
    with patch.object(ml_log, "setup_logging", lambda **_: logger), redirect_stdout(io.StringIO()):
        asyncio.run(train.main(config))
    for snapshot in sorted(output_directory.glob("puct_sampler_step_*.json"))[1:]:
        archives.append([state["value"] for state in json.loads(snapshot.read_text())["states"]])
    samples = fake_tinker.read_events(output_directory / "events", "sample")
    prompts = [tokenizer.decode(event["prompt"], skip_special_tokens=False) for event in samples]
    training_events = fake_tinker.read_events(output_directory / "events", "train")
    print(json.dumps({"prompts": prompts, "archives": archives, "rl": training_events}))


def run_thetaevolve(tree, model_directory, replies, output_directory):
    """Run AC3 with ordered id sets. Upstream's sets depend on the hash seed, so its parents differ per process."""
    output_directory.mkdir()
    use_checkout(tree, tree / "openevolve_adapted")
    os.environ["PYTHONPATH"] = str(tree / "openevolve_adapted")
    os.environ["PYTHONPYCACHEPREFIX"] = str(output_directory.parent / "bytecode")
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    from slime.rollout import data_source, sglang_rollout

    from ttme.config.resolution import resolve_settings
    from ttme.frameworks.thetaevolve import arguments, tasks
    from ttme.frameworks.thetaevolve.archive import OrderedIdSet

    reply_iterator, prompts, archives = iter(replies), [], []

    async def generate_sample(args, sample, sampling_params):
        prompts.append(sample.prompt)
        sample.response, sample.status = next(reply_iterator), sample.Status.COMPLETED
        return sample

    async def get_empty_worker_list(url):
        return {"workers": []}

    sys.modules["scripted"] = ModuleType("scripted")
    sys.modules["scripted"].generate_sample = generate_sample
    sglang_rollout.get = get_empty_worker_list
    settings = resolve_settings([("", {"framework": "thetaevolve", "task": "ac3", "parents": 2, "candidates": 2})])
    files = tasks.get_gym_files("ac3", tree, output_directory)
    args = arguments.build_frozen_namespace(arguments.build_rollout_arguments(settings, files, model_directory))
    vars(args).update(
        evolving_gym_config_path=str(next(files.program.parents[1].glob("configs/*_XL.yaml"))),
        evolving_gym_max_concurrent_evals=1,
        custom_generate_function_path="scripted.generate_sample",
        **dict.fromkeys(["custom_rm_path", "use_slime_router", "sglang_router_ip", "sglang_router_port"]),
    )
    with redirect_stdout(io.StringIO()):
        source = data_source.RolloutDataSourceWithBuffer(args)
        database = source.evolving_gym_manager.gym.database
        database.islands, database.archive = [OrderedIdSet() for _ in database.islands], OrderedIdSet()
        source.load(-1)
        for step in range(len(replies) // 4):
            sglang_rollout.generate_rollout(args, step, source)
            archives.append([program.metrics["combined_score"] for program in database.programs.values()])
    print(json.dumps({"prompts": prompts, "archives": archives}), flush=True)
