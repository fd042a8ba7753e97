"""Loading, validating and rendering the prompt templates."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from ttme.core.memory import Note, Strategy
from ttme.exceptions import UsageError
from ttme.methods.ttme.evidence import FailureGroup, SuccessExample
from ttme.methods.ttme.release import ScoreChange
from ttme.methods.types import Hop, Trial
from ttme.utils.text import compute_diff

_EXAMPLE_STRATEGIES = [Strategy("s1", "label", "summary", "entry", ("n",))]
_EXAMPLE_NOTES = [Note("n", "0-0", "text")]
_EXAMPLE_SUCCESSES = [SuccessExample(1.0, None, "diff", is_diff=True)]
_PARENT_INPUTS = {"program": "code", "report": "output", "score": 1.0}
_PROBLEM_INPUTS = {"task": "statement", "maximize": True, "budget": 10.0, "language": "python"}

# Example inputs. On load, each template is rendered with them, and again with their strings and lists emptied.
_TEMPLATE_INPUTS: dict[str, dict[str, Any]] = {
    "distill": {
        "limit": 3,
        "chars": 240,
        "best": 1.0,
        "total": 2,
        "valid": 1,
        "guidelines": ["text"],
        "successes": _EXAMPLE_SUCCESSES,
        "failures": [FailureGroup("cause", 1, "example")],
    },
    "shorten": {"guideline": "text", "words": 24},
    "extract": {"parent": "code", "child": "code", "parent_score": 0.5, "child_score": 1.0, "diff": "diff"},
    "group": {"notes": _EXAMPLE_NOTES, "strategies": _EXAMPLE_STRATEGIES},
    "consolidate": {"label": "label", "entry": "entry", "notes": _EXAMPLE_NOTES},
    "select": _PARENT_INPUTS
    | {
        "limit": 1,
        "scores": [1.0, None],
        "trials": [Trial("s1", "direction", 8, 1)],
        "guidelines": ["text"],
        "strategies": _EXAMPLE_STRATEGIES,
        "taken": ["s1"],
    },
    "adapt": _PARENT_INPUTS | {"label": "label", "entry": "entry"},
    "propose": _PARENT_INPUTS | {"strategies": _EXAMPLE_STRATEGIES},
    "inject": {"guidelines": ["text"], "history": [Hop("a", "b", None, 1.0, None)], "direction": "text"},
    "inject_release": {
        "guidelines": ["text"],
        "changes": [ScoreChange(None, 1.0, "description")],
        "refine": True,
        "direction": "text",
    },
    "diagnose": {"count": 1, "cause": "cause", "example": "example"},
    "merge": {"strategies": _EXAMPLE_STRATEGIES},
    "reflect": {"limit": 1, "strategies": _EXAMPLE_STRATEGIES, "successes": _EXAMPLE_SUCCESSES},
}
EXAMPLE_INPUTS = {name: inputs | _PROBLEM_INPUTS for name, inputs in _TEMPLATE_INPUTS.items()}


class PromptTemplates:
    """The run's prompt templates, validated on load."""

    def __init__(self, sources: Mapping[str, tuple[str, str]], overridden_names: Collection[str] = ()) -> None:
        """`sources` maps names to (origin for error messages, text). `overridden_names` are the user's templates."""
        self.builtin_names = sources.keys() - set(overridden_names)
        environment = SandboxedEnvironment(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        environment.filters |= {"score": _format_score, "diff": compute_diff}
        self.texts = {name: text for name, (_, text) in sources.items()}
        self.hashes = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in self.texts.items()}
        self._templates = {}
        for name, (origin, text) in sources.items():
            example = EXAMPLE_INPUTS[name]
            emptied = {key: value[:0] for key, value in example.items() if isinstance(value, str | list)}
            try:
                self._templates[name] = environment.from_string(text)
                self.render_prompt(name, example | emptied)
                rendered = self.render_prompt(name, example)
            except jinja2.TemplateSyntaxError as error:
                raise UsageError(f"{origin}, line {error.lineno}: {error.message}") from None
            except Exception as error:  # a template may raise anything
                raise UsageError(f"{origin}: {error}. Its inputs are {', '.join(example)}.") from None
            if rendered == self.render_prompt(name, example | emptied):
                raise UsageError(f"{origin} shows none of its inputs. Write them as {{{{ {[*emptied][-3]} }}}}.")

    def render_prompt(self, name: str, inputs: Mapping[str, Any]) -> str:
        return self._templates[name].render(inputs).strip()


def _format_score(score: float | None) -> str:
    """Format `score` with 10 decimals, or in scientific notation if it is very small or very large."""
    if score is None:
        return "failed"
    return f"{score:.10f}" if score == 0 or 1e-4 <= abs(score) < 1e12 else f"{score:.9e}"
