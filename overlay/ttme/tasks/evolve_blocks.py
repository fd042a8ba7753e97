"""Splitting and merging programs at their EVOLVE-BLOCK markers. Only the code between the markers may change."""

import ast
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ttme.tasks.languages import PYTHON, Language
from ttme.utils.code_blocks import get_indent, parse_python, reindent_code

_MARKER_PATTERN = re.compile(r"^([ \t]*)#+[ \t]*EVOLVE-BLOCK-(START|END)\b.*$", re.MULTILINE)
# After any punctuation that opens a comment, such as //, /*, --, %, ; or <!--.
_ANY_MARKER_PATTERN = re.compile(r"^([ \t]*)(?:[^\w\s]+[ \t]*)?EVOLVE-BLOCK-(START|END)\b.*$", re.MULTILINE)

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class ProgramParts(NamedTuple):
    """A program as fixed_segments[0] + blocks[0] + ... + fixed_segments[-1]. The fixed segments include the markers."""

    fixed_segments: list[str]
    blocks: list[str]

    def join_segments(self) -> str:
        return "".join(fixed + block for fixed, block in zip(self.fixed_segments, [*self.blocks, ""], strict=True))

    def get_block_lines(self, index: int) -> range:
        """Return the line numbers from a block's START marker to its END marker."""
        before = "".join(self.fixed_segments[: index + 1] + self.blocks[:index])
        start = before.count("\n") + 1
        return range(start, start + self.blocks[index].count("\n") + 1)

    def get_block_indent(self, index: int) -> str:
        """Return the indentation of block `index`, or that of its START marker if it is empty."""
        indent = get_indent(self.blocks[index])
        return _MARKER_PATTERN.findall(self.fixed_segments[index])[-1][0] if indent is None else indent


def get_marker_pattern(language: Language) -> re.Pattern[str]:
    return _MARKER_PATTERN if language.is_python else _ANY_MARKER_PATTERN


def split_evolve_blocks(code: str, language: Language = PYTHON) -> ProgramParts:
    """Split `code` at its markers. Raise ValueError unless they form START and END pairs."""
    markers = list(get_marker_pattern(language).finditer(code))
    if [marker[2] for marker in markers] != ["START", "END"] * (len(markers) // 2):
        raise ValueError("each EVOLVE-BLOCK-START needs an EVOLVE-BLOCK-END after it")
    offsets = [0, *(marker.end() if marker[2] == "START" else marker.start() for marker in markers), len(code)]
    segments = [code[start:end] for start, end in pairwise(offsets)]
    return ProgramParts(segments[::2], segments[1::2])


def is_fixed_code_unchanged(code: str, original: str, language: Language = PYTHON) -> bool:
    """Return whether `code` equals `original` outside the blocks, ignoring line comments and blank lines."""
    if not (fixed := split_evolve_blocks(original, language)).blocks:
        return True
    try:
        segments = split_evolve_blocks(code, language).fixed_segments
    except ValueError:
        return False
    return list(map(language.list_code_lines, segments)) == list(map(language.list_code_lines, fixed.fixed_segments))


def merge_evolve_blocks(code: str, original: str) -> str:
    """Return `original` with the blocks of `code`, or `code` unchanged if its blocks cannot be identified.

    `code` is the whole program, the definition around the one block, or that block, with or without markers.
    """
    fixed = split_evolve_blocks(original)
    try:
        reply_parts = split_evolve_blocks(code)
    except ValueError:
        reply_parts = ProgramParts([code := _MARKER_PATTERN.sub("", code)], [])
    if not reply_parts.blocks and len(fixed.blocks) == 1:
        reply_parts = _locate_unmarked_block(code, original)
    if not fixed.blocks or len(reply_parts.blocks) != len(fixed.blocks):
        return code
    additions = list(_find_additions(reply_parts, original))
    blocks = []
    for index, block in enumerate(reply_parts.blocks):
        indent = fixed.get_block_indent(index)
        prefix = "".join(_format_addition(*addition, indent) for addition in additions)
        blocks.append(prefix + reindent_code(block, indent))
        if not indent:
            additions = []
    return ProgramParts(fixed.fixed_segments, blocks).join_segments()


def _locate_unmarked_block(code: str, original: str) -> ProgramParts:
    """Return no block if `code` changes the fixed statements of the definition around the block."""
    fixed = split_evolve_blocks(original)
    lines = code.split("\n")
    head, tail = PYTHON.list_code_lines(fixed.fixed_segments[0]), PYTHON.list_code_lines(fixed.fixed_segments[1])
    block_lines = fixed.get_block_lines(0)
    if (scope := _find_scope(original, block_lines.start)) and (copy := _find_definition(code, scope)):
        original_lines = original.split("\n")
        head = PYTHON.list_code_lines("\n".join(original_lines[_get_body_start(scope) : block_lines.start]))
        tail = PYTHON.list_code_lines("\n".join(original_lines[block_lines.stop - 1 : scope.end_lineno]))
        start, end = _get_body_start(copy), copy.end_lineno or len(lines)
        head_count = _count_matching_lines(lines[start:end], head)
        tail_count = _count_matching_lines(lines[start + (head_count or 0) : end][::-1], tail[::-1])
        if head_count is None or tail_count is None:
            return ProgramParts([code], [])
        start, end = start + head_count, end - tail_count
    else:
        start = _count_matching_lines(lines, head) or 0
        end = len(lines) - (_count_matching_lines(lines[start:][::-1], tail[::-1]) or 0)
    block = "\n".join(lines[start:end]).strip("\n")
    return ProgramParts(["\n".join([*lines[:start], ""]), "\n".join(["", *lines[end:]])], [f"\n{block}\n"])


def _find_scope(code: str, line_number: int) -> Definition | None:
    """Return the innermost function or class that contains the line."""
    scopes = [node for node in _list_definitions(code) if node.lineno < line_number < (node.end_lineno or 0)]
    return max(scopes, key=lambda node: node.lineno, default=None)


def _find_definition(code: str, scope: Definition) -> Definition | None:
    """Return the definition in `code` with the name and type of `scope`, preferring one with its indentation."""
    copies = [node for node in _list_definitions(code) if node.name == scope.name and type(node) is type(scope)]
    return min(copies, key=lambda node: node.col_offset != scope.col_offset, default=None)


def _list_definitions(code: str) -> list[Definition]:
    tree = parse_python(code)
    return [node for node in ast.walk(tree) if isinstance(node, Definition)] if tree else []


def _get_body_start(node: Definition) -> int:
    """Return the index of the first line after the signature and the docstring."""
    return (node.body[0].end_lineno or 0) if ast.get_docstring(node) else _get_first_line(node.body[0]) - 1


def _get_first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _count_matching_lines(lines: list[str], statements: list[str]) -> int | None:
    """Return how many leading `lines` repeat `statements`, at any indentation, or None if they do not."""
    indexes = [index for index, line in enumerate(lines) if PYTHON.list_code_lines(line)][: len(statements)]
    if [lines[index].strip() for index in indexes] != [statement.strip() for statement in statements]:
        return None
    return indexes[-1] + 1 if indexes else 0


def _find_additions(reply_parts: ProgramParts, original: str) -> Iterator[tuple[list[str], str]]:
    """Yield the names and source of each import, definition and constant that a reply adds outside its blocks."""
    code, fixed = reply_parts.join_segments(), split_evolve_blocks(original)
    if not PYTHON.list_code_lines("\n".join(reply_parts.fixed_segments)) or not (tree := parse_python(code)):
        return
    fixed_statements = _list_fixed_statements(parse_python(original), fixed)
    fixed_names = {name for node in fixed_statements for name in _list_bound_names(node)}
    fixed_names |= {node.name for node in _list_definitions(original) if _overlaps_block(node, fixed)}
    fixed_sources = set(map(ast.unparse, fixed_statements))
    for node in _list_fixed_statements(tree, reply_parts):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names[:]:
                node.names = [alias]
                is_new = _list_bound_names(node)[0] not in fixed_names or "." in alias.name or alias.name == "*"
                if is_new and (source := ast.unparse(node)) not in fixed_sources and "__future__" not in source:
                    yield _list_bound_names(node), source
        elif (names := _list_bound_names(node)) and fixed_names.isdisjoint(names):
            yield names, "\n".join(code.split("\n")[_get_first_line(node) - 1 : node.end_lineno])


def _list_fixed_statements(tree: ast.Module | None, parts: ProgramParts) -> list[ast.stmt]:
    """Return the top-level statements that overlap no block."""
    return [node for node in (tree.body if tree else ()) if not _overlaps_block(node, parts)]


def _overlaps_block(node: ast.stmt, parts: ProgramParts) -> bool:
    ranges = map(parts.get_block_lines, range(len(parts.blocks)))
    return any(node.lineno < lines[-1] and lines.start < (node.end_lineno or 0) for lines in ranges)


def _list_bound_names(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [(alias.asname or alias.name).partition(".")[0] for alias in node.names]
    if isinstance(node, Definition):
        return [node.name]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return [name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)]
    return []


def _format_addition(names: list[str], source: str, indent: str) -> str:
    """In a function or class body, the addition must still bind global names."""
    # A function cannot hold `import *`. With `import a.b`, it may already have used `a`, which forbids `global a`.
    if indent and (names == ["*"] or source.startswith(f"import {names[0]}.")):
        source = f"exec({source!r}, globals())"
    elif indent:
        source = f"global {', '.join(names)}\n{source}"
    return f"\n{reindent_code(source, indent)}"
