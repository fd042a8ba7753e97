import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ttme.exceptions import TtmeError, UsageError
from ttme.upstream import sources
from ttme.upstream.audit import audit_checkout
from ttme.upstream.checkout import bootstrap_checkout, ensure_checkout, find_checkout
from ttme.utils.files import get_cache_directory

FRAMEWORK = "tttdiscover"


def get_train_path(checkout):
    return checkout.path / "pkg/train.py"


def test_ensure_checkout_patches_the_pin_and_then_works_offline(fake_upstream):
    assert find_checkout(FRAMEWORK) is None
    checkout = ensure_checkout(FRAMEWORK)
    assert (checkout.commit, checkout.is_pin, checkout.kind) == (fake_upstream.pinned_commit, True, "clone")
    assert get_train_path(checkout).read_text() == fake_upstream.patched_text
    assert not (checkout.path / "vendor").exists()
    assert fake_upstream.run_git("status", "--short", cwd=checkout.path) == "M pkg/train.py"
    shutil.rmtree(fake_upstream.origin)
    assert (
        ensure_checkout(FRAMEWORK)
        == find_checkout(FRAMEWORK)
        == ensure_checkout(FRAMEWORK, should_allow_release=True)
        == checkout
    )


def test_patched_file_matches_git_apply(fake_upstream):
    for patch in sorted((fake_upstream.data_directory / "patches" / FRAMEWORK).iterdir()):
        fake_upstream.run_git("apply", "--unidiff-zero", patch)
    assert (fake_upstream.origin / "pkg/train.py").read_bytes() == get_train_path(
        ensure_checkout(FRAMEWORK)
    ).read_bytes()


@pytest.mark.parametrize("form", ["relative", "file URL", "bare", "work tree", "bundle", "partial", "remote"])
def test_every_source_form_is_supported(fake_upstream, form):
    source = fake_upstream.root / "copy"
    if form == "relative":
        source = fake_upstream.origin.name
    elif form == "file URL":
        source = fake_upstream.origin.as_uri()
    elif form == "bare":
        fake_upstream.run_git("clone", "--bare", ".", source)
    elif form == "work tree":
        fake_upstream.run_git("worktree", "add", source)
    elif form == "bundle":
        fake_upstream.run_git("bundle", "create", source, "--all")
    elif form == "partial":
        blob, source = fake_upstream.run_git("rev-parse", "HEAD:vendor/large.bin"), fake_upstream.origin
        (fake_upstream.origin / ".git/objects" / blob[:2] / blob[2:]).unlink()
    else:
        source = "mirror:upstream"
        (fake_upstream.root / "gitconfig").write_text(
            f'[url "{fake_upstream.origin.as_uri()}"]\ninsteadOf = {source}\n'
        )
    checkout = bootstrap_checkout(FRAMEWORK, str(source))
    assert checkout.is_pin and audit_checkout(checkout).is_clean


def test_user_git_configuration_has_no_effect(fake_upstream, monkeypatch):
    hook = fake_upstream.root / "hooks/reference-transaction"
    hook.parent.mkdir()
    hook.write_text("#!/bin/sh\nexit 1\n")
    hook.chmod(0o755)
    (fake_upstream.root / "gitconfig").write_text(
        f"[core]\nautocrlf = true\nhooksPath = {hook.parent}\n[commit]\ngpgSign = true\n"
        f'[user]\nuseConfigOnly = true\n[url "{fake_upstream.origin.as_uri()}"]\ninsteadOf = mirror:upstream\n'
    )
    monkeypatch.setenv("GIT_DIR", str(fake_upstream.origin / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(fake_upstream.origin / ".git/index"))
    assert audit_checkout(bootstrap_checkout(FRAMEWORK, str(fake_upstream.wheel))).is_clean
    assert audit_checkout(bootstrap_checkout(FRAMEWORK, "mirror:upstream")).is_clean
    assert fake_upstream.run_git("status", "--short") == ""


def test_unpinned_commit_must_be_explicit_and_is_recorded(fake_upstream):
    fork = fake_upstream.root / "fork"
    fake_upstream.run_git("clone", "--depth=1", fake_upstream.origin.as_uri(), fork)
    with pytest.raises(TtmeError, match=f"(?s)its HEAD is {fake_upstream.later_commit}.*--commit {FRAMEWORK}=SHA"):
        bootstrap_checkout(FRAMEWORK, str(fork))
    checkout = bootstrap_checkout(FRAMEWORK, str(fork), fake_upstream.later_commit)
    assert (checkout.commit, checkout.is_pin, checkout.source) == (fake_upstream.later_commit, False, str(fork))
    assert (
        ensure_checkout(FRAMEWORK)
        == bootstrap_checkout(FRAMEWORK)
        == bootstrap_checkout(FRAMEWORK, str(fork))
        == checkout
    )
    assert bootstrap_checkout(FRAMEWORK, str(fake_upstream.origin)).is_pin


def test_changed_pin_is_fetched_from_the_recorded_source(fake_upstream):
    ensure_checkout(FRAMEWORK)
    fake_upstream.write_lock(commit=fake_upstream.later_commit, url=fake_upstream.root / "missing")
    assert not find_checkout(FRAMEWORK).is_pin
    checkout = ensure_checkout(FRAMEWORK)
    assert (checkout.commit, checkout.is_pin, audit_checkout(checkout).is_clean) == (
        fake_upstream.later_commit,
        True,
        True,
    )


def test_patch_is_not_applied_to_a_different_blob(fake_upstream):
    other_commit = fake_upstream.commit_files({"pkg/train.py": "a = 1\nb = 2\nc = 3\n"})
    with pytest.raises(TtmeError, match=r"the patches are for pkg/train\.py as blob"):
        bootstrap_checkout(FRAMEWORK, commit=other_commit)
    assert find_checkout(FRAMEWORK) is None


def test_changed_patches_are_reapplied(fake_upstream):
    checkout = ensure_checkout(FRAMEWORK)
    fake_upstream.write_patch("0002-late", "@@ -0,0 +1,1 @@\n+early = 1\n")
    assert audit_checkout(ensure_checkout(FRAMEWORK)).is_clean
    assert get_train_path(checkout).read_text().startswith("early = 1\none = 1\n")
    shutil.rmtree(fake_upstream.data_directory / "patches")
    assert get_train_path(find_checkout(FRAMEWORK)).read_text() == "one = 1\ntwo = 2\nthree = 3\n"


def test_changed_patches_do_not_overwrite_a_user_edit(fake_upstream):
    checkout = ensure_checkout(FRAMEWORK)
    get_train_path(checkout).write_text("user edit\n")
    fake_upstream.write_patch("0002-late", "@@ -0,0 +1,1 @@\n+early = 1\n")
    assert not audit_checkout(ensure_checkout(FRAMEWORK)).is_clean
    assert get_train_path(checkout).read_text() == "user edit\n"


@pytest.mark.parametrize("edit", ["pkg/train.py", "pkg/verify.py", "notes.so", "commit"])
def test_switching_commits_does_not_delete_a_user_edit(fake_upstream, edit):
    checkout = ensure_checkout(FRAMEWORK)
    if edit == "commit":
        fake_upstream.run_git("commit", "--all", "-m", "User edit", cwd=checkout.path)
    else:
        (checkout.path / edit).write_text("user edit\n")
    with pytest.raises(TtmeError, match=rf"contains your edits \({edit}"):
        bootstrap_checkout(FRAMEWORK, commit=fake_upstream.later_commit)
    assert find_checkout(FRAMEWORK) == checkout


def test_unrecognized_checkout_directory_is_preserved(fake_upstream):
    user_file = get_cache_directory() / "checkouts" / FRAMEWORK / "user.py"
    user_file.parent.mkdir(parents=True)
    user_file.touch()
    with pytest.raises(TtmeError, match="Move it away"):
        ensure_checkout(FRAMEWORK)
    assert user_file.exists()


def start_checkout_process(fake_upstream, setup_code=""):
    """Call `ensure_checkout` in a new process, which prints the checkout."""
    code = (
        "import os, pathlib, sys; from ttme.upstream import checkout, lock, worktree\n"
        f"lock.DATA_DIRECTORY = pathlib.Path(sys.argv[1])\n{setup_code}\nprint(checkout.ensure_checkout(sys.argv[2]))"
    )
    argv = [sys.executable, "-c", code, fake_upstream.data_directory, FRAMEWORK]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)


def test_killed_bootstrap_leaves_no_checkout_and_is_cleaned_up(fake_upstream):
    with start_checkout_process(fake_upstream, "worktree.apply_series = lambda *_: os._exit(9)") as process:
        assert (process.wait(), find_checkout(FRAMEWORK)) == (9, None)
    assert audit_checkout(ensure_checkout(FRAMEWORK)).is_clean
    assert not list(get_cache_directory().glob("checkouts/*partial*"))


def test_concurrent_processes_share_one_checkout(fake_upstream):
    processes = [start_checkout_process(fake_upstream) for _ in range(4)]
    outputs = {process.communicate()[0].strip() for process in processes}
    assert outputs == {str(checkout := find_checkout(FRAMEWORK))}
    assert audit_checkout(checkout).is_clean


def test_release_is_downloaded_with_pip_without_cloning(fake_upstream):
    checkout = ensure_checkout(FRAMEWORK, should_allow_release=True)
    assert (checkout.kind, checkout.commit, checkout.is_pin) == ("release", fake_upstream.pinned_commit, True)
    assert get_train_path(checkout).read_text() == fake_upstream.patched_text
    assert (find_checkout(FRAMEWORK), find_checkout(FRAMEWORK, should_allow_release=True)) == (None, checkout)
    assert audit_checkout(checkout).is_clean


@pytest.mark.parametrize(("field", "message"), [("sha256", "its SHA-256 is"), ("tree", "contains the git tree")])
def test_wheel_that_does_not_match_the_lock_is_rejected(fake_upstream, field, message):
    fake_upstream.write_lock(**{field: "0" * 40})
    with pytest.raises(TtmeError, match=message):
        bootstrap_checkout(FRAMEWORK, str(fake_upstream.wheel))
    assert find_checkout(FRAMEWORK, should_allow_release=True) is None


def test_failed_pip_download_suggests_the_source_option(fake_upstream):
    fake_upstream.wheel.unlink()
    with pytest.raises(TtmeError, match=r"(?s)No matching distribution.*--source"):
        ensure_checkout(FRAMEWORK, should_allow_release=True)


def test_credentials_are_not_stored(fake_upstream):
    url = "https://me:s3cret@127.0.0.1/upstream"
    (fake_upstream.root / "gitconfig").write_text(f'[url "{fake_upstream.origin.as_uri()}"]\ninsteadOf = {url}\n')
    assert bootstrap_checkout(FRAMEWORK, url).source == "https://127.0.0.1/upstream"
    assert not [path for path in get_cache_directory().rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


@pytest.mark.parametrize(("login", "query"), [("", ""), ("me:s3cret@", ""), ("s3cret@", ""), ("", "?k=s3cret")])
def test_authentication_failure_neither_prompts_nor_prints_secrets(fake_upstream, monkeypatch, login, query):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "http")

    class UnauthorizedHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="git"')
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), UnauthorizedHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with pytest.raises(TtmeError, match=r"(?s)(prompts disabled|Authentication failed).*--source") as error_info:
            bootstrap_checkout(FRAMEWORK, f"http://{login}127.0.0.1:{server.server_port}/upstream{query}")
        server.shutdown()
    assert "s3cret" not in str(error_info.value)


def test_unresponsive_server_times_out(fake_upstream, monkeypatch):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "http")
    monkeypatch.setattr(sources, "CONNECT_TIMEOUT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(TtmeError, match="no response within"):
        bootstrap_checkout(FRAMEWORK, f"http://127.0.0.1:{server.getsockname()[1]}/upstream")


def test_unwritable_cache_error_suggests_ttme_home(fake_upstream):
    get_cache_directory().touch()
    with pytest.raises(TtmeError, match="TTME_HOME"):
        ensure_checkout(FRAMEWORK)


def test_unknown_framework_error_suggests_the_closest_name(fake_upstream):
    with pytest.raises(UsageError, match="Did you mean tttdiscover"):
        ensure_checkout("TTT-Discover")
