"""Replaces upstream's attributes at run time, and lists all such changes for `ttme audit` by parsing their source.

A function or class that differs from upstream has a docstring that starts `Audited as "Name" (effect):`. Upstream's
attributes are replaced only by calling `replace_attribute` inside such a function or class.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from ttme.core.framework_defaults import load_framework_defaults
from ttme.execution import paper_environment
from ttme.execution.sandbox.startup import CPU_COUNT
from ttme.execution.types import Limits
from ttme.utils.text import collapse_whitespace

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_SHARED_SOURCE_GLOBS = ("frameworks/*.py", "execution/**/*.py", "inference/**/*.py")
_AUDIT_MARKER = re.compile(r'Audited as "([^"]+)" \((\w+)\): (.*)', re.DOTALL)
EFFECT_HEADINGS = {
    "score": "Can change a program's score or validity",
    "prompt": "Can change a prompt, a reply or the choice of parents, but not how a program is scored",
    "speed": "Change only speed and storage",
}


def replace_attribute(owner: object, name: str, replacement: object) -> None:
    """Set `owner.name` for the rest of this process. Raise AttributeError if upstream no longer defines `name`."""
    getattr(owner, name)
    setattr(owner, name, replacement)


@dataclass(frozen=True)
class Substitution:
    """One difference from upstream, which applies to every arm."""

    name: str
    effect: str  # a key of EFFECT_HEADINGS
    explanation: str
    location: str  # path:line, relative to the package
    replaced_names: tuple[str, ...] = ()


def list_substitutions(framework: str) -> list[Substitution]:
    """List the substitutions of `framework` by parsing source files, so that upstream need not be importable."""
    training = ["training/*.py"] if "training.backend" in load_framework_defaults()[framework].specific_settings else []
    patterns = (f"frameworks/{framework}/*.py", *training, *_SHARED_SOURCE_GLOBS)
    paths = [path for pattern in patterns for path in sorted(_PACKAGE_DIRECTORY.glob(pattern))]
    changes = [change for path in paths for change in _parse_substitutions(path)] + [_describe_libraries(framework)]
    return sorted(changes, key=lambda change: list(EFFECT_HEADINGS).index(change.effect))


def _parse_substitutions(path: Path) -> Iterator[Substitution]:
    source = path.read_text(encoding="utf-8")
    for node in ast.walk(ast.parse(source if "Audited as" in source else "")):
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        if match := _AUDIT_MARKER.match(ast.get_docstring(node) or ""):
            calls = [call for call in ast.walk(node) if isinstance(call, ast.Call)]
            targets = [call.args[:2] for call in calls if ast.unparse(call.func) == "replace_attribute"]
            names = tuple(ast.unparse(owner) + "." + ast.unparse(name).strip("'") for owner, name in targets)
            explanation = collapse_whitespace(match[3]).format(cpu_count=CPU_COUNT, **asdict(Limits()))
            location = f"{path.relative_to(_PACKAGE_DIRECTORY)}:{node.lineno}"
            yield Substitution(match[1], match[2], explanation, location, names)


def _describe_libraries(framework: str) -> Substitution:
    defaults = load_framework_defaults()[framework]
    if not defaults.has_paper_environment:
        source, versions = "the packages in TTME's environment", paper_environment.read_program_versions(None)
    elif paper_environment.is_environment_built():
        source = f"the environment in {paper_environment.get_environment_directory()}"
        versions = paper_environment.read_program_versions(paper_environment.PAPER_PYTHON)
    else:
        source, versions = "an environment that is not built yet", defaults.libraries
    comparisons = []
    for name, expected in defaults.libraries.items():
        actual = versions.get(name, "missing").partition("+")[0]
        status = "as upstream" if f"{actual}.".startswith(f"{expected}.") else f"upstream has {expected}"
        comparisons.append(f"{name} {actual} ({status})")
    text = f"On the paper's tasks, programs get {source}: {', '.join(comparisons)}. No licensed solver is installed."
    location = "data/paper-requirements.txt" if defaults.has_paper_environment else "requirements.lock"
    return Substitution("Library versions", "score", text, location)
