"""Handing the cores from one thread's torch work to another's.

Each thread that calls torch keeps a team of OpenMP threads. Once the teams outnumber the cores, even idle ones, GNU's
runtime sleeps between operations instead of spinning, and a small model's pass takes a quarter longer.
"""

import ctypes

import torch

_SOFT_PAUSE = 1
# Through torch's own library, to reach the runtime that it was built with. It came with OpenMP 5.
_pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def release_team() -> None:
    """End the calling thread's team. Its next operation starts a new one."""
    if _pause:
        _pause(_SOFT_PAUSE)
