import shutil
import tracemalloc

import numpy as np
import pytest
from helpers import save
from PIL import Image

from usp_ros.bench.evaluate import check_data
from usp_ros.data.sources import open_dataset
from usp_ros.data.video import video_writer
from usp_ros.errors import DataError


def picture(value):
    return np.full((8, 12, 3), value)


def label(value):
    return np.full((8, 12), value)


def contents(root, **options):
    """Each condition's frames, as the value of their first pixel and of their label's."""
    with open_dataset(root, **options) as dataset:
        return [
            (drive.condition, [(f.image[0, 0, 0], None if f.label is None else f.label[0, 0]) for f in drive.frames()])
            for drive in dataset.drives
        ]


def test_acdc_in_the_papers_order_without_its_clear_twins(tmp_path):
    for value, place in enumerate(
        ["snow/train/B/B_frame_000001", "fog/train/B/B_frame_000002", "fog/train/A/A_frame_000010"]
    ):
        save(tmp_path / f"rgb_anon/{place}_rgb_anon.png", picture(value))
        save(tmp_path / f"gt/{place}_gt_labelTrainIds.png", label(value))
        save(tmp_path / f"gt/{place}_gt_labelIds.png", label(26))
    save(tmp_path / "rgb_anon/fog/train_ref/A/A_frame_000010_rgb_ref_anon.png", picture(99))
    save(tmp_path / "rgb_anon/fog/val/C/C_frame_000001_rgb_anon.png", picture(7))
    save(tmp_path / "gt/fog/val/C/C_frame_000001_gt_labelIds.png", label(26))
    (tmp_path / "rgb_anon/fog/train/A/._A_frame_000010_rgb_anon.png").write_text("from a Mac")
    assert contents(tmp_path) == [("fog", [(2, 2), (1, 1)]), ("snow", [(0, 0)])]
    assert contents(tmp_path, split="val") == [("fog", [(7, 13)])]
    with pytest.raises(DataError, match="no split 'test'; it has: train, train_ref, val"):
        contents(tmp_path, split="test")


def test_dark_zurich(tmp_path):
    save(tmp_path / "rgb_anon/val/night/G/G_frame_000321_rgb_anon.png", picture(1))
    save(tmp_path / "rgb_anon/val_ref/day/G_ref/G_frame_000321_ref_rgb_anon.png", picture(2))
    save(tmp_path / "gt/val/night/G/G_frame_000321_gt_labelTrainIds.png", label(5))
    assert contents(tmp_path) == [("night", [(1, 5)])]


def test_cityscapes_takes_the_lightest_fog_and_rain(tmp_path):
    scene = "val/bonn/bonn_000000_000019"
    save(tmp_path / f"gtFine/{scene}_gtFine_labelIds.png", label(23))
    save(tmp_path / f"leftImg8bit/{scene}_leftImg8bit.png", picture(0))
    for value, beta in enumerate(["0.005", "0.01", "0.02"], 1):
        save(tmp_path / f"leftImg8bit_foggy/{scene}_leftImg8bit_foggy_beta_{beta}.png", picture(value))
    for value, (alpha, pattern) in enumerate([(0.01, 2), (0.01, 10), (0.03, 1)], 4):
        name = f"leftImg8bit_rain_alpha_{alpha}_beta_0.005_dropsize_0.01_pattern_{pattern}"
        save(tmp_path / f"leftImg8bit_rain/{scene}_{name}.png", picture(value))
    assert contents(tmp_path) == [("clear", [(0, 10)]), ("foggy", [(1, 10)]), ("rainy", [(4, 10)])]


@pytest.mark.parametrize("names", [["f1", "f2", "f10"], ["9.9", "10.25", "10.5"]])
@pytest.mark.parametrize(("frames", "labels"), [("{}.BMP", "{}.png"), ("images/{}.png", "labels/{}.png")])
def test_a_folder_goes_in_frame_order(tmp_path, names, frames, labels):
    for value, name in enumerate(names):
        save(tmp_path / frames.format(name), picture(value))
        save(tmp_path / labels.format(name), label(7 + value))
    (tmp_path / "Thumbs.db").write_text("from Windows")
    assert contents(tmp_path)[0][1] == [(0, 7), (1, 8), (2, 9)]
    assert contents(tmp_path, label_ids=True)[0][1] == [(0, 0), (1, 1), (2, 255)]


def test_a_palette_label_gives_its_indices(tmp_path):
    save(tmp_path / "0.jpg", picture(0))
    indexed = Image.fromarray(label(3).astype(np.uint8))
    indexed.putpalette(list(range(255, 0, -1)))
    indexed.save(tmp_path / "0.png")
    assert contents(tmp_path)[0][1] == [(0, 3)]


@pytest.mark.parametrize(
    ("pattern", "spoil", "reason"),
    [
        ("gt/night/**/*3_gt*", lambda path: save(path, label(0)), "is 12x8, but its frame is 320x192"),
        ("rgb_anon/night/**/*3_rgb*", lambda path: path.write_bytes(path.read_bytes()[:999]), "cannot be read"),
        ("rgb_anon/night/**/*3_rgb*", lambda path: path.write_text("<html>"), "not an image"),
    ],
)
def test_a_bad_file_is_named_before_the_run(acdc, tmp_path, pattern, spoil, reason):
    (path,) = shutil.copytree(acdc, tmp_path / "acdc").glob(pattern)
    spoil(path)
    with open_dataset(tmp_path / "acdc") as dataset, pytest.raises(DataError, match=reason) as error:
        check_data(dataset)
    assert str(path) in str(error.value)


def test_a_wrong_root_says_what_was_expected(acdc):
    with pytest.raises(DataError, match="no rgb_anon/"):
        contents(acdc / "gt")


def test_a_video_keeps_its_frames_and_its_pace(tmp_path):
    with video_writer(tmp_path / "drive.mp4", 20) as append:
        for red in (250, 150, 50):
            append(np.full((32, 48, 3), (red, 0, 0), np.uint8))
    with open_dataset(tmp_path / "drive.mp4") as dataset:
        frames = list(dataset.drives[0].frames())
    assert [frame.image[9, 9, 0] for frame in frames] == pytest.approx([250, 150, 50], abs=8)
    assert dataset.real_stamps and frames[1].stamp - frames[0].stamp == 50_000_000


@pytest.mark.parametrize("source", ["frames", "bag"])
def test_reading_keeps_no_frames(tmp_path, usp, source):
    frame = np.zeros((400, 400, 3))
    for index in range(40):
        save(tmp_path / f"frames/{index}.png", frame)
    usp("bag", "frames", "bag")
    tracemalloc.start()
    with open_dataset(tmp_path / source) as dataset:
        held = [tracemalloc.get_traced_memory()[0] for _ in dataset.drives[0].frames()]
    tracemalloc.stop()
    assert held[39] - held[3] < frame.size
