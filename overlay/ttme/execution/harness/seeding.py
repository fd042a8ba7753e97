"""Seeds a program's random number generators, and limits the size of its process pools."""

from __future__ import annotations

import concurrent.futures.process
import multiprocessing.pool
import os
import random
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_state = SimpleNamespace(seed=None, entropy=None, counts=Counter(), fork_seed=None)


def seed_everything(seed: int, program_source: str = "") -> None:
    """Audited as "Programs' seeds" (score): the generators of `random` and NumPy are seeded from the run's seed.

    That includes generators that a program creates without a seed, and those of its worker processes.
    """
    is_first_call = _state.seed is None
    _seed_python(seed)
    with suppress(ImportError):
        import numpy as np

        np.random.seed(seed % 2**32)
        vars(np.random.bit_generator)["randbits"] = _get_random_bits
    if is_first_call:
        _patch_random()
        _patch_processes()
        _patch_pools()
    if is_first_call and ("joblib" in sys.modules or "joblib" in program_source):
        with suppress(ImportError):
            _patch_joblib()


def run_task(seed: int, parent_pid: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`. In a worker process, seed it first, since scheduling decides which worker runs a task."""
    if os.getpid() != parent_pid:
        seed_everything(seed)
    return function(*args, **kwargs)


def run_process(seed: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, after seeding unless the process was forked: a fork is seeded and inherits NumPy's state."""
    if _state.seed is None:
        seed_everything(seed)
    return function(*args, **kwargs)


def _seed_python(seed: int) -> None:
    random.seed(seed)
    vars(_state).update(seed=seed, entropy=random.Random(f"entropy {seed}"), counts=Counter())


def _get_random_bits(bit_count: int) -> int:
    return _state.entropy.getrandbits(bit_count)


def _derive_seed(kind: str) -> int:
    """Return the next seed for `kind`. Each kind has a counter, since a pool's process count depends on timing."""
    _state.counts[kind] += 1
    return random.Random(f"{_state.seed} {kind} {_state.counts[kind]}").getrandbits(62)


def _wrap_task(function: Callable[..., Any], seed: int) -> Callable[..., Any]:
    return partial(run_task, seed, os.getpid(), function)


def _patch_random() -> None:
    seed_original = random.Random.seed

    def seed_generator(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed_original(self, _get_random_bits(128) if a is None else a, version)

    random.Random.seed = seed_generator  # type: ignore[method-assign]
    random.seed = random._inst.seed


def _patch_processes() -> None:
    process_type: Any = multiprocessing.process.BaseProcess
    start_original = process_type.start

    def start_process(self: Any) -> None:
        if getattr(self, "_target", None):
            self._target = partial(run_process, _derive_seed("process"), self._target)
        start_original(self)

    process_type.start = start_process
    os.register_at_fork(
        before=lambda: setattr(_state, "fork_seed", _derive_seed("fork")),
        after_in_child=lambda: _seed_python(_state.fork_seed),
    )


def _patch_pools() -> None:
    """Seed each pool task, except in a one-worker pool, which runs tasks in order and keeps the program's seeds."""
    executor_type: Any = concurrent.futures.process.ProcessPoolExecutor
    pool_type: Any = multiprocessing.pool.Pool
    submit_original = executor_type.submit
    apply_original = pool_type.apply_async
    generate_original = pool_type._guarded_task_generation

    def submit_task(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = _wrap_task(fn, _derive_seed("task")) if self._max_workers > 1 else fn
        return submit_original(self, function, *args, **kwargs)

    def apply_task(self: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        function = _wrap_task(func, _derive_seed("task")) if self._processes > 1 else func
        return apply_original(self, function, *args, **kwargs)

    def generate_tasks(self: Any, *args: Any) -> Any:
        seed, tasks = _derive_seed("task"), generate_original(self, *args)
        seeded = ((job, index, _wrap_task(function, seed + index), *rest) for job, index, function, *rest in tasks)
        return seeded if self._processes > 1 else tasks

    executor_type.submit = submit_task
    pool_type.apply_async = apply_task
    pool_type._guarded_task_generation = generate_tasks


def _patch_joblib() -> None:
    from joblib import Parallel

    call_original = Parallel.__call__

    def run_parallel(self: Any, iterable: Any) -> Any:
        seed = _derive_seed("task")
        tasks = ((_wrap_task(function, seed + index), *rest) for index, (function, *rest) in enumerate(iterable))
        return call_original(self, tasks)

    Parallel.__call__ = run_parallel


def limit_pool_size(worker_limit: int) -> None:
    """Limit each ProcessPoolExecutor to `worker_limit` spawned workers with no output, as TTT-Discover does."""
    multiprocessing.set_start_method("spawn", force=True)

    class CappedPool(concurrent.futures.process.ProcessPoolExecutor):
        def __init__(
            self,
            max_workers: int | None = None,
            mp_context: Any = None,
            initializer: Any = None,
            initargs: Any = (),
            **options: Any,
        ) -> None:
            count = max(1, min(int(worker_limit if max_workers is None else max_workers), worker_limit))
            super().__init__(count, mp_context, init_silent_worker, (initializer, initargs), **options)

    for module in (concurrent.futures, concurrent.futures.process):
        vars(module)["ProcessPoolExecutor"] = CappedPool


def init_silent_worker(initializer: Any, arguments: Any) -> None:
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    if initializer:
        initializer(*arguments)
