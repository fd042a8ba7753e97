"""Populates an empty repository from a URL, a local repository or upstream's published wheel."""

import hashlib
import io
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ttme.exceptions import TtmeError
from ttme.upstream.lock import Release, Upstream
from ttme.upstream.repository import GitError, Repository
from ttme.utils.files import MEBIBYTE, read_bytes

CONNECT_TIMEOUT_SECONDS = 20
FETCH_TIMEOUT_SECONDS = 1800
PIP_TIMEOUT_SECONDS = 180
_CREDENTIALS_PATTERN = re.compile(r"(?<=://)(?P<login>.*)@|\?(?P<query>.*)")


def resolve_source(source: str) -> str:
    """Return a local `source` as an absolute path, so that it can be recorded. Return a URL unchanged."""
    if source.startswith("file://"):
        return unquote(urlsplit(source).path)
    is_url = re.match(r"[^/]+:", source) and not os.path.lexists(source)  # git's rule, host:path included
    return source if is_url else os.path.abspath(os.path.expanduser(source))  # noqa: PTH100, PTH111


def strip_credentials(source: str) -> str:
    if source.startswith("ssh://"):
        return re.sub(r"(?<=://)([^:@/]*):.*@", r"\1@", source)  # the user name is part of the address
    return _CREDENTIALS_PATTERN.sub("", source) if "://" in source else source


def fetch_commit(repository: Repository, upstream: Upstream, source: str, commit: str) -> None:
    try:
        if source.startswith("/") and not Path(source).is_file():
            _copy_commit(repository, upstream, Path(source), commit)
        else:
            _download_commit(repository, source, commit)
    except GitError as error:
        cause = str(error)
        name = upstream.name
        if source != strip_credentials(source):
            for match in _CREDENTIALS_PATTERN.finditer(source):
                pieces = set(re.split("[:/@&]", match["login"] or match["query"] or "")) - {""}
                for piece in sorted(pieces | set(map(unquote, pieces)), key=len, reverse=True):
                    cause = re.sub(rf"(?<!\w){re.escape(piece)}(?!\w)", "***", cause)
        raise TtmeError(
            f"{name}: cannot get commit {commit} from {strip_credentials(source)}: {cause}.\n"
            f"Name a mirror or a local clone: ttme bootstrap --source {name}=URL_OR_PATH. "
            f"For a commit other than the pin, add --commit {name}=SHA."
        ) from None


def _download_commit(repository: Repository, url: str, commit: str) -> None:
    # Version 2 lets a client request any commit, not only a branch's tip.
    settings = ["protocol.version=2", "http.lowSpeedLimit=100", f"http.lowSpeedTime={3 * CONNECT_TIMEOUT_SECONDS}"]
    if url != strip_credentials(url):
        settings.append("credential.helper=")  # otherwise the user's helper would save the credentials
    options = [part for setting in settings for part in ("-c", setting)]
    run_git = partial(repository.run_git, *options, is_online=True)
    # The short timeout detects a firewall that drops packets, and the long one allows a slow download.
    run_git("ls-remote", "--", url, "HEAD", timeout_seconds=CONNECT_TIMEOUT_SECONDS)
    fetch = ["fetch", "--depth=1", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head"]
    run_git(*fetch, "--", url, commit, timeout_seconds=FETCH_TIMEOUT_SECONDS)


def _copy_commit(repository: Repository, upstream: Upstream, directory: Path, commit: str) -> None:
    """Copy only the objects that are checked out: a partial mirror cannot serve a fetch."""
    if not directory.is_dir():
        raise GitError("there is no such directory")
    git_directory = directory / ".git" if (directory / ".git").exists() else directory
    objects = None
    if git_directory.is_file():  # a linked work tree or a submodule
        git_directory = directory / git_directory.read_text().removeprefix("gitdir:").strip()
        if (git_directory / "commondir").exists():
            objects = git_directory / (git_directory / "commondir").read_text().strip() / "objects"
    source = Repository(git_directory, objects)
    try:
        source.read_object("commit", commit)
    except GitError:
        head = source.read_output("rev-parse", "--verify", "HEAD")
        raise GitError(f"it does not contain that commit; its HEAD is {head}") from None
    object_ids = [commit, source.read_output("rev-parse", f"{commit}^{{tree}}")]
    for path, entry in source.list_tree(commit, "-t").items():
        if entry.mode == "040000" or (entry.mode != "160000" and upstream.includes_path(path)):
            object_ids.append(entry.id)
    pack = source.run_git("pack-objects", "--stdout", "--window=0", stdin="\n".join(object_ids).encode() + b"\n")
    # In a partial clone, the user can commit and stash although some blobs are missing.
    repository.run_git("index-pack", "--stdin", "--promisor", stdin=pack)
    repository.run_git("config", "remote.origin.url", str(directory))
    repository.run_git("config", "remote.origin.promisor", "true")
    (repository.git_directory / "shallow").write_text(commit + "\n")


def commit_release(repository: Repository, upstream: Upstream, release: Release, wheel: str | None) -> str:
    """Verify and unpack `wheel`, downloading it if None. Return the id of a new commit that contains its files."""
    data = read_bytes(Path(wheel), 64 * MEBIBYTE) if wheel else _download_wheel(upstream, release)
    if (sha256 := hashlib.sha256(data).hexdigest()) != release.sha256:
        raise TtmeError(
            f"{wheel or 'The downloaded wheel'} is not the published {release.requirement}: "
            f"its SHA-256 is {sha256}, not {release.sha256}."
        )
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = [name for name in archive.namelist() if name.startswith(f"{release.folder}/")]
        archive.extractall(repository.git_directory.parent, members)
    repository.run_git("add", "--force", "--all")
    tree = repository.read_output("write-tree")
    if (tree_id := repository.read_output("rev-parse", f"{tree}:{release.folder}")) != release.tree:
        raise TtmeError(f"{release.requirement} contains the git tree {tree_id}, not the pin's {release.tree}.")
    return repository.read_output("commit-tree", "-m", release.requirement, tree)


def _download_wheel(upstream: Upstream, release: Release) -> bytes:
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:", "--no-input"]
    command += ["--ignore-requires-python", "--disable-pip-version-check", "--retries=1", "--timeout=20"]
    with tempfile.TemporaryDirectory() as directory:
        command += ["--dest", directory, release.requirement]
        try:
            process = subprocess.run(command, capture_output=True, errors="replace", timeout=PIP_TIMEOUT_SECONDS)
            cause = process.stderr.strip().rpartition("\n")[2].removeprefix("ERROR: ")
        except subprocess.TimeoutExpired:
            cause = f"no response within {PIP_TIMEOUT_SECONDS} s"
        for wheel in Path(directory).glob("*.whl"):
            return wheel.read_bytes()
    raise TtmeError(
        f"{upstream.name}: pip cannot download {release.requirement}: {cause}.\n"
        f"Name that wheel or a clone: ttme bootstrap --source {upstream.name}=PATH."
    )
