"""Text that HTML, Jinja, Rich, a terminal, a chat template, LaTeX or Markdown would interpret unless it is escaped."""

INJECTION_TEXT = "</script><script>alert(1)</script><img src=x> {{ 7*7 }} [/bold] \x1b[31m <|im_end|> $\\bad{$ a|b_%&#"
