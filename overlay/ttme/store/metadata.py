"""A run's metadata: its settings, task, model, launches and final state."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ttme.store.database import Database
from ttme.store.migrations import apply_legacy_defaults

type JsonObject = dict[str, Any]


@dataclass(frozen=True)
class TaskRecord:
    """Identifies a run's task."""

    name: str
    maximize: bool
    sha256: str | None  # of the task file or of the task directory's files
    files: str | None = None  # the hash of the other files that a task file uses
    is_folder: bool = False
    config: str | None = None  # the name of a task directory's configuration file

    @property
    def hash(self) -> str:
        """An abbreviated hash of the task, which is empty for a paper task."""
        return "+".join(part[:8] for part in (self.sha256, self.files) if part)


class _Field[T]:
    """A descriptor for the JSON document of the same name. `default_factory` supplies the value if it is missing."""

    def __init__(self, default_factory: Callable[[], T] | None = None) -> None:
        self._default_factory = default_factory

    def __set_name__(self, owner: type, name: str) -> None:
        self._key = name

    def __get__(self, metadata: "RunMetadata", owner: type) -> T:
        value = metadata.load_document(self._key)
        return self._default_factory() if value is None and self._default_factory else value


@dataclass(frozen=True)
class RunMetadata:
    """Reads the table `meta`. `fetch_json` returns the JSON text of a key, or None."""

    fetch_json: Callable[[str], str | None]

    settings = _Field[JsonObject]()  # those that affect the result, nested as in a TOML file
    model = _Field[JsonObject](dict)  # id, revision, config
    upstream = _Field[JsonObject](dict)  # the audit of the checkout
    date = _Field[str]()  # of the first launch, for chat templates
    starts = _Field[list[JsonObject]](list)  # versions and hardware of each launch, oldest first
    prompts = _Field[dict[str, str]](dict)  # the hash of each template
    method = _Field[dict[str, str | None]](dict)  # the hashes of a method file and of its helper modules
    method_source = _Field[str](str)
    method_helpers = _Field[dict[str, str] | None]()
    task_selection = _Field[str | None]()  # "referenced" if the task's copy holds only the files that it uses
    language = _Field[str](lambda: "python")  # of the programs, as a Markdown code fence names it
    program_suffix = _Field[str](lambda: ".py")  # of the best program's file
    holdout = _Field[str | None]()  # the digest of the held-out evaluation that the table `holdouts` describes
    inherited = _Field[str | None]()  # the digest of the memory from --memory-from
    start = _Field[JsonObject](dict)  # the initial solution from --start-from: digest, code, construction
    seed = _Field[JsonObject](dict)  # id, score, output, code, construction
    seed_score = _Field[float | None]()
    seed_result = _Field[JsonObject](dict)  # score, averaged_metrics
    probe = _Field[JsonObject](dict)  # the design, if the run is a probe
    reply_counts_by_model = _Field[dict[str, int]](dict)  # by served name, or by the version of the model's files
    noisy = _Field[bool](bool)  # a program's score varied when it was evaluated again
    failed_step = _Field[int | None]()  # the last step whose requests all failed
    stopped = _Field[dict[str, str] | None]()  # rule, reason
    finished = _Field[int | None]()  # the step count at which the last launch ended normally

    def load_document(self, key: str) -> Any:
        value = json.loads(self.fetch_json(key) or "null")
        return apply_legacy_defaults(value) if key == "settings" and value else value

    @property
    def task(self) -> TaskRecord:
        return TaskRecord(**self.load_document("task"))

    @property
    def prompt_versions(self) -> dict[str, dict[str, str | None]]:
        """For each template, the text of each version that a launch used, by hash. Format 3 stored no text."""
        hashes: JsonObject = {name: {sha: None} for name, sha in self.prompts.items()}
        return self.load_document("prompt_versions") or hashes


class MetadataTable(RunMetadata):
    """Reads each document from `db` on access, and writes documents."""

    def __init__(self, db: Database) -> None:
        super().__init__(lambda key: db.fetch_value("SELECT value FROM meta WHERE key = ?", key))
        self._db = db

    def put_documents(self, **documents: Any) -> None:
        for key, value in documents.items():
            self._db.put_row("meta", key=key, value=json.dumps(value))

    def take_snapshot(self) -> RunMetadata:
        """Return a copy that stays readable after the store is closed."""
        return RunMetadata({row[0]: row[1] for row in self._db.execute_sql("SELECT key, value FROM meta")}.get)
