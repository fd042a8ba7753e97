"""A fake upstream framework: a local repository, a lock file, a patch series and a wheel."""

import hashlib
import os
import subprocess
import sys
import zipfile

import pytest

from ttme.cli.main import main

UPSTREAM_FILES = {
    "pkg/__init__.py": "",
    "pkg/train.py": "one = 1\ntwo = 2\nthree = 3\n",
    "pkg/sampler.py": "pick = min\n",
    "pkg/verify.py": "valid = True\r\n",
    "pkg.txt": "$Id$\n",
    "examples/tâche 1.py": "task = 1\n",
    "vendor/large.bin": "large\n",
    ".gitignore": "*.so\n*.pyc\nnumpy.py\n",
    ".gitattributes": "*.txt text eol=crlf ident\n",
}
PATCH_HEADER = "Purpose: Call the hook.\n\n--- a/pkg/train.py\n+++ b/pkg/train.py\n"
LOCK_TEMPLATE = """
[{name}]
url = '{url}'
commit = '{commit}'
leave_out = ['vendor/']
blobs = {{'pkg/train.py' = '{blob}'}}
controlled = {{'parent selection' = ['pkg/sampler.py'], verifiers = ['pkg/verify.py', 'examples/']}}
"""
RELEASE_TEMPLATE = (
    "release = {{requirement = 'toy-upstream==1.0', sha256 = '{sha256}', folder = 'pkg', tree = '{tree}'}}\n"
)


class FakeUpstream:
    patched_text = "one = 1\nhook = None\ntwo = 2\nlate = 1\nthree = 3\nlast = 1\n"

    def __init__(self, root):
        self.root, self.origin, self.data_directory = root, root / "the origin", root / "data"
        self.origin.mkdir()
        self.run_git("init")
        (self.origin / "link.py").symlink_to("pkg/sampler.py")
        self.pinned_commit = self.commit_files(UPSTREAM_FILES)
        self.later_commit = self.commit_files({"pkg/sampler.py": "pick = max\n"})
        self.wheel = root / "toy_upstream-1.0-py3-none-any.whl"
        with zipfile.ZipFile(self.wheel, "w") as wheel:
            for path in filter(lambda path: path.startswith("pkg/"), UPSTREAM_FILES):
                wheel.writestr(path, UPSTREAM_FILES[path])
            metadata_directory = "toy_upstream-1.0.dist-info"
            wheel.writestr(
                f"{metadata_directory}/METADATA", "Metadata-Version: 2.1\nName: toy-upstream\nVersion: 1.0\n"
            )
            wheel.writestr(f"{metadata_directory}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        self.write_patch("0001-hook", "@@ -1,0 +2,1 @@\n+hook = None\n@@ -3,0 +5,1 @@\n+last = 1\n")
        self.write_patch("0002-late", "@@ -3,0 +4,1 @@\n+late = 1\n")
        self.write_lock()

    def run_git(self, *arguments, cwd=None):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@t", *map(str, arguments)]
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        process = subprocess.run(command, cwd=cwd or self.origin, env=env, check=True, capture_output=True)
        return process.stdout.decode().strip()

    def commit_files(self, files):
        for path, text in files.items():
            (self.origin / path).parent.mkdir(exist_ok=True)
            (self.origin / path).write_bytes(text.encode())
        self.run_git("add", "--all")
        self.run_git("commit", "-m", "Change")
        return self.run_git("rev-parse", "HEAD")

    def write_patch(self, name, hunks, header=PATCH_HEADER):
        for framework in "thetaevolve", "tttdiscover":
            path = self.data_directory / "patches" / framework / f"{name}.patch"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(header + hunks)
        return path

    def write_lock(self, **overrides):
        blob, tree = self.run_git(
            "rev-parse", f"{self.pinned_commit}:pkg/train.py", f"{self.pinned_commit}:pkg"
        ).split()
        sha256 = hashlib.sha256(self.wheel.read_bytes()).hexdigest()
        values = {"url": self.origin, "commit": self.pinned_commit, "blob": blob, "tree": tree, "sha256": sha256}
        text = (LOCK_TEMPLATE + RELEASE_TEMPLATE).format(name="tttdiscover", **values | overrides)
        (self.data_directory / "upstream.lock").write_text(
            text + LOCK_TEMPLATE.format(name="thetaevolve", **values | overrides)
        )


@pytest.fixture
def fake_upstream(tmp_path, monkeypatch):
    fake_upstream = FakeUpstream(tmp_path)
    monkeypatch.setattr("ttme.upstream.lock.DATA_DIRECTORY", fake_upstream.data_directory)
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("PIP_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TTME_HOME", str(tmp_path / "my cache é"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")  # a test that starts an HTTP server overrides this
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", tmp_path.as_uri())
    return fake_upstream


@pytest.fixture
def run_cli(fake_upstream, monkeypatch, capsys):
    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["ttme", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_cli
