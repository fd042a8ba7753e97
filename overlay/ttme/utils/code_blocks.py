"""Extraction of fenced code blocks from a model's reply, and parsing and reindentation of Python code."""

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

MAX_CLOSING_FENCES = 20  # closing fences to try per block
MAX_EXTENDED_BLOCKS = 20  # blocks per reply whose closing fence may be corrected

_INLINE_OPENING_FENCE = re.compile(r"^([^`\n]*[^`\s])[ \t]*(`{3,}[\w+-]*)[ \t]*$", re.MULTILINE)


class CodeBlock(NamedTuple):
    """A fenced block. `line_range` indexes the reply's lines and includes the fences."""

    language: str
    code: str
    line_range: range
    is_closed: bool


def extract_code_blocks(reply: str) -> list[str]:
    """Return the code of each fenced block, dedented, last block first."""
    blocks = list(_parse_blocks(_split_lines(reply)))
    return [reindent_code(block.code, "").strip("\n").rstrip() for block in reversed(blocks)]


def demote_unclosed_block(reply: str) -> str:
    """Move a block that the end of `reply` cuts off to its start, because a later block wins among equal programs."""
    lines = _split_lines(reply)
    if not (block := next((block for block in _parse_blocks(lines) if not block.is_closed), None)):
        return reply
    fence = choose_fence(block.code)
    return "\n".join([fence + block.language, block.code, fence, *lines[: block.line_range.start]])


def list_verbatim_blocks(reply: str) -> list[CodeBlock]:
    """Return the fenced blocks in order, without the corrections that assume Python."""
    blocks = _parse_blocks(_split_lines(reply), extended_count=MAX_EXTENDED_BLOCKS)
    return [block._replace(code=_cut_at_trailing_fence(block.code).strip("\n").rstrip()) for block in blocks]


def _cut_at_trailing_fence(code: str) -> str:
    """End `code` at a fence that directly follows a brace or a semicolon, which Markdown does not recognize."""
    return re.split(r"(?<=[};])```[ \t]*$", code, maxsplit=1, flags=re.MULTILINE)[0]


def choose_fence(code: str) -> str:
    """Return the shortest fence of backticks that no line of `code` closes."""
    return "`" * (max(map(len, re.findall(r"^[ \t]*(`{3,})", code, re.MULTILINE)), default=2) + 1)


def remove_code_blocks(reply: str) -> str:
    """Return `reply` without the blocks that have a language tag. Untagged blocks often contain prose."""
    lines = _split_lines(reply)
    removed = {index for block in _parse_blocks(lines) if block.language for index in block.line_range}
    return "\n".join(line for index, line in enumerate(lines) if index not in removed)


def parse_python(code: str) -> ast.Module | None:
    """Return the syntax tree of `code`, or None if it is not valid Python."""
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        return ast.parse(code)
    return None


def get_indent(code: str) -> str | None:
    """Return the indentation of the first statement, or None if there is no statement."""
    match = re.search(r"^[ \t]*(?=[^\s#])", code, re.MULTILINE)
    return match[0] if match else None


def reindent_code(code: str, indent: str) -> str:
    """Shift `code` so that its first statement has `indent`. The contents of multi-line strings are unchanged."""
    if (current := get_indent(code)) in (None, indent):
        return code
    string_lines = _find_string_lines(code)
    return "\n".join(
        indent + line.removeprefix(current or "") if line.strip() and number not in string_lines else line
        for number, line in enumerate(code.split("\n"), 1)
    )


def _find_string_lines(code: str) -> set[int]:
    """Return the numbers of the lines that begin inside a string."""
    line_numbers: set[int] = set()
    with suppress(tokenize.TokenError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        for token in tokenize.generate_tokens(io.StringIO(code).readline):
            line_numbers.update(range(token.start[0] + 1, token.end[0] + 1))
    return line_numbers


@cache
def _get_parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    # With only the fence rule enabled, a fence is also recognized inside an HTML tag such as <answer>.
    return MarkdownIt("zero").enable("fence").disable("inline")


def _split_lines(reply: str) -> list[str]:
    """Split `reply` into lines. If its first fence follows prose on the same line, move it to a separate line."""
    reply = re.sub(r"\r\n?", "\n", reply)
    if (inline := _INLINE_OPENING_FENCE.search(reply)) and not re.search("```|~~~", reply[: inline.start()]):
        reply = _INLINE_OPENING_FENCE.sub(r"\1\n\2", reply, count=1)
    return reply.split("\n")


def _parse_blocks(lines: list[str], start_index: int = 0, extended_count: int = 0) -> Iterator[CodeBlock]:
    """Yield the blocks from `start_index` on. The parser gets unindented lines, as models indent inconsistently."""
    for token in _get_parser().parse("\n".join(map(str.lstrip, lines[start_index:]))):
        if token.type != "fence" or not token.map:
            continue
        line_range = range(start_index + token.map[0], start_index + token.map[1])
        is_closed = len(line_range) > 1 and bool(re.fullmatch(rf"{token.markup}+", lines[line_range[-1]].strip()))
        code = _join_body(lines, line_range.start, line_range.stop - is_closed)
        block = CodeBlock(token.info.strip(), code, line_range, is_closed)
        if extended_count < MAX_EXTENDED_BLOCKS and (corrected := _correct_closing_fence(block, lines, token.markup)):
            yield corrected
            yield from _parse_blocks(lines, corrected.line_range.stop, extended_count + 1)
            return
        yield block


def _join_body(lines: list[str], fence_index: int, stop_index: int) -> str:
    """Return the lines after an opening fence, without the fence's indentation if they begin with it."""
    body = lines[fence_index + 1 : stop_index]
    margin = get_indent(lines[fence_index]) or ""
    has_margin = (get_indent("\n".join(body)) or "").startswith(margin)
    return "\n".join(line.removeprefix(margin * has_margin) for line in body)


def _correct_closing_fence(block: CodeBlock, lines: list[str], fence: str) -> CodeBlock | None:
    """If `block` is invalid Python, return it up to the first fence that gives valid Python. Otherwise return None.

    Markdown closes a block at a fence inside a multi-line string, but not at one after code or before a language tag.
    """
    first = block.line_range.start
    is_suspect = fence in block.code or '"""' in block.code or "'''" in block.code
    if not is_suspect or parse_python(reindent_code(block.code, "")):
        return None
    fence_indexes = (index for index in range(first + 1, len(lines)) if fence in lines[index])
    for last in (*islice(fence_indexes, MAX_CLOSING_FENCES), len(lines) - 1):
        opens_next_block = lines[last].lstrip().startswith(fence) and not lines[last].rstrip().endswith(fence)
        stop = last if opens_next_block else last + 1
        code = _join_body(lines, first, stop).rstrip()
        is_closed = opens_next_block or code.endswith(fence) or stop == len(lines)
        if is_closed and parse_python(reindent_code(code := code.rstrip(fence[0]), "")):
            return block._replace(code=code, line_range=range(first, stop), is_closed=True)
    return None
