"""Calls upstream's own runners and evaluators, each in a subprocess that imports only what it needs."""

import json
import os
import shutil
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

from tests.support.runner import ForkedProcess
from ttme.frameworks.imports import use_checkout
from ttme.frameworks.thetaevolve.tasks import get_gym_files

TIMEOUT_SECONDS = 900


def call_in_subprocess(function, *arguments):
    """Return `function(*arguments)`, which must be JSON-serializable. Upstream's modules stay out of this process."""
    child = ForkedProcess(_print_return_value, function, *arguments)
    child.process.join(TIMEOUT_SECONDS)  # not wait_for_exit: upstream prints the traceback of a failed program
    assert child.out, f"{function.__name__} returned nothing:\n{child.err}"
    return json.loads(child.out)


def _print_return_value(function, *arguments):
    with redirect_stdout(sys.stderr):
        value = function(*arguments)
    print(json.dumps(value), flush=True)


def _import_submodule(root, name):
    """Import `name` from `root` without its top-level package's __init__, which imports the whole framework."""
    use_checkout(root)
    package = ModuleType(name.partition(".")[0])
    package.__path__ = [str(root / package.__name__)]
    sys.modules[package.__name__] = package
    return import_module(name)


def run_tttdiscover_program(checkout, path, entry_point, python):
    """Return the value that `entry_point` returns under TTT-Discover's runner, or None if the program fails."""
    runner = _import_submodule(checkout, "ttt_discover.environments.sandbox_reward_evaluator")
    sys.executable = python
    try:
        value = runner.run_with_timeout(str(path), entry_point, TIMEOUT_SECONDS, cpus=[min(os.sched_getaffinity(0))])
    except RuntimeError:
        return None
    return value[0].tolist() if isinstance(value, tuple) else value


def run_thetaevolve_script(checkout, path, python):
    """Return the JSON value on the script's last output line under ThetaEvolve's runner, or None if it fails.

    `python` replaces slime's interpreter, which is also older than TTME's.
    """
    runner = _import_submodule(checkout / "openevolve_adapted", "openevolve.modular_utils.run_with_timeout_controller")
    controller = runner.UniversalTimeoutController()
    result = controller.run_with_timeout([python, str(path)], TIMEOUT_SECONDS, str(path.parent))
    return json.loads(result.stdout.splitlines()[-1]) if result.success else None


def build_tttdiscover_seed(checkout, task, height_count):
    """Return the seed program of `task` with upstream's preamble, and its entry point."""
    use_checkout(checkout)
    evaluator = SimpleNamespace(problem_type=task, verifier_src=None)
    if task == "erdos":  # its initial states have a construction and no program
        environment = import_module("examples.erdos_min_overlap.env").ErdosMinOverlapEnv
        state, code = environment.create_initial_state(task), "def run():\n    return initial_h_values, 0.5, 0"
    else:
        module = import_module("examples.ac_inequalities.env")
        environment = module.AutoCorrInequalityEnv
        evaluator.verifier_src = getattr(module, f"evaluate_sequence_{task}")
        state = environment.create_initial_state(task)
        state.construction = state.construction[:1] * height_count
        # AC1's seed stops 10 s before budget_s, so budget_s=11 lets it solve one linear program.
        code = state.code.removeprefix("```python").removesuffix("```").replace("budget_s=1000", "budget_s=11")
    evaluator_class = environment.reward_function
    program = evaluator_class.preprocess_generation(evaluator, code, state)
    return program, evaluator_class.get_program_entrypoint(evaluator)


def evaluate_thetaevolve_seed(checkout, task, output_directory):
    """Return the metrics that ThetaEvolve's evaluator reports for the seed program of `task`."""
    files = get_gym_files(task, checkout, output_directory)
    use_checkout(checkout / "openevolve_adapted", files.evaluator.parent)
    os.environ.update(
        OPENEVOLVE_CONFIG_PATH=str(next(files.program.parents[1].glob("configs/*_it_XL.yaml"))),
        PYTHONPATH=str(checkout / "openevolve_adapted"),
        PYTHONDONTWRITEBYTECODE="1",  # keeps the checkout clean; PYTHONPYCACHEPREFIX would recompile every library
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    )
    program = shutil.copy(files.program, output_directory)
    return import_module("evaluator_modular").evaluate(program, str(output_directory)).metrics
