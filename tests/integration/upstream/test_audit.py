import os
import shutil

import pytest

from ttme.exceptions import TtmeError
from ttme.upstream.audit import audit_checkout
from ttme.upstream.checkout import bootstrap_checkout, ensure_checkout


@pytest.fixture
def checkout(fake_upstream):
    return ensure_checkout("tttdiscover")


def test_new_checkout_is_clean_and_report_lists_its_files(fake_upstream, checkout):
    report = audit_checkout(checkout).to_json()
    assert (report["clean"], report["problems"], report["commit"]) == (True, [], fake_upstream.pinned_commit)
    assert (report["identical_files"], report["patched"]) == (8, {"pkg/train.py": True})
    assert report["controlled"]["verifiers"] == {"examples/tâche 1.py": True, "pkg/verify.py": True}
    assert [(patch["added_lines"], len(patch["sha256"])) for patch in report["patches"]] == [(2, 64), (1, 64)]


@pytest.mark.parametrize("kind", ["clone", "release"])
@pytest.mark.parametrize("name", ["pkg/verify.py", "pkg/train.py"])
def test_changed_byte_is_detected_despite_assume_unchanged(fake_upstream, kind, name):
    checkout = bootstrap_checkout("tttdiscover", str(fake_upstream.wheel) if kind == "release" else None)
    path = checkout.path / name
    fake_upstream.run_git("update-index", "--assume-unchanged", name, cwd=checkout.path)
    original_stat, data = path.stat(), path.read_bytes()
    path.write_bytes(bytes([data[0] ^ 1]) + data[1:])
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    result = audit_checkout(checkout)
    assert len(result.problems) == 1 and result.problems[0].startswith(f"{name} differs")
    assert result.controlled_files["verifiers"]["pkg/verify.py"] == (name != "pkg/verify.py")


def test_committed_edit_is_detected(fake_upstream, checkout):
    (checkout.path / "pkg/verify.py").write_text("valid = False\n")
    fake_upstream.run_git("commit", "--all", "-m", "User edit", cwd=checkout.path)
    fake_upstream.run_git("replace", fake_upstream.pinned_commit, "HEAD", cwd=checkout.path)
    assert audit_checkout(checkout).problems == ("pkg/verify.py differs from the commit",)


def test_corrupt_object_store_does_not_hide_an_edit(fake_upstream):
    checkout = bootstrap_checkout("tttdiscover", str(fake_upstream.wheel))
    (checkout.path / "pkg/verify.py").write_text("valid = False\n")
    fake_upstream.run_git("commit", "--all", "-m", "User edit", cwd=checkout.path)
    original_object, edited_object = (
        checkout.path / ".git/objects" / tree_id[:2] / tree_id[2:]
        for tree_id in fake_upstream.run_git("rev-parse", "HEAD~:pkg", "HEAD:pkg", cwd=checkout.path).split()
    )
    original_object.unlink()
    shutil.copy(edited_object, original_object)
    assert "damaged" in audit_checkout(checkout).problems[0]


@pytest.mark.parametrize(
    "module_path",
    [
        "pkg/verify/__init__.py",
        "pkg/verify.cpython-311-x86_64-linux-gnu.so",
        "pkg/extra.pyc",
        "sitecustomize.py",
        "numpy.py",
        "vendor/extra.py",
    ],
)
def test_untracked_module_fails_even_if_git_ignores_it(checkout, module_path):
    (checkout.path / module_path).parent.mkdir(exist_ok=True)
    (checkout.path / module_path).touch()
    assert audit_checkout(checkout).problems == (f"{module_path} is not in the commit, and Python could import it",)


def test_symlinks_and_missing_files_fail(fake_upstream, checkout):
    (checkout.path / "numpy").symlink_to(fake_upstream.origin / "pkg")
    (checkout.path / "pkg/sampler.py").unlink()
    (checkout.path / "pkg/verify.py").unlink()
    (checkout.path / "pkg/verify.py").symlink_to(fake_upstream.origin / "pkg/verify.py")
    assert [problem.split()[:3] for problem in audit_checkout(checkout).problems] == [
        ["pkg/verify.py", "differs", "from"],
        ["pkg/sampler.py", "is", "missing"],
        ["numpy", "is", "not"],
    ]


def test_bytecode_caches_and_untracked_text_files_pass(checkout):
    (checkout.path / "pkg/__pycache__").mkdir()
    (checkout.path / "pkg/__pycache__/train.cpython-311.pyc").touch()
    (checkout.path / "notes.txt").touch()
    result = audit_checkout(checkout)
    assert (result.is_clean, result.untracked_files) == (True, ("notes.txt",))


def test_damaged_repository_is_reported_as_a_problem(checkout):
    shutil.rmtree(checkout.path / ".git/objects/pack")
    assert "damaged" in audit_checkout(checkout).problems[0]


@pytest.mark.parametrize(
    ("hunks", "problem"),
    [
        ("@@ -1,1 +1,1 @@\n-one = 1\n+one = 2\n", "removes lines"),
        ("@@ -1,1 +1,2 @@\n one = 1\n+x = 1\n", "as context"),
        ("@@ -1,0 +2,1 @@ def train():\n+x = 1\n", "as context"),
        ("@@ -1,0 +3,1 @@\n+x = 1\n", "inconsistent line numbers"),
        ("@@ -1,0 +2,1 @@\n+x = 1\n+y = 2\n", "no hunk header counts"),
        ("@@ -1,0 +2,2 @@\n+x = 1\n", "does not parse"),
        ("@@ -90,0 +91,1 @@\n+x = 1\n", "past the end"),
        ("@@ -1,0 +2,23 @@\n" + "+x = 1\n" * 23, "add 26 lines"),
    ],
)
def test_invalid_patch_fails_the_audit_and_is_not_applied(fake_upstream, checkout, hunks, problem):
    fake_upstream.write_patch("0003-bad", hunks)
    assert problem in audit_checkout(checkout).problems[0]
    with pytest.raises(TtmeError, match=problem):
        ensure_checkout("tttdiscover")
    assert (checkout.path / "pkg/train.py").read_text() == fake_upstream.patched_text


def test_patch_requires_a_purpose_and_a_locked_blob(fake_upstream, checkout):
    fake_upstream.write_patch(
        "0003-bad", "@@ -1,0 +2,1 @@\n+x = 1\n", header="--- a/pkg/verify.py\n+++ b/pkg/verify.py\n"
    )
    purpose_problem, blob_problem = audit_checkout(checkout).problems
    assert "Purpose" in purpose_problem and "no blob id" in blob_problem
