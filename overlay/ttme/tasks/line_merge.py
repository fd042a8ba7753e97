"""Selecting a reply's program and merging it into the seed line by line, for languages that TTME does not parse."""

import re

from ttme.tasks.evolve_blocks import ProgramParts, get_marker_pattern, split_evolve_blocks
from ttme.tasks.languages import Language, normalize_language_name
from ttme.utils.code_blocks import list_verbatim_blocks

_IMPORT_LINE = re.compile(r'#\s*include\b|library\(.*\)\s*$|(use|using|import|extern crate) .*[\w;">]\s*$')


def select_code_block(reply: str, parent_code: str, language: Language) -> str | None:
    """Return the last long block in `language`. Models often quote the parent first, and append a short example."""
    blocks = [block for block in list_verbatim_blocks(reply) if block.code.strip()]
    tagged = [block for block in blocks if normalize_language_name(block.language) == language.name]
    codes = [block.code for block in tagged or [block for block in blocks if not block.language] or blocks]
    codes = [code for code in codes if code.strip() not in parent_code] or codes
    codes = [code for code in codes if get_marker_pattern(language).search(code)] or codes
    return next((code for code in reversed(codes) if 2 * len(code) >= max(map(len, codes))), None)


def merge_lines(code: str, original: str, language: Language) -> str:
    """Return `original` with the blocks of `code`, or `code` unchanged if its blocks cannot be identified.

    `code` is the whole program or the one block, with or without markers. Its new imports move into the first block.
    """
    fixed = split_evolve_blocks(original, language)
    try:
        reply_parts = split_evolve_blocks(code, language)
    except ValueError:
        reply_parts = ProgramParts([code := get_marker_pattern(language).sub("", code)], [])
    if not reply_parts.blocks and len(fixed.blocks) == 1:
        reply_parts = _locate_unmarked_block(code, fixed, language)
    if not fixed.blocks or len(reply_parts.blocks) != len(fixed.blocks):
        return code
    fixed_imports = _list_imports(fixed.fixed_segments[0])
    # In Rust and Go, a repeated import is an error.
    block_lines = [line for line in reply_parts.blocks[0].split("\n") if line.rstrip() not in fixed_imports]
    known_imports = _list_imports("\n".join([*fixed.fixed_segments, *reply_parts.blocks]))
    block_lines[1:1] = [line for line in _list_imports(reply_parts.fixed_segments[0]) if line not in known_imports]
    return ProgramParts(fixed.fixed_segments, ["\n".join(block_lines), *reply_parts.blocks[1:]]).join_segments()


def _list_imports(code: str) -> list[str]:
    return [line.rstrip() for line in code.split("\n") if _IMPORT_LINE.match(line)]


def _locate_unmarked_block(code: str, fixed: ProgramParts, language: Language) -> ProgramParts:
    """Split off the lines at each end of `code` that repeat the fixed lines next to the block."""

    def is_significant(line: str) -> bool:
        is_marker = get_marker_pattern(language).match(line)
        return language.is_code_line(line) and not _IMPORT_LINE.match(line) and not is_marker

    lines = code.split("\n")
    indexes = [index for index, line in enumerate(lines) if is_significant(line)]
    statements = [lines[index].strip() for index in indexes]
    head, tail = ([line.strip() for line in text.split("\n") if is_significant(line)] for text in fixed.fixed_segments)
    head_count = _count_overlap(head, statements)
    tail_count = _count_overlap(statements[head_count:], tail)
    if not head_count and not re.search(r"[(=]", "".join(tail[:tail_count])):  # the block's own closing lines
        tail_count = 0
    start = indexes[head_count - 1] + 1 if head_count else 0
    end = indexes[-tail_count] if tail_count else len(lines)
    block = "\n".join(lines[start:end]).strip("\n")
    return ProgramParts(["\n".join(lines[:start]), "\n".join(lines[end:])], [f"\n{block}\n"])


def _count_overlap(first: list[str], second: list[str]) -> int:
    """Return the length of the longest suffix of `first` that is a prefix of `second`."""
    lengths = range(min(len(first), len(second)), 0, -1)
    return next((length for length in lengths if first[-length] == second[0] and first[-length:] == second[:length]), 0)
