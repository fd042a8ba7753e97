"""A real SkyRL server on the CPU, from the environment in TTME_SKYRL_ENVIRONMENT. Start it only on loopback."""

import json
import os
import shutil
import socket
import time
from contextlib import asynccontextmanager, contextmanager

from ttme.training.credentials import TinkerConnection
from ttme.training.remote import TinkerTrainer
from ttme.training.server_monitor import ServerMonitor
from ttme.utils.processes import supervise_process

ENVIRONMENT_VARIABLE = "TTME_SKYRL_ENVIRONMENT"


@contextmanager
def start_skyrl(model_directory, work_directory, **backend_config):
    """Yield the server's URL and its supervising process. A later start in `work_directory` keeps the checkpoints."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    config = {"max_lora_adapters": 4, "train_micro_batch_size": 1, "shard_attention_heads": False} | backend_config
    options = {
        "--host": "127.0.0.1",
        "--port": port,
        "--backend": "jax",
        "--base-model": model_directory,
        "--database-url": f"sqlite:///{work_directory / 'skyrl.db'}",
        "--checkpoints-base": work_directory / "skyrl-checkpoints",
        "--backend-config": json.dumps(config),
    }
    assert shutil.which("uv"), "SkyRL starts its engine through uv"
    command = ["uv", "run", "--no-project", "--active", "-m", "skyrl.tinker.api"]
    command += [str(argument) for option in options.items() for argument in option]
    environment = {"VIRTUAL_ENV": os.environ[ENVIRONMENT_VARIABLE], "JAX_PLATFORMS": "cpu", "PYTHONPATH": ""}
    environment |= {"UV_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "TINKER_TELEMETRY": "0"}
    log_path = work_directory / "skyrl.log"
    with supervise_process(command, log_path, environment, cwd=work_directory) as process:
        while not is_listening(port):
            assert process.poll() is None, log_path.read_text()[-3000:]
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}", process


@asynccontextmanager
async def connect_trainer(url, model_directory, checkpoint_path=None):
    os.environ["TINKER_TELEMETRY"] = "0"
    connection = TinkerConnection.from_url(url)
    monitor = ServerMonitor(connection, outage_seconds=600, idle_timeout=600)
    trainer = TinkerTrainer(connection, monitor, model=str(model_directory), context_window=4096, seed=0)
    try:
        await trainer.connect_to_server()
        await trainer.initialize_adapter(checkpoint_path, None)
        yield trainer
    finally:
        await trainer.close()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
