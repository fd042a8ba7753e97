"""The environment variables that make the toolchains in `sandbox_paths` usable in a job, whose HOME is temporary."""

from collections.abc import Iterable
from pathlib import Path

_CARGO_VARIABLES = {
    "CARGO_NET_OFFLINE": "true",
    "CARGO_CARGO_NEW_VCS": "none",  # under Landlock, `cargo new` fails if /etc/gitconfig exists but is unreadable
}


def build_toolchain_variables(sandbox_paths: Iterable[str], search_path: str) -> dict[str, str]:
    """Return PATH, which is `search_path` with the toolchains' `bin` directories, and rustup's and Cargo's variables.

    The first entry of `search_path`, the directory of the programs' Python, keeps its precedence.
    """
    variables: dict[str, str] = {}
    bin_directories = []
    for path in map(Path, sandbox_paths):
        bin_directory = path if path.name == "bin" else path / "bin"
        if bin_directory.is_dir():
            bin_directories.append(str(bin_directory))
        if (path / "toolchains").is_dir() and (path / "settings.toml").is_file():
            variables |= _CARGO_VARIABLES | {"RUSTUP_HOME": str(path), "RUSTUP_AUTO_INSTALL": "0"}
        registry = path if path.name == "registry" else path / "registry"
        if path.name == ".cargo" or (registry / "index").is_dir():
            variables |= _CARGO_VARIABLES | {"CARGO_HOME": str(registry.parent)}
    python_directory, *system_directories = search_path.split(":")
    return variables | {"PATH": ":".join([python_directory, *bin_directories, *system_directories])}
