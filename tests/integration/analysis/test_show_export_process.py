"""Properties of `ttme show` and `ttme export` that only a new interpreter process exposes."""

import subprocess
import sys

from tests.support.synthetic import write_run


def test_export_exits_silently_on_closed_pipe(tmp_path):
    argv = [sys.executable, "-m", "ttme", "export", write_run(tmp_path / "run", line_count=200)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_show_imports_no_numerical_library(tmp_path):
    argv = [sys.executable, "-X", "importtime", "-m", "ttme", "show", write_run(tmp_path / "run")]
    import_log = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
    assert "ttme.analysis.summary" in import_log
    assert not any(name in import_log for name in ("numpy", "scipy", "matplotlib"))
