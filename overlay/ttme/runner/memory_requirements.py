"""Compares the memory that a step's programs need with this machine's memory."""

import os
from dataclasses import dataclass

from ttme.config.settings import Settings
from ttme.execution.pool.memory_guard import MachineMemory, format_gibibytes
from ttme.utils.files import MEBIBYTE

DEFAULT_PROGRAM_MEMORY_MB = 300


@dataclass(frozen=True)
class MemoryRequirements:
    """Per-program memory. `concurrency` programs would fill the cores, and `feasible_concurrency` fit in memory."""

    typical_bytes: int
    limit_bytes: int
    concurrency: int
    machine_bytes: int

    @property
    def feasible_concurrency(self) -> int:
        return min(self.concurrency, int(self.machine_bytes * 0.9) // self.typical_bytes)

    def format_summary(self) -> str:
        sizes = (self.typical_bytes, self.limit_bytes, self.concurrency * self.typical_bytes, self.machine_bytes)
        typical, limit, total, machine = map(format_gibibytes, sizes)
        return (
            f"a program like the seed takes up to {typical}, and any may take {limit}. "
            f"{self.concurrency} at once need {total}, and this machine's {machine} hold {self.feasible_concurrency}"
        )


def get_memory_requirements(settings: Settings) -> MemoryRequirements:
    cores = len(os.sched_getaffinity(0))
    memory_mb_by_task = settings.framework_defaults.seed_memory_mb
    return MemoryRequirements(
        typical_bytes=memory_mb_by_task.get(settings.task, DEFAULT_PROGRAM_MEMORY_MB) * MEBIBYTE,
        limit_bytes=settings.limits.memory_mb * MEBIBYTE,
        concurrency=min(settings.cores or cores, settings.parents * settings.candidates),
        machine_bytes=MachineMemory.from_meminfo().total_bytes,
    )
