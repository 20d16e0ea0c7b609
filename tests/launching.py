"""Starting processes through the Accelerate configs that we ship."""

import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
# `accelerate launch`, without the quarter of its time that goes to collecting garbage.
_LAUNCH = "import gc; gc.disable(); from accelerate.commands.launch import main; gc.freeze(); main()"


def launch(config, module, *arguments, on_gpu=False):
    """Run a module on two processes, or on one for `single_device`, and require that it succeeds."""
    with tempfile.TemporaryDirectory() as home:
        launchers = try_launching(config, module, arguments, Path(home), on_gpu)
    assert not any(launcher.returncode for launcher in launchers), "\n".join(x.stderr[-12000:] for x in launchers)
    return launchers[0]


def try_launching(config, module, arguments, home, on_gpu=False):
    """Return each finished launcher. `multi_node` has two on loopback, working in `home/node-0` and `home/node-1`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    if not on_gpu:
        environment |= {
            "CUDA_VISIBLE_DEVICES": "",
            "DS_ACCELERATOR": "cpu",
            "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
        }
    flags = ["--config_file", ROOT / f"accelerate_configs/{config}.yaml"]
    if config != "single_device":
        flags += ["--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", port]

    def start(folder, *own_flags):
        folder.mkdir(exist_ok=True)
        command = [sys.executable, "-c", _LAUNCH, *flags, *own_flags, "-m", module, *arguments]
        return subprocess.run(
            list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True, timeout=400
        )

    if config != "multi_node":
        return [start(ROOT)]
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: start(home / f"node-{rank}", "--machine_rank", rank), range(2)))
