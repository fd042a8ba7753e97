"""The files and modules that a task's code and data refer to, as patterns for the entries of its directory."""

import ast
import re
from collections.abc import Iterator

from ttme.tasks.source_names import list_imported_modules
from ttme.utils.code_blocks import parse_python

_PATH_PATTERN = re.compile(r"[\w*?/-][\w*?./-]*\.\w+")
_PLACEHOLDER_PATTERN = re.compile(r"%\d*[sdi]|\{[\w:!.]*\}")
_LISTING_FUNCTIONS = {"listdir", "scandir", "walk", "iterdir", "glob", "iglob", "rglob"}


def list_explicit_patterns(code: str) -> Iterator[str]:
    """Yield a pattern for each path in a string, and each imported module with a slash after it."""
    if not (tree := parse_python(code)):
        return
    yield from (f"{name}/" for name in list_imported_modules(tree))
    for text in _list_strings(tree):
        yield from _list_path_patterns(text)
        if "\n" in text:  # it may be the seed program
            yield from list_explicit_patterns(text)


def list_inferred_patterns(code: str) -> Iterator[str]:
    """Yield patterns for names that the code may assemble from a stem, a suffix or a format string."""
    for text in _list_strings(tree) if (tree := parse_python(code)) else ():
        first = _PLACEHOLDER_PATTERN.sub("*", text).removeprefix("./").removeprefix("*/").partition("/")[0]
        if re.fullmatch(r"\.\w+", first):
            yield f"*{first}"
        elif re.fullmatch(r"[\w*.-]{1,100}", first) and re.search(r"[^\W_]", first):
            yield from (first, f"{first}.*", f"{first.partition('.')[0]}/")
            yield f"{first}*" if first.endswith(("_", "-")) else f"{first}[0-9]*"


def list_text_patterns(text: str) -> Iterator[str]:
    """Yield patterns for the words of a configuration or a manifest."""
    for word in set(re.findall(r"[\w*][\w*.-]*\w", text)):
        if re.search(r"^\w|\.\w+$", word):
            yield from (word, f"{word}.*", f"{word}/")


def list_source_patterns(text: str) -> Iterator[str]:
    """Yield patterns for the paths in a build file, or in source code of another language, and for Rust's modules."""
    yield from _list_path_patterns(text.replace("../", ""))
    for module in re.findall(r"^\s*(?:pub )?mod (\w+);", text, re.MULTILINE):
        yield from (module, f"{module}.rs")


def has_directory_listing(code: str) -> bool:
    nodes = ast.walk(tree) if (tree := parse_python(code)) else ()
    calls = (node.func for node in nodes if isinstance(node, ast.Call) and not _has_file_pattern(node))
    names = (ast.unparse(function) for function in calls if isinstance(function, ast.Name | ast.Attribute))
    return any(name.rpartition(".")[2] in _LISTING_FUNCTIONS and name != "ast.walk" for name in names)


def _has_file_pattern(call: ast.Call) -> bool:
    return any(re.search(r"\*.*\.\w+$", text) for argument in call.args for text in _list_strings(argument))


def _list_strings(tree: ast.AST) -> Iterator[str]:
    """Yield each string literal in `tree`, with the fields of an f-string replaced by wildcards."""
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield "".join(str(part.value) if isinstance(part, ast.Constant) else "*" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def _list_path_patterns(text: str) -> Iterator[str]:
    for path in (text[:300], *(match for word in text.split() for match in _PATH_PATTERN.findall(word[:300]))):
        first = path.removeprefix("./").removeprefix("*/").lstrip("/").partition("/")[0]
        if re.search(r"\w", first) and (re.search(r"\.\w+$", first) or not re.search(r"[*?]", first)):
            yield first.replace("[", "[[]")
