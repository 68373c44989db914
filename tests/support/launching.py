"""Two real processes on loopback, started as a user would start them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def launch_command(config, *program, processes=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        ROOT / f"recipes/launch/{config}.yaml",
    ]
    options = ["--num_processes", processes, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    return [str(word) for word in [*launcher, *options, *program]]


def environment(gpu=False):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # DeepSpeed calls ninja
    cpu = {} if gpu else {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return os.environ | cpu | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": path, "PATH": programs}


def launch(config, *program, timeout=420, processes=2, gpu=False):
    """Fails, with the output, if the processes fail or hang."""
    command = launch_command(config, *program, processes=processes)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment(gpu), **pipes) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            process.terminate()  # the launcher ends its workers
            raise AssertionError(f"No end after {timeout} s:\n{process.communicate()[0][-6000:]}") from None
    failure = output.find("Traceback")
    assert process.returncode == 0, output[max(failure, 0) :][:8000]
    return output
