"""A fake `vllm serve` that serves scripted replies. It also starts a daemon process, to test process cleanup."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support.server import ScriptedServer

_, _, model, *options = sys.argv
if os.environ.get("FAKE_VLLM_FAILS"):
    sys.exit("CUDA out of memory")
daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"], start_new_session=True)
gpus = os.environ["CUDA_VISIBLE_DEVICES"]
port = int(options[options.index("--port") + 1])
with ScriptedServer(Path(model), api_key=os.environ["VLLM_API_KEY"], port=port) as server:
    server.get_delay_seconds = lambda: float(os.environ.get("FAKE_VLLM_DELAY", 0))
    with Path(os.environ["FAKE_VLLM_LOG"]).open("a") as log:
        print(json.dumps({"pids": [os.getpid(), daemon.pid], "options": options, "gpus": gpus}), file=log)
    time.sleep(300)
