import pytest

from ttme.exceptions import UsageError
from ttme.execution.cluster.driver import RayDriver
from ttme.execution.cluster.executor import RayExecutor
from ttme.execution.types import Limits


@pytest.mark.parametrize("address", ["local", "auto", "", "head", "ray://head:10001", "head:99999"])
def test_address_must_be_host_and_port(address, monkeypatch):
    monkeypatch.setattr(RayDriver, "_maintain_connection", lambda _: None)  # no connection even if validation fails
    with pytest.raises(UsageError, match="HOST:PORT"):
        RayExecutor(address, Limits(), "auto", outage_seconds=1)
