"""The environment variables and the checkpoint cleanup of ThetaEvolve's RL arms."""

from types import SimpleNamespace

from ttme.frameworks.thetaevolve.training import _build_environment, delete_old_checkpoints


def test_only_checkpoints_before_latest_complete_one_are_deleted(tmp_path):
    for step in (4, 9, 14):
        (tmp_path / f"iter_{step:07}").mkdir()
    delete_old_checkpoints(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("9\n")
    delete_old_checkpoints(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("iter_*")) == ["iter_0000009", "iter_0000014"]


def test_environment_overrides_home_and_keeps_credential_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("RAY_AUTH_TOKEN_PATH", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").touch()
    directories = dict.fromkeys(("upstream_directory", "checkout", "run_directory"), tmp_path)
    environment = _build_environment(SimpleNamespace(**directories, settings=SimpleNamespace(megatron=None)))
    assert environment["HOME"] == f"{tmp_path}/home"
    assert environment["RAY_AUTH_TOKEN_PATH"] == f"{tmp_path}/.ray/auth_token"
    assert "NETRC" not in environment
