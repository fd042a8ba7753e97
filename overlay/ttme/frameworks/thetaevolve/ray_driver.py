"""Runs the script in `sys.argv[1]` on a new Ray instance with no dashboard, never on an existing cluster."""

import runpy
import sys
from tempfile import TemporaryDirectory

import ray

if __name__ == "__main__":
    # Ray's socket paths must stay short.
    with (
        TemporaryDirectory(dir="/tmp", prefix="ray-", ignore_cleanup_errors=True) as socket_directory,
        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=socket_directory),
    ):
        sys.argv = sys.argv[1:]
        runpy.run_path(sys.argv[0], run_name="__main__")
