import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import copy_of, drive, predict, same
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import SegformerForSemanticSegmentation

from usp_ros.adapt import state
from usp_ros.adapt.adapter import Adapter
from usp_ros.errors import StateError
from usp_ros.model.checkpoint import load_checkpoint
from usp_ros.model.network import Network
from usp_ros.runtime.saving import state_path
from usp_ros.settings import Settings

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def saved(make_adapter, network, fog, tmp_path):
    adapter, path = make_adapter(), tmp_path / "state.safetensors"
    drive(adapter, fog[:3])
    state.write(state.capture(adapter), network.checkpoint, path)
    return adapter, path


def rewrite(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(copy_of(load_file(path)), path, metadata | changes)


def test_a_version_1_file_opens_whole(fog):
    checkpoint = load_checkpoint(str(STORED / "model"))
    adapter = Adapter(Network(checkpoint, "cpu"), Settings())
    state.restore(adapter, state.read(STORED / "state_v1.safetensors", checkpoint))
    assert same(state.capture(adapter).tensors, load_file(STORED / "state_v1.safetensors"))
    assert (adapter.trainer.steps, adapter.guard.record.age, adapter.cameras["camera"].history.learned) == (3, 3, 3)
    assert predict(adapter, fog[3]).prompt.any()
    drive(adapter, fog[3:4])
    assert adapter.trainer.steps == 4


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"\x01\x02\x03\x04"), "checksum"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: rewrite(path, values="{}"), "checksum"),
        (lambda path: rewrite(path, version="2"), "newer format 2"),
        (lambda path: rewrite(path, source="0"), "another model"),
        (lambda path: rewrite(path, format="pt"), "not a saved usp_ros state"),
        (lambda path: path.unlink(), "no saved state"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(saved, network, spoil, reason):
    spoil(saved[1])
    with pytest.raises(StateError, match=reason):
        state.read(saved[1], network.checkpoint)


@pytest.mark.parametrize("chosen", [{"method": "tent"}, {"prompt": "S"}, {"cameras": ("left",)}], ids=str)
def test_a_state_for_other_settings_changes_nothing(saved, make_adapter, network, chosen):
    adapter = make_adapter(**chosen)
    before = copy_of(state.capture(adapter).tensors)
    with pytest.raises(StateError, match=f"saved with {next(iter(chosen))}"):
        state.restore(adapter, state.read(saved[1], network.checkpoint))
    assert same(before, state.capture(adapter).tensors)


def test_a_full_disk_leaves_the_previous_file(saved, network, fog):
    adapter, path = saved
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    drive(adapter, fog[3:4])
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(StateError, match="as it was"):
            state.write(state.capture(adapter), network.checkpoint, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_kill_while_writing_leaves_the_previous_file(tmp_path):
    (tmp_path / "state").write_text("whole")
    script = """
import os, pathlib
from usp_ros.files import staged
with staged(pathlib.Path("state"), replace=True) as draft:
    draft.write_text("half")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    assert (tmp_path / "state").read_text() == "whole"


def test_names_cannot_leave_the_state_folder(tmp_path):
    (tmp_path / "link.safetensors").symlink_to(tmp_path.parent / "elsewhere")
    assert state_path(tmp_path, "fog.safetensors") == tmp_path / "fog.safetensors"
    for name in ("../up", "/absolute", "link"):
        with pytest.raises(StateError, match="outside the state folder"):
            state_path(tmp_path, name)


def test_export_is_the_student_as_transformers_loads_it(saved, usp, tmp_path):
    adapter, path = saved
    usp("export", path, "student", "--model", "demo")
    exported = adapter.network.architecture.tensors(
        SegformerForSemanticSegmentation.from_pretrained(tmp_path / "student")
    )
    assert all(torch.equal(exported[name], tensor) for name, tensor in adapter.trainer.student.network.items())
