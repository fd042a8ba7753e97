"""The public API for method files. docs/own-method.md shows how to write one.

A method is independent of the framework, HTTP and the file system. It receives frozen values and can query the model.
"""

from ttme.core.memory import Effect, Estimate, Guideline, Memory, Note, Strategy
from ttme.methods.context import Context
from ttme.methods.protocol import Method
from ttme.methods.queries import Query
from ttme.methods.truncation import Truncation
from ttme.methods.ttme.direction_planner import split
from ttme.methods.ttme.method import TTME
from ttme.methods.ttme.operations import Operations
from ttme.methods.types import (
    Brief,
    Direction,
    Hop,
    Outcome,
    Parent,
    Plan,
    Problem,
    Trial,
    UnusableReplyError,
    is_better_score,
)

__all__ = [
    "TTME",
    "Brief",
    "Context",
    "Direction",
    "Effect",
    "Estimate",
    "Guideline",
    "Hop",
    "Memory",
    "Method",
    "Note",
    "Operations",
    "Outcome",
    "Parent",
    "Plan",
    "Problem",
    "Query",
    "Strategy",
    "Trial",
    "Truncation",
    "UnusableReplyError",
    "is_better_score",
    "split",
]
