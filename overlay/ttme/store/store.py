"""Creates and opens a run's store."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any, Self

from ttme.exceptions import TtmeError, UsageError
from ttme.store import migrations
from ttme.store.calls import CallTable
from ttme.store.candidates import AssessmentTable, CandidateTable, ParentTable
from ttme.store.checkpoints import CheckpointTable, ReplayTable
from ttme.store.database import READ_ERRORS, BlobTable, Database
from ttme.store.events import EventTable
from ttme.store.holdouts import HoldoutTable, PrivateMetricTable
from ttme.store.memories import MemoryTable
from ttme.store.metadata import MetadataTable
from ttme.store.steps import StepTable
from ttme.utils.files import replace_atomically

STORE_FILE = "run.sqlite"
BEST_PROGRAM_FILE = "best_program.py"
BEST_CONSTRUCTION_FILE = "best_construction.json"


class Store:
    """All records of one run, with one table attribute per record type."""

    def __init__(self, directory: Path, file_name: str = STORE_FILE) -> None:
        self.directory = directory
        self.db = Database(directory / file_name)
        self.blobs = BlobTable(self.db)
        self.metadata = MetadataTable(self.db)
        self.calls = CallTable(self.db)
        self.parents = ParentTable(self.db)
        self.candidates = CandidateTable(self.db)
        self.assessments = AssessmentTable(self.db, self.blobs)
        self.private_metrics = PrivateMetricTable(self.db)
        self.holdouts = HoldoutTable(self.db)
        self.steps = StepTable(self.db, self.metadata)
        self.memories = MemoryTable(self.db)
        self.events = EventTable(self.db)
        self.replays = ReplayTable(self.db)
        self.checkpoints = CheckpointTable(self.db)

    @classmethod
    def create_store(cls, directory: Path, metadata: dict[str, Any]) -> Self:
        """Build the store in a temporary file and rename it, so that an existing store is always complete."""
        with replace_atomically(directory / STORE_FILE) as temporary, closing(cls(directory, temporary.name)) as store:
            schema = Path(__file__).with_name("schema.sql").read_text()
            script = f"PRAGMA journal_mode = OFF; BEGIN; {schema} PRAGMA user_version = {migrations.SCHEMA_VERSION};"
            store.db.connection.executescript(script)
            store.metadata.put_documents(**metadata)
            store.db.connection.commit()
        return cls(directory)

    @classmethod
    def from_directory(cls, directory: Path, *, is_writable: bool = False) -> Self:
        """Open the store in `directory`. An older format is migrated on disk only if `is_writable`."""
        path = directory / STORE_FILE
        if not path.is_file():
            raise UsageError(f"{directory} is not a run directory: it has no {STORE_FILE}.")
        if not path.stat().st_size:
            raise TtmeError(f"{path} is empty. Copy it again, or remove it to start a new run there.")
        try:
            store = cls(directory)
            migrations.migrate_schema(store.db, path, is_persistent=is_writable)
        except sqlite3.DatabaseError as error:
            raise TtmeError(f"{path} cannot be read: {error}.") from None
        return store

    def close(self) -> None:
        self.db.connection.close()

    def begin_transaction(self) -> AbstractContextManager[None]:
        """Begin an atomic write transaction."""
        return self.db.begin_transaction("IMMEDIATE")

    def begin_snapshot(self) -> AbstractContextManager[None]:
        """Begin a read transaction, in which all queries see the same state."""
        return self.db.begin_transaction("DEFERRED")

    def get_replayable_keys(self) -> set[str]:
        """Return the keys of the calls and jobs that a resumed run need not repeat."""
        return self.replays.get_keys() | self.calls.get_method_keys()

    @property
    def best_program_path(self) -> Path:
        """The path of the best program's file, which has the suffix of the task's language."""
        return self.directory / Path(Path(BEST_PROGRAM_FILE).stem + self.metadata.program_suffix).name

    @property
    def steps_begun(self) -> int:
        """The number of steps that are finished or have a stored model call."""
        return max(self.steps.finished_count, self.calls.count_started_steps())


@contextmanager
def open_store(directory: Path) -> Iterator[Store]:
    """Yield the store in `directory`. Raise TtmeError for corruption, which may appear only when a query reads it."""
    try:
        with closing(Store.from_directory(directory)) as store:
            yield store
    except READ_ERRORS as error:
        raise TtmeError(f"{directory / STORE_FILE} cannot be read: {error}.") from None
