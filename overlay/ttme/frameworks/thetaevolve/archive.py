"""Makes the MAP-Elites database deterministic and checkpoints it. Its selection and eviction rules are unchanged."""

import itertools
import random
from collections.abc import Iterable, Iterator, MutableSet, Sequence
from functools import lru_cache
from typing import Any

from openevolve import database as database_module
from openevolve.database import Program
from openevolve.prompt import sampler as prompt_module
from openevolve.utils import code_utils

from ttme.frameworks.substitution import replace_attribute
from ttme.store import Store
from ttme.tasks.languages import PYTHON, Language

SEED_ID = "seed-0"

_PLAIN_FIELDS = [
    "feature_map",
    "feature_stats",
    "current_island",
    "island_generations",
    "last_migration_generation",
    "best_program_id",
    "island_best_programs",
    "last_iteration",
    "_island_program_counter",
]
_PROGRAM_FIELDS = ("id", "parent_id", "generation", "iteration_found", "metrics", "metadata", "code_hash")


class OrderedIdSet(MutableSet[str]):
    """An insertion-ordered set. Upstream selects parents by index, and the order of a `set` varies by process."""

    def __init__(self, ids: Iterable[str] = ()) -> None:
        self._ids = dict.fromkeys(ids)

    def __contains__(self, value: object) -> bool:
        return value in self._ids

    def __iter__(self) -> Iterator[str]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, value: str) -> None:
        self._ids[value] = None

    def discard(self, value: str) -> None:
        self._ids.pop(value, None)


def get_origin_id(program_id: str) -> str:
    """Return the id of the candidate that a migrant was copied from, or `program_id` if it is not a migrant."""
    return program_id.partition("_migrant_")[0]


def _replace_normalization(language: Language) -> None:
    """Audited as "Other languages" (prompt): for a user task that is not in Python, the gym compares lines of code.

    To detect duplicates, it ignores blank lines and line comments. Upstream raises an error for any other language.
    """
    replace_attribute(
        code_utils, "remove_comments_and_normalize", lambda code, _=None: "\n".join(language.list_code_lines(code))
    )


class Archive:
    """Audited as "Database" (prompt): the database and prompt sampler use a private generator with upstream's seed.

    Programs get ids from their step and position, and are added in that order instead of completion order. Sets of ids
    keep insertion order. Comments are stripped once for each program. The whole state is saved in the run's store.
    """

    def __init__(self, gym: Any, seed: int, language: Language = PYTHON) -> None:
        self._gym = gym
        self._database = gym.database
        self._random = random.Random(seed)
        replace_attribute(database_module, "random", self._random)
        replace_attribute(prompt_module, "random", self._random)
        replace_attribute(gym, "_initial_program_id", SEED_ID)
        normalize_code = lru_cache(4096)(code_utils.remove_comments_and_normalize)
        replace_attribute(code_utils, "remove_comments_and_normalize", normalize_code)
        if not language.is_python:
            _replace_normalization(language)
        self._set_ids([[] for _ in self._database.islands], [])

    def _set_ids(self, islands: list[list[str]], archive: list[str]) -> None:
        replace_attribute(self._database, "islands", [OrderedIdSet(island) for island in islands])
        replace_attribute(self._database, "archive", OrderedIdSet(archive))

    def rename_child(self, child_id: str | None, new_id: str) -> Any:
        """Set the id of the queued program `child_id` to `new_id`. Return the program, or None if it is not queued."""
        for program in reversed(self._database.temp_programs):
            if program.id == child_id:
                program.id = new_id
                return program
        return None

    def admit_children(self) -> None:
        self._database.temp_programs.sort(key=lambda program: int(program.id.partition("-")[2]))
        self._database.update_database_from_temp(verbose=False)

    def set_fixed_parents(self, parents: Sequence[Program]) -> None:
        """Make the database cycle through a probe's `parents` instead of sampling."""
        parent_cycle = itertools.cycle(parents)
        replace_attribute(self._database, "sample", lambda *_, **__: (next(parent_cycle), []))

    def list_entries(self) -> list[tuple[str, Any]]:
        return [(program.id, program.metrics.get("combined_score")) for program in self._database.programs.values()]

    def build_checkpoint(self, store: Store) -> dict[str, Any]:
        """Return the database's state without the programs' code, which is already in `store`."""
        database = self._database
        programs = database.programs.values()
        return {field: getattr(database, field) for field in _PLAIN_FIELDS} | {
            "programs": [[getattr(program, field) for field in _PROGRAM_FIELDS] for program in programs],
            "islands": [list(island) for island in database.islands],
            "archive": list(database.archive),
            "random": self._random.getstate(),
        }

    def restore_checkpoint(self, store: Store, checkpoint: dict[str, Any]) -> None:
        database = self._database
        codes = {SEED_ID: self._gym.initial_program_code}
        vars(database).update({field: checkpoint[field] for field in _PLAIN_FIELDS})
        for values in checkpoint["programs"]:
            fields = dict(zip(_PROGRAM_FIELDS, values, strict=True))
            if (origin_id := get_origin_id(fields["id"])) not in codes:
                candidate = store.candidates.find_candidate(origin_id)
                codes[origin_id] = store.blobs.get_text(candidate.code) if candidate else ""
            database.programs[fields["id"]] = Program(code=codes[origin_id], **fields)
            database.code_hashes.add(fields["code_hash"])
        self._set_ids(checkpoint["islands"], checkpoint["archive"])
        version, state, gauss = checkpoint["random"]
        self._random.setstate((version, tuple(state), gauss))
        self._gym._initialized = True
