import sys

import pytest

from ttme.cli.main import main


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs `ttme` in this process and returns (exit code, stdout, stderr)."""

    def run_command(*argv):
        monkeypatch.setattr(sys, "argv", ["ttme", *map(str, argv)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command
