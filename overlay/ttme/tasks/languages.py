"""The language of a task directory's programs."""

import unicodedata
from dataclasses import dataclass

# By name, as a Markdown code fence has it: the prefix of a line comment, and the file suffixes.
_LANGUAGES = {
    "python": ("#", ".py"),
    "c": ("//", ".c .h"),
    "cpp": ("//", ".cpp .cc .cxx .c++ .hpp .hh"),
    "cuda": ("//", ".cu .cuh"),
    "rust": ("//", ".rs"),
    "go": ("//", ".go"),
    "java": ("//", ".java"),
    "kotlin": ("//", ".kt"),
    "scala": ("//", ".scala"),
    "swift": ("//", ".swift"),
    "csharp": ("//", ".cs"),
    "zig": ("//", ".zig"),
    "javascript": ("//", ".js .mjs .cjs"),
    "typescript": ("//", ".ts"),
    "verilog": ("//", ".v .sv"),
    "r": ("#", ".r"),
    "julia": ("#", ".jl"),
    "ruby": ("#", ".rb"),
    "perl": ("#", ".pl"),
    "bash": ("#", ".sh"),
    "haskell": ("-- ", ".hs"),
    "lua": ("-- ", ".lua"),
    "sql": ("--", ".sql"),
    "lean": ("--", ".lean"),
    "matlab": ("% ", ".m"),
    "fortran": ("! ", ".f90 .f95"),
    "ocaml": (None, ".ml"),
    "markdown": (None, ".md"),
    "text": (None, ".txt"),
}
_NAMES_BY_SUFFIX = {suffix: name for name, (_, suffixes) in _LANGUAGES.items() for suffix in suffixes.split()}
_PROSE_NAMES = ("markdown", "text")

SOURCE_SUFFIXES = tuple(suffix for suffix, name in _NAMES_BY_SUFFIX.items() if name not in _PROSE_NAMES)


@dataclass(frozen=True)
class Language:
    """A language's name in a code fence, and the suffix of the file that an evaluator receives."""

    name: str
    suffix: str

    @property
    def is_python(self) -> bool:
        return self.name == "python"

    @property
    def is_prose(self) -> bool:
        return self.name in _PROSE_NAMES

    def is_code_line(self, line: str) -> bool:
        """Return whether `line` is neither blank nor a line comment."""
        comment_prefix = _LANGUAGES.get(self.name, (None,))[0]
        return bool(line.strip()) and not (comment_prefix and line.lstrip().startswith(comment_prefix))

    def list_code_lines(self, code: str) -> list[str]:
        return [line.rstrip() for line in code.split("\n") if self.is_code_line(line)]


PYTHON = Language("python", ".py")


def normalize_language_name(name_or_suffix: str) -> str:
    """Return the usual name for a name or a suffix, such as "cpp" for "C++" or ".cc". An unknown one is kept."""
    name = "-".join(unicodedata.normalize("NFKC", name_or_suffix).lower().strip(". ").split())
    return _NAMES_BY_SUFFIX.get(f".{name}", {"c#": "csharp", "golang": "go", "python3": "python"}.get(name, name))
