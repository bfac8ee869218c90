"""Ctrl-C at the worst moments. Each case is a process, because it takes the signal handlers."""

import subprocess
import sys

import pytest

SCRIPT = """
import signal, time
from usp_ros.runtime.interrupts import held_back, interruptible

def press():
    signal.raise_signal(signal.{name})

def converted():
    try:
        press()
    except KeyboardInterrupt:
        pass
    raise RuntimeError("as pybind11 reports a failed call into Python")

def dropped():
    type("Finalised", (), dict(__del__=lambda _: press()))()
    time.sleep(600)

def while_handling_another_error():
    try:
        raise OSError
    except OSError:
        press()
        time.sleep(600)

def repeated():
    try:
        press()
    finally:
        press()
        time.sleep(0.5)
        print("cleaned up")

def held():
    with held_back():
        press()
        time.sleep(0.5)
        print("finished")
    print("went on")

try:
    with interruptible():
        {case}()
except KeyboardInterrupt:
    press()
    time.sleep(0.3)
    print("interrupted")
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize(
    ("case", "before"),
    [
        ("converted", []),
        ("dropped", []),
        ("while_handling_another_error", []),
        ("repeated", ["cleaned up"]),
        ("held", ["finished"]),
    ],
)
def test_a_signal_ends_a_command_once(name, case, before):
    script = SCRIPT.format(name=name, case=case)
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert ended.returncode == 0 and ended.stdout.splitlines() == [*before, "interrupted"], ended.stderr
