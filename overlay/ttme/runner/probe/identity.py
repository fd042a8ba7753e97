"""Finds a stored probe with the same inputs, compared by content."""

import json
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

from ttme.config.settings import Settings
from ttme.core.memory import Memory
from ttme.exceptions import UsageError
from ttme.inference.hub import fetch_model, get_model_version
from ttme.runner.probe.design import ProbeOptions
from ttme.runs.directory import open_store_if_started
from ttme.runs.method_file import MethodFile
from ttme.runs.prompts import load_templates
from ttme.search.event_loop import EventLoopThread
from ttme.search.serving import open_model
from ttme.store import Store, compute_digest, encode_text
from ttme.store.probe import ProbeDesign, is_probe_of_run
from ttme.utils.log import suppress_logging


@dataclass(frozen=True)
class ProbeInputs:
    """Everything that a probe's result depends on."""

    run_store: Store
    options: ProbeOptions
    settings: Settings
    method_file: MethodFile | None
    memory: Memory | None

    @cached_property
    def digest(self) -> str:
        """The hash of all inputs except the run's steps and the served model."""
        settings = {key: value for key, value in self.settings.to_record().items() if key not in ("task", "steps")}
        method = self.method_file and [self.method_file.sha256, self.method_file.helpers_sha256]
        parts = [settings, method, repr(self.memory), load_templates(self.settings.prompts).hashes]
        return compute_digest(encode_text(json.dumps(parts, sort_keys=True)))

    @cached_property
    def model_names(self) -> set[str]:
        """The names of the currently served model. Empty on the chat path without an endpoint."""
        if self.settings.api != "chat":
            return {get_model_version(fetch_model(self.settings.model, self.settings.revision))}
        if not self.settings.endpoint:
            return set()
        with suppress_logging(), open_model(self.settings, None, EventLoopThread(), Path()) as model:
            return set(model.metadata["server"]["model"].split(", "))

    def find_difference(self, probe_store: Store) -> str | None:
        """Describe how `probe_store` differs from these inputs, if it does. An unfinished probe ignores new steps."""
        if not (design := ProbeDesign.from_store(probe_store)):
            return "a run"
        if design.asked != asdict(self.options):
            return "another probe"
        if not is_probe_of_run(probe_store, self.run_store):
            return "a probe of another run"
        if design.inputs_digest != self.digest and (design.inputs_digest or probe_store.steps.finished_count):
            return "a probe with another model, memory, method, prompt or setting"
        if not probe_store.steps.finished_count:
            return None
        if design.run_step_count != self.run_store.steps.finished_count:
            return f"a probe of the run's first {design.run_step_count} steps"
        if (models := probe_store.metadata.reply_counts_by_model) and not self.model_names <= models.keys():
            return f"a probe that {' and '.join(models)} answered"
        return None


def find_probe_directory(
    inputs: ProbeInputs, base_path: Path, output_directory: Path | None
) -> tuple[Path, ProbeDesign | None, bool]:
    """Return the probe's directory, its stored design if any, and whether that probe is finished.

    Without `output_directory`, skip directories whose probe has other inputs, and use the next numbered one.
    """
    numbered_paths = (base_path.with_name(f"{base_path.name}-{number}") for number in count(2))
    directory = output_directory or base_path
    while store := open_store_if_started(directory):
        with closing(store):
            if not (difference := inputs.find_difference(store)):
                return directory, ProbeDesign.from_store(store), bool(store.steps.finished_count)
        if output_directory:
            raise UsageError(f"{directory} contains {difference}. Use a new --out.")
        directory = next(numbered_paths)
    return directory, None, False
