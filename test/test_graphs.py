"""What can be known of the CUDA path without a GPU. test_cuda.py runs the real thing."""

import gc
import sys
import threading
import weakref
from unittest.mock import MagicMock

import pytest
import torch
from helpers import drive, learned, same
from torch._subclasses.fake_tensor import FakeTensorMode

from usp_ros.adapt.adapter import Adapter
from usp_ros.adapt.learned import copy_pairs
from usp_ros.adapt.prediction import Batch, Sample
from usp_ros.model import graphs as module
from usp_ros.model.graphs import Graphs
from usp_ros.model.masks import entropy
from usp_ros.model.network import Network
from usp_ros.settings import Settings


def faithful(function, inputs):
    return function


def stale(function, inputs):
    """As an empty graph: the work was done during the capture, and a replay does none."""
    outputs = function(*inputs)
    return lambda *_: outputs


def failing(function, inputs):
    function(*inputs)
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("capture", "logged"), [(faithful, ""), (stale, "differs"), (failing, "not permitted")])
def test_checking_a_capture_leaves_learning_as_it_was(make_adapter, fog, caplog, capture, logged):
    plain, checked = make_adapter(), make_adapter()
    checked.graphs.capture = capture
    for adapter in (plain, checked):
        drive(adapter, fog[:3])
    assert same(learned(plain), learned(checked))
    assert bool(checked.graphs.captured) == (not logged) and logged in caplog.text


def test_a_changing_size_gets_a_bounded_number_of_graphs():
    graphs = Graphs("test", faithful)
    sums = [graphs.run("key", lambda x: (x.sum(),), torch.ones(size))[0] for size in range(1, 30)]
    assert sums == list(range(1, 30)) and len(graphs.captured) == 8


def test_nothing_is_replayed_or_collected_while_another_thread_captures():
    replaying, seen = Graphs("replaying", lambda function, _: lambda x: (seen.append("replay"), function(x))[1]), []

    def run():
        replaying.run("key", lambda x: (x + 1,), torch.ones(1))

    def capture(function, inputs):
        other = threading.Thread(target=run)
        other.start()
        other.join()
        seen.append(gc.isenabled())
        return function

    run()
    seen.clear()
    Graphs("capturing", capture).run("key", lambda x: (x,), torch.ones(1))
    run()
    assert seen == [False, "replay"] and gc.isenabled()


def test_a_capture_is_on_its_inputs_gpu_and_a_failed_one_gives_the_stream_back(monkeypatch):
    cuda, buffer = MagicMock(), MagicMock(device=torch.device("cuda:1"))
    cuda.graph.return_value.__exit__.side_effect = RuntimeError("capture invalidated")
    monkeypatch.setattr(torch, "cuda", cuda)
    with pytest.raises(RuntimeError, match="invalidated"):
        module.cuda_graph(lambda x: (x,), [buffer])
    assert [call.call_args.args for call in (cuda.device, cuda.Stream, cuda.current_stream)] == [(buffer.device,)] * 3
    cuda.stream.assert_called_once_with(cuda.current_stream.return_value)
    cuda.stream.return_value.__exit__.assert_called_once()


def test_an_adapter_and_its_graphs_go_without_the_collector(make_adapter, fog):
    adapter = make_adapter()
    drive(adapter, fog[:2])
    gc.disable()
    try:
        held = weakref.ref(adapter.graphs)
        del adapter
        assert held() is None
    finally:
        gc.enable()


def test_copies_are_fused_only_within_one_dtype(monkeypatch):
    calls, fused = [], torch._foreach_copy_
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *lists: calls.append(lists[0]) or fused(*lists))
    targets = [torch.zeros(3, dtype=dtype) for dtype in (torch.bfloat16, torch.float32, torch.float16) * 10]
    copy_pairs((target, torch.full((3,), float(index))) for index, target in enumerate(targets))
    assert [target[0] for target in targets] == list(range(30))
    assert [len({target.dtype for target in call}) for call in calls] == [1, 1, 1]


@pytest.mark.parametrize(("precision", "learn"), [("bf16", "light"), ("fp32", "all")])
def test_predict_and_a_step_keep_to_their_device_and_never_wait_for_it(network, precision, learn, monkeypatch):
    """Fake tensors raise on two devices in one operation, and on any value that the host asks for."""
    optimiser = sys.modules["torch.optim.optimizer"]
    monkeypatch.setattr(optimiser, "_get_fused_kernels_supported_devices", lambda: ["meta"])
    # Fused Adam has no fake form. Its arguments still have to be on one device.
    monkeypatch.setattr(
        torch, "_fused_adam_", lambda weights, gradients, *_, lr, **__: torch._foreach_mul(gradients, lr)
    )
    adapter = Adapter(Network(network.checkpoint, "meta", precision), Settings(learn=learn))
    with FakeTensorMode(allow_non_fake_inputs=True):
        image, hint = torch.empty(1, 3, 64, 96, device="meta"), adapter.cameras["camera"].hint
        looks = torch.empty(1, 7, device="meta")
        with torch.no_grad():
            logits = adapter.method.predict(Batch(image, ["camera"], hint, looks)).logits
        loss = adapter.method.learn(Sample("camera", image, logits, hint, image[:, :1], looks[0], 0), None).loss
        adapter.trainer.stage()
        adapter.trainer.publish()
        assert {result.device.type for result in (loss, entropy(logits), adapter.guards["camera"].drift())} == {"meta"}
        for wrong in (lambda: float(loss), lambda: image + torch.ones(96)):
            with pytest.raises(RuntimeError):
                wrong()
