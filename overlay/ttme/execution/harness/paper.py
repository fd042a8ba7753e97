"""Runs a program for one of the paper's tasks, through the entry point in the job config or else as a script."""

import inspect
import json
import runpy
import sys
from importlib import import_module
from pathlib import Path

JOB_DIRECTORY = Path(__file__).absolute().parent


def call_entry_point(entry_point: str, budget: float | None) -> None:
    codec = import_module("_ttme_codec")
    # The preamble is a separate file because it contains a long construction that a parent's candidates share.
    if (preamble := JOB_DIRECTORY / "_ttme_preamble.py").exists():
        (JOB_DIRECTORY / "program.py").write_bytes(preamble.read_bytes() + (JOB_DIRECTORY / "program.py").read_bytes())
    function = getattr(import_module("program"), entry_point, None)
    if function is None:
        raise NameError(f"the program does not define {entry_point}()")
    input_path = JOB_DIRECTORY / "_ttme_input"
    arguments = [codec.unpack_value(input_path.read_bytes())] if input_path.exists() else []
    takes_budget = budget is not None and "budget_s" in inspect.signature(function).parameters
    result = function(*arguments, **({"budget_s": budget} if takes_budget else {}))
    (JOB_DIRECTORY / "_ttme_result").write_bytes(codec.pack_value(result))


if __name__ == "__main__":
    config = json.loads((JOB_DIRECTORY / "_ttme_config.json").read_bytes())
    seeding = import_module("_ttme_seeding")
    seeding.seed_everything(config["seed"], (JOB_DIRECTORY / "program.py").read_text())
    if config["entry"]:
        seeding.limit_pool_size(config["pool_workers"])
        call_entry_point(config["entry"], config["budget"])
    else:
        sys.argv = ["program.py"]
        runpy.run_path("program.py", run_name="__main__")
