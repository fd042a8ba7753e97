"""Writes the best program and construction so far to plain files in the run directory."""

from collections.abc import Callable

import orjson

from ttme.core.packed import PackedData
from ttme.runs.lineage import load_parent_construction
from ttme.search.replay import derive_seed
from ttme.store import BEST_CONSTRUCTION_FILE, Store, encode_text
from ttme.utils.files import write_atomically

StandaloneBuilder = Callable[[str, int, PackedData | None], str]  # (program, seed, parent construction) -> script


def write_best_files(store: Store, standalone: StandaloneBuilder) -> None:
    best = store.steps.get_best_after(store.steps.finished_count - 1)
    if not (store.steps.finished_count and best.id and (digests := store.steps.get_best_digests(best))):
        return
    parent_construction = None
    if candidate := store.candidates.find_candidate(best.id):
        parent_construction = load_parent_construction(store, candidate.step, candidate.parent_slot)
    elif initial_solution := store.metadata.start:
        parent_construction = store.blobs.get_packed(initial_solution["construction"])
    code = store.blobs.get_text(digests.code)
    script = standalone(code, derive_seed(store.metadata.settings["seed"], best.id), parent_construction)
    write_atomically(store.best_program_path, encode_text(script))
    if digests.construction:
        construction = store.blobs.get_data(digests.construction)
        write_atomically(store.directory / BEST_CONSTRUCTION_FILE, orjson.dumps(construction) + b"\n")
