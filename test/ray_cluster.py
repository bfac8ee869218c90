"""For test_ray.py, inside its namespace: run a usp command on a local Ray, or on two nodes of which one is killed."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time

import psutil
from helpers import USP

_SET_FLAGS, _UP = 0x8914, 1

assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == []
fcntl.ioctl(socket.socket(), _SET_FLAGS, struct.pack("16sH14x", b"lo", _UP))
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": (scratch := tempfile.TemporaryDirectory(dir="/tmp")).name}
kind, *words = sys.argv[1:]
if kind == "local":
    sys.exit(subprocess.run([*USP, *words, "--ray", "local"], check=False).returncode)

from ray.cluster_utils import Cluster  # noqa: E402

each = {"num_cpus": 1, "object_store_memory": 10**8, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=each)
doomed = cluster.add_node(**each)
raylet = psutil.Process(doomed.all_processes["raylet"][0].process.pid)
command = subprocess.Popen([*USP, *words, "--ray", cluster.address])


def busy():
    try:
        return [child for child in raylet.children() if child.cmdline()[:1] == ["ray::_run"]]
    except psutil.Error:
        return []


while command.poll() is None and not (workers := busy()):
    time.sleep(0.02)
if command.poll() is None:
    for process in (raylet, *workers):
        process.kill()
    print("killed a node in the middle of a drive", flush=True)
status = command.wait()
cluster.shutdown()
sys.exit(status)
