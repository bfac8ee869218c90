"""Each failure is caused for real."""

import numpy as np
import pytest
import torch
from helpers import copy_of, drive, miou, predict, same

from usp_ros.adapt.guard import Outcome
from usp_ros.adapt.look import inspect
from usp_ros.errors import UspError

RNG = np.random.default_rng(0)


def noisy(image, sigma=4):
    return (image + RNG.normal(0, sigma, image.shape)).clip(0, 255).astype(np.uint8)


def with_rows(image, start, values):
    image = image.copy()
    image[start:] = values
    return image


def test_unfit_frames_are_not_learned_from_or_trusted(make_adapter, fog):
    adapter, noise = make_adapter(), RNG.integers(0, 256, (40, *fog[0].shape), np.uint8)
    drive(adapter, fog[:3])
    before = copy_of(adapter.method.tensors())
    unfit = [("black", noisy(0 * fog[0], 3)), ("saturated", noisy(0 * fog[0] + 255, 2))]
    unfit += [("corrupt", with_rows(fog[4], 120, (0, 135, 0))), ("corrupt", with_rows(fog[4], 96, noise[0, 96:]))]
    for fault, image in unfit + [("corrupt", image) for image in noise]:
        verdict = adapter.follow_up(predict(adapter, image))
        assert verdict.distrust == f"the frame is {fault}"
    assert same(before, adapter.method.tensors())
    assert adapter.counts["corrupt frames"] == 42 and len(adapter.events) == 3
    assert adapter.follow_up(predict(adapter, fog[5])).sample


def test_ordinary_frames_are_fit(drives):
    assert not any(inspect(noisy(frame.image, 2)).fault for frames in drives.values() for frame in frames)


def test_a_stuck_camera_is_distrusted_but_a_waiting_car_only_rests(make_adapter, fog):
    adapter = make_adapter()
    stuck = [adapter.follow_up(predict(adapter, fog[0])) for _ in range(4)]
    assert [verdict.distrust for verdict in stuck] == ["", "", "the frame is frozen", "the frame is frozen"]
    waiting = [adapter.follow_up(predict(adapter, noisy(fog[0], 2))) for _ in range(20)]
    assert not any(verdict.distrust for verdict in waiting)
    assert adapter.method.steps == 1


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("where", ["weight", "prompt", "gradient", "label"])
def test_a_nan_never_reaches_a_mask(make_adapter, fog, where, guard):
    adapter = make_adapter(guard=guard)
    drive(adapter, fog[:2])
    student, prediction = adapter.method.student, predict(adapter, fog[2])
    if where == "gradient":
        student["stage1.norm.bias"].register_hook(lambda gradient: gradient * torch.nan)
    else:
        targets = {"weight": "stage2.embed.weight", "prompt": "prompt.camera.camera.strengths"}
        (prediction.sample.image if where == "label" else student[targets[where]]).detach().fill_(torch.nan)
    adapter.follow_up(prediction)
    assert adapter.counts["rollbacks"] == 1 and "not finite" in adapter.events[-1]
    after = predict(adapter, fog[3])
    assert after.finite and after.logits.isfinite().all()
    assert adapter.observe(after).distrust == "the model has just been rolled back"


def test_output_that_overflows_is_replaced_by_the_sources(make_adapter, fog):
    adapter = make_adapter()
    drive(adapter, fog[:2])
    adapter.method.served[0].weights["head.classify.bias"].fill_(torch.inf)
    prediction = predict(adapter, fog[2])
    assert np.array_equal(prediction.mask, predict(adapter, fog[2], source_only=True).mask)
    assert "not finite" in adapter.follow_up(prediction).distrust and predict(adapter, fog[3]).finite


@pytest.mark.parametrize("rate", [0.003, 1.0])
def test_an_absurd_rate_is_caught_and_lowered(make_adapter, drives, rate):
    adapter, frozen = make_adapter(learning_rate=rate), make_adapter(method="source")
    for name in ("fog", "clear"):
        assert miou(adapter, drives[name]) > miou(frozen, drives[name]) - 3
    assert "drifted" in adapter.events[0] and adapter.guard.rates()[0] < 4e-4


def test_a_first_step_that_goes_too_far_is_taken_back(make_adapter, drives):
    adapter = make_adapter(learning_rate=1e-3)
    drive(adapter, [drives["night"][0].image])
    assert dict(adapter.counts) == {"rate reductions": 1} and same(adapter.method.student, adapter.method.initial)
    assert adapter.guard.rates()[0] < 4e-4


def test_collapse_rolls_back(make_adapter, drives):
    adapter, clear = make_adapter(max_drift=10), [frame.image for frame in drives["clear"]]
    drive(adapter, clear[:2])
    adapter.method.teacher["head.classify.bias"][0] += 100
    adapter.method.refresh()
    drive(adapter, clear[2:3])
    assert "collapsed" in adapter.events[-1] and len(np.unique(predict(adapter, clear[3]).mask)) > 3


def test_disagreement_alone_is_no_failure(make_adapter, fog):
    adapter, thicker = make_adapter(mode="shadow", probation=1), [image // 2 + 110 for image in fog]
    assert max(prediction.disagreement for prediction in drive(adapter, thicker)) > 0.3
    assert not adapter.counts


def test_good_needs_a_probation_and_a_second_failure_goes_to_the_source(make_adapter, fog):
    adapter = make_adapter(probation=3)
    method, failure = adapter.method, Outcome(float("nan"), 0)
    drive(adapter, fog[:3])
    third = copy_of(method.served[0].learned)
    drive(adapter, fog[3:5])
    assert same(adapter.guard.good, method.initial)
    drive(adapter, fog[5:8])
    adapter.rollback()
    assert same(method.student, third)
    drive(adapter, fog[8:9])
    adapter.commit(failure)
    assert same(method.student, third)
    adapter.commit(failure)
    assert same(method.student, method.initial) and "to the source" in adapter.events[-1]


def test_rollback_without_a_guard_says_so(make_adapter):
    with pytest.raises(UspError, match="guard is false"):
        make_adapter(guard=False).rollback()
