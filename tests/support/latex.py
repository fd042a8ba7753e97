"""Compiles LaTeX fragments."""

import shutil
import subprocess

import pytest


def compile_latex(fragment, directory):
    """Assert that `fragment` compiles with the packages that its first line names. Skip the test without pdflatex."""
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not on PATH: install texlive-latex-base and texlive-latex-recommended")
    if subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True, check=False).returncode:
        pytest.skip("LaTeX lacks booktabs: install texlive-latex-recommended")
    packages = "".join(word.rstrip(".") for word in fragment.splitlines()[0].split() if word.startswith("\\usepackage"))
    document = f"\\documentclass{{article}}{packages}\\begin{{document}}\n{fragment}\n\\end{{document}}\n"
    (directory / "table.tex").write_text(document)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "table.tex"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace", timeout=120)
    assert result.returncode == 0, result.stdout[-2000:]
    assert (directory / "table.pdf").read_bytes().startswith(b"%PDF")
