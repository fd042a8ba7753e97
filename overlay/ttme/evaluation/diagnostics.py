"""Finds the first error in a compiler's output, which may begin with many lines of progress and warnings."""

import re
from typing import NamedTuple

from ttme.utils.text import escape_surrogates, truncate_text

COMPILE_ERROR_PREFIX = "CompileError: "
COMMAND_ERROR_PREFIX = "The command "
MAX_EXCERPT_CHARS = 1000

_COLOR_CODE = re.compile(r"\x1b\[[\d;]*[mK]")
_DIRECTORY = re.compile(r"(?<![\w./])/(?:[\w.+@-]{1,255}/){1,30}(?=[\w+-]+\.\w+[:(])")  # may differ between jobs
_ERROR_LINE = re.compile(
    r"""^(?:
        \S{1,300}(?::\d+|\(\d+,\d+\)):(?:\d+:)?\ (?:fatal\ )?error\b.*  # GCC, Clang, javac, GHC, tsc and many others
      | error(?:\[\w+\])?:\ .*(?=\n\ *-->)  # rustc
      | \S{1,300}\.go:\d+:\d+:\ .*
      | .{0,300}(?:undefined\ reference\ to|multiple\ definition\ of).*  # the linker
    )""",
    re.MULTILINE | re.VERBOSE,
)


class Diagnostic(NamedTuple):
    """A compiler's first error line, and the text after it."""

    message: str
    excerpt: str


def find_compile_error(output: str) -> Diagnostic | None:
    output = _DIRECTORY.sub("", _COLOR_CODE.sub("", escape_surrogates(output)))
    if not (match := _ERROR_LINE.search(output)):
        return None
    return Diagnostic(match[0], truncate_text(output[match.end() :].strip("\n"), MAX_EXCERPT_CHARS))
