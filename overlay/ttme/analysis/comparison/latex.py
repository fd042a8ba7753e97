"""Render a table as LaTeX that pdflatex compiles, whatever its text."""

import re
import unicodedata

from ttme.analysis.comparison.cells import Table, to_plain_line

PREAMBLE_COMMENT = r"% Needs \usepackage{booktabs} and \usepackage{graphicx}."
MAX_UNWRAPPED_CHARS = 60
_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`'"},  # these would be an argument or end a ligature
    **{character: character for character in "ßæÆœŒøØłŁ"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    '"': r'\texttt{"}',
    "±": r"$\pm$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "†": r"$^\dagger$",
    "…": r"\ldots{}",
}
_ACCENT_COMMANDS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def escape_latex(text: str) -> str:
    escaped = "".join(map(_escape_character, unicodedata.normalize("NFC", to_plain_line(text))))
    return re.sub("-(?=-)", "-{}", escaped)


def _escape_character(character: str) -> str:
    """Escape `character`. One that LaTeX's default fonts lack becomes its code point, since it would be an error."""
    if character in _ESCAPES or character.isascii():
        return _ESCAPES.get(character, character)
    decomposed = unicodedata.normalize("NFD", character)
    base, accent = decomposed[0], decomposed[1:]
    if base.isascii() and base.isalpha() and accent in _ACCENT_COMMANDS:
        return f"\\{_ACCENT_COMMANDS[accent]}{{{base}}}"
    return f"(U+{ord(character):04X})"


def render_latex_table(table: Table, caption: str) -> str:
    """Return a float that is scaled down to the line width if it is wider. Its notes follow the rows."""
    rows = [table.columns, *table.rows]
    head, *body = (" & ".join(cells) + r" \\" for cells in table.format_cells(escape_latex, r"\textbf{{\boldmath {}}}"))
    alignment = "".join(
        "p{6cm}" if any(len(row[i]) > MAX_UNWRAPPED_CHARS for row in rows) else "l" if i in table.text_columns else "r"
        for i in range(len(table.columns))
    )
    notes = escape_latex(" ".join(table.notes))
    lines = [
        r"\begin{table}[htbp]\centering",
        rf"\caption{{{escape_latex(caption)}.}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        *[rf"\par\smallskip{{\footnotesize\raggedright {notes}\par}}"] * bool(notes),
        r"\end{table}",
    ]
    return "\n".join(lines)
