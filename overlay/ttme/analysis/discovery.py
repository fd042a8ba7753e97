"""Find run and probe directories."""

import glob
from collections.abc import Sequence
from pathlib import Path

from ttme.exceptions import UsageError
from ttme.store import STORE_FILE, open_store
from ttme.store.probe import ProbeDesign, is_probe_of_run


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Return the distinct run directories at or under `paths`. Include a probe only if it is itself in `paths`."""
    runs = [path for path in _find_store_directories(paths) if path in paths or not _load_probe_design(path)]
    if not runs:
        raise UsageError(f"{paths[0]} contains only probes. Name a run directory, or one of the probes.")
    return runs


def find_probes(paths: Sequence[Path]) -> list[Path]:
    """Return the probes in `paths`, and the current probes of the runs at `paths` that are under or next to them."""
    store_directories = [directory.resolve() for directory in _find_store_directories(paths)]
    resolved_paths = [path.resolve() for path in paths]
    sibling_directories = [
        store_file.parent
        for path in resolved_paths
        for store_file in sorted(path.parent.glob(f"{glob.escape(path.name)}-probe*/{STORE_FILE}"))
    ]
    probes = []
    for directory in dict.fromkeys(store_directories + sibling_directories):
        if design := _load_probe_design(directory):
            run = (directory / design.run).resolve()
            if directory in resolved_paths or (run in store_directories and _is_current_probe(directory, run)):
                probes.append(directory)
    return probes


def _is_current_probe(probe_directory: Path, run_directory: Path) -> bool:
    with open_store(probe_directory) as probe, open_store(run_directory) as run:
        return is_probe_of_run(probe, run)


def _load_probe_design(directory: Path) -> ProbeDesign | None:
    with open_store(directory) as store:
        return ProbeDesign.from_store(store)


def _find_store_directories(paths: Sequence[Path]) -> list[Path]:
    directories: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir():
            raise UsageError(f"{path} is not a directory. Name a run directory, or a directory that contains runs.")
        store_files = [path / STORE_FILE] if (path / STORE_FILE).is_file() else sorted(path.rglob(STORE_FILE))
        if not store_files:
            raise UsageError(f"{path} contains no run: there is no {STORE_FILE} in it or in its subdirectories.")
        for store_file in store_files:
            directories.setdefault(store_file.resolve(), store_file.parent)
    return list(directories.values())
