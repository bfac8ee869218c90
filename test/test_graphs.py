"""The check around CUDA graphs, with captures that run on a CPU. test_cuda.py has the real ones."""

import pytest
import torch
from helpers import drive, same

from usp_ros.model.graphs import Graphs


def faithful(function, inputs):
    return function


def stale(function, inputs):
    outputs = function(*inputs)
    return lambda *_: tuple(2 * output for output in outputs)


def failing(function, inputs):
    function(*inputs)
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("capture", "logged"), [(faithful, ""), (stale, "differs"), (failing, "not permitted")])
def test_checking_a_capture_leaves_learning_as_it_was(make_adapter, fog, caplog, capture, logged):
    plain, checked = make_adapter(), make_adapter()
    checked.graphs.capture = capture
    for adapter in (plain, checked):
        drive(adapter, fog[:3])
    assert same(plain.method.tensors(), checked.method.tensors())
    assert bool(checked.graphs.captured) == (not logged) and logged in caplog.text


def test_a_changing_size_gets_a_bounded_number_of_graphs():
    graphs = Graphs("test", faithful)
    sums = [graphs.run("key", lambda x: (x.sum(),), torch.ones(size))[0] for size in range(1, 30)]
    assert sums == list(range(1, 30)) and len(graphs.captured) == 8
