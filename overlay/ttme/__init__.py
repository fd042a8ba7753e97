"""Test-Time Memory Evolution: a frozen model that learns in two text memories. See docs/python.md for this API."""

TYPE_CHECKING = False  # every job's launcher imports this package, so all its imports are lazy
if TYPE_CHECKING:
    from ttme.api.comparisons import compare, report
    from ttme.api.probes import probe
    from ttme.api.results import Run, load
    from ttme.api.runs import run
    from ttme.api.studies import Study, study
    from ttme.exceptions import TtmeError, UsageError

__all__ = ["Run", "Study", "TtmeError", "UsageError", "compare", "load", "probe", "report", "run", "study"]

_NAMES_BY_MODULE = {
    "api.comparisons": ("compare", "report"),
    "api.probes": ("probe",),
    "api.results": ("Run", "load"),
    "api.runs": ("run",),
    "api.studies": ("Study", "study"),
    "exceptions": ("TtmeError", "UsageError"),
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"ttme.{module_name}"), name)
    raise AttributeError(f"module 'ttme' has no attribute {name!r}")
