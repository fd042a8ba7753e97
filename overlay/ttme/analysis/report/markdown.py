"""Render a model's Markdown as HTML that has no link, image or markup of the model's own."""

from functools import lru_cache

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token
from markupsafe import Markup

from ttme.utils.text import escape_control_chars

_ENABLED_RULES = ("backticks", "code", "emphasis", "fence", "heading", "list", "newline", "table")


@lru_cache(maxsize=4096)  # a run is rendered at each detail level until it fits
def render_markdown(text: str) -> Markup:
    return Markup(_PARSER.render(escape_control_chars(text)))


def _adjust_tokens(state: StateCore) -> None:
    for token in state.tokens:
        if token.type in ("heading_open", "heading_close"):
            token.tag = "h5"  # below the page's own headings
        _restore_operators(token.children or [])


def _restore_operators(tokens: list[Token]) -> None:
    """Turn emphasis back into text where it is code, as in `x**2 + y**2` and `__init__`."""
    is_literal_stack = []
    previous_text = ""
    for token in tokens:
        if token.type in ("em_open", "strong_open"):
            follows_operand = previous_text[-1:].isalnum() or previous_text.endswith((")", "]"))
            is_literal_stack.append(follows_operand or token.markup.startswith("_"))
        elif token.type not in ("em_close", "strong_close"):
            previous_text = token.content or previous_text * (token.type == "text")
            continue
        if is_literal_stack[-1] if token.nesting > 0 else is_literal_stack.pop():
            token.type, token.content = "text", token.markup


_PARSER = MarkdownIt("zero", {"breaks": True}).enable(_ENABLED_RULES)
_PARSER.core.ruler.push("adjust_tokens", _adjust_tokens)
