"""Reading runs from Python: `ttme.load`."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from ttme.analysis import export
from ttme.analysis.summary import BestResult, RunSummary, summarize_run
from ttme.core.memory import Memory
from ttme.store import open_store


@dataclass(frozen=True)
class Run:
    """A run directory. Each property reads the store on access, so it reflects a run that is still in progress."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def summary(self) -> RunSummary:
        """The summary that `ttme show` prints."""
        with open_store(self.folder) as store:
            return summarize_run(store)

    @property
    def best(self) -> BestResult:
        return self.summary.best

    @property
    def memory(self) -> Memory:
        with open_store(self.folder) as store:
            return store.memories.get_memory_after()

    @property
    def candidates(self) -> list[export.ExportRecord]:
        """The records that `ttme export` prints, in a form that `pandas.DataFrame` accepts."""
        return list(self.iter_candidates())

    @property
    def calls(self) -> list[export.ExportRecord]:
        """The records that `ttme export --calls` prints."""
        return list(self.iter_calls())

    def iter_candidates(self) -> Iterator[export.ExportRecord]:
        with open_store(self.folder) as store:
            yield from export.iter_candidate_records(store)

    def iter_calls(self) -> Iterator[export.ExportRecord]:
        with open_store(self.folder) as store:
            yield from export.iter_call_records(store)


def load(folder: str | PathLike[str]) -> Run:
    """Return the run in the directory `folder`, finished or not, without modifying the directory."""
    with open_store(Path(folder).expanduser()) as store:
        return Run(store.directory.absolute())
