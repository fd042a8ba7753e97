"""Runs git so that the user's configuration cannot alter file contents, prompt for input or hang."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ttme.exceptions import TtmeError
from ttme.upstream.objects import TreeEntry, hash_object, hash_tree

_BASE_VARIABLES = {
    "LC_ALL": "C",  # run_git parses error messages by their first word
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_TEMPLATE_DIR": "",
    "GIT_DEFAULT_HASH": "sha1",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
    **{f"GIT_{role}_NAME": "ttme" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "ttme@localhost" for role in ("AUTHOR", "COMMITTER")},
}
# Only a fetch reads the user's configuration, for its proxies, certificates and credentials.
_OFFLINE_VARIABLES = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ALLOW_PROTOCOL": "none"}
_GIT_CONFIG = (f"core.hooksPath={os.devnull}", "core.fsmonitor=", "gc.auto=0", "maintenance.auto=false")


class GitError(TtmeError):
    """A git command failed or returned inconsistent data."""


@dataclass(frozen=True)
class Repository:
    """A git directory, and the commands that run on it."""

    git_directory: Path
    object_directory: Path | None = None  # set for a linked working tree, whose objects are elsewhere

    @classmethod
    def create_repository(cls, directory: Path) -> "Repository":
        directory.mkdir(parents=True, exist_ok=True)
        repository = cls(directory / ".git")
        repository.run_git("init")
        (repository.git_directory / "info").mkdir(exist_ok=True)
        (repository.git_directory / "info/attributes").write_text("* -text -filter -ident -working-tree-encoding\n")
        return repository

    def run_git(
        self, *arguments: str, stdin: bytes = b"", is_online: bool = False, timeout_seconds: float | None = None
    ) -> bytes:
        if not shutil.which("git"):
            raise TtmeError("git was not found. Install it, and put it on the PATH.")
        from git import Git  # this import fails where git is missing

        # Set every path explicitly, because a caller inside a git hook inherits those of another repository.
        path_variables = {
            "GIT_DIR": str(self.git_directory),
            "GIT_WORK_TREE": str(self.git_directory.parent),
            "GIT_INDEX_FILE": str(self.git_directory / "index"),
            "GIT_OBJECT_DIRECTORY": str(self.object_directory or self.git_directory / "objects"),
        }
        settings = [part for setting in _GIT_CONFIG for part in ("-c", setting)]
        # Not git.Repo, which requires git 2.52. Not kill_after_timeout, whose message quotes a URL's token.
        command: Any = Git(self.git_directory.parent).execute(
            ["git", *settings, *arguments],
            as_process=True,
            istream=subprocess.PIPE,
            env={**_BASE_VARIABLES, **path_variables, **({} if is_online else _OFFLINE_VARIABLES)},
            start_new_session=True,  # ssh has no terminal to prompt on, and killpg reaches git's subprocesses
        )
        process = command.proc
        try:
            output, errors = process.communicate(stdin, timeout_seconds)
        except subprocess.TimeoutExpired:
            raise GitError(f"no response within {timeout_seconds:g} s") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode:
            lines = errors.decode(errors="replace").splitlines()
            causes = [line.removeprefix("fatal: ") for line in lines if not line.startswith(("warning", "hint"))]
            raise GitError(" ".join(causes[:2]).strip().rstrip(".") or f"git exited with {process.returncode}")
        return output

    def read_output(self, *arguments: str, stdin: bytes = b"") -> str:
        return os.fsdecode(self.run_git(*arguments, stdin=stdin)).strip()

    def read_object(self, object_type: str, object_id: str) -> bytes:
        data = self.run_git("cat-file", object_type, object_id)
        if hash_object(data, object_type) != object_id:
            raise GitError(f"{object_id} is not the id of a {object_type} with that content")
        return data

    def list_tree(self, commit: str, *options: str) -> dict[str, TreeEntry]:
        files = {}
        for row in os.fsdecode(self.run_git("ls-tree", "-r", "-z", *options, commit)).split("\0")[:-1]:
            details, _, path = row.partition("\t")
            mode, _, object_id = details.split()
            files[path] = TreeEntry(mode, object_id)
        return files

    def list_verified_files(self, commit: str) -> dict[str, TreeEntry]:
        """Return the files of `commit`. Raise GitError if they do not hash to its tree id."""
        files = self.list_tree(commit)
        if not self.read_object("commit", commit).startswith(f"tree {hash_tree(files)}\n".encode()):
            raise GitError(f"the files listed for {commit} do not hash to its tree")
        return files
