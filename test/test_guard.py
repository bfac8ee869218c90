"""Each failure is caused for real."""

import numpy as np
import pytest
import torch
from helpers import drive, learned, miou, predict, same

from usp_ros.adapt.events import Kind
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
    before = learned(adapter)
    unfit = [("black", noisy(0 * fog[0], 3)), ("saturated", noisy(0 * fog[0] + 255, 2))]
    unfit += [("corrupt", with_rows(fog[4], 120, (0, 135, 0))), ("corrupt", with_rows(fog[4], 96, noise[0, 96:]))]
    for fault, image in unfit + [("corrupt", image) for image in noise]:
        decision = adapter.follow_up(predict(adapter, image))
        assert decision.distrust == f"the frame is {fault}"
    assert same(before, learned(adapter))
    assert adapter.counts["corrupt frames"] == 42 and len(adapter.events) == 3
    assert adapter.follow_up(predict(adapter, fog[5])).sample


def test_ordinary_frames_are_fit(drives):
    assert not any(inspect(noisy(frame.image, 2)).fault for frames in drives.values() for frame in frames)


def test_a_stuck_camera_is_distrusted_but_a_waiting_car_only_rests(make_adapter, fog):
    adapter = make_adapter()
    stuck = [adapter.follow_up(predict(adapter, fog[0])) for _ in range(4)]
    assert [decision.distrust for decision in stuck] == ["", "", "the frame is stuck", "the frame is stuck"]
    waiting = [adapter.follow_up(predict(adapter, noisy(fog[0], 2))) for _ in range(20)]
    assert not any(decision.distrust for decision in waiting)
    assert adapter.trainer.steps == 1


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("where", ["weight", "prompt", "gradient", "label"])
def test_a_nan_never_reaches_a_mask(make_adapter, fog, where, guard):
    adapter = make_adapter(guard=guard)
    drive(adapter, fog[:2])
    student, prediction = adapter.trainer.student, predict(adapter, fog[2])
    if where == "gradient":
        student.network["stage1.norm.bias"].register_hook(lambda gradient: gradient * torch.nan)
    else:
        targets = {"weight": student.network["stage2.embed.weight"], "prompt": student.cameras["camera"]["strengths"]}
        targets.get(where, prediction.sample.image).detach().fill_(torch.nan)
    adapter.follow_up(prediction)
    assert adapter.counts["rollbacks"] == 1 and "not finite" in adapter.events[-1].text
    after = predict(adapter, fog[3])
    assert after.finite and after.logits.isfinite().all()
    assert adapter.observe(after).distrust == "the model has just been rolled back"


def test_output_that_overflows_is_replaced_by_the_sources(make_adapter, fog):
    adapter = make_adapter()
    drive(adapter, fog[:2])
    adapter.trainer.served[0].segmenter.weights["head.classify.bias"].fill_(torch.inf)
    prediction = predict(adapter, fog[2])
    assert np.array_equal(prediction.mask, predict(adapter, fog[2], source_only=True).mask)
    assert "not finite" in adapter.follow_up(prediction).distrust and predict(adapter, fog[3]).finite


@pytest.mark.parametrize("rate", [0.003, 1.0])
def test_an_absurd_rate_is_caught_and_lowered(make_adapter, drives, rate):
    adapter, frozen = make_adapter(learning_rate=rate), make_adapter(method="source")
    for name in ("fog", "clear"):
        assert miou(adapter, drives[name]) > miou(frozen, drives[name]) - 3
    assert "drifted" in adapter.events[0].text and adapter.guard.rates()[0] < 4e-4


def test_a_first_step_that_goes_too_far_is_taken_back(make_adapter, drives):
    adapter = make_adapter(learning_rate=1e-3)
    drive(adapter, [drives["night"][0].image])
    assert dict(adapter.counts) == {"rate reductions": 1} and same(adapter.trainer.student, adapter.trainer.initial)
    assert adapter.guard.rates()[0] < 4e-4


def test_collapse_rolls_back(make_adapter, drives):
    adapter, clear = make_adapter(max_drift=10), [frame.image for frame in drives["clear"]]
    drive(adapter, clear[:2])
    adapter.trainer.teacher.network["head.classify.bias"][0] += 100
    adapter.trainer.stage()
    adapter.trainer.publish()
    drive(adapter, clear[2:3])
    assert "collapsed" in adapter.events[-1].text and len(np.unique(predict(adapter, clear[3]).mask)) > 3


def test_disagreement_alone_is_no_failure(make_adapter, fog):
    adapter, thicker = make_adapter(mode="shadow", probation=1), [image // 2 + 110 for image in fog]
    assert max(prediction.disagreement for prediction in drive(adapter, thicker)) > 0.3
    assert not adapter.counts


def test_good_needs_a_probation_and_a_second_failure_goes_to_the_source(make_adapter, fog):
    adapter = make_adapter(probation=3)
    trainer, failure = adapter.trainer, Outcome(float("nan"), 0)
    drive(adapter, fog[:3])
    third = trainer.served[0].learned.clone()
    drive(adapter, fog[3:5])
    assert same(adapter.guard.good, trainer.initial)
    drive(adapter, fog[5:8])
    adapter.rollback()
    assert same(trainer.student, third)
    drive(adapter, fog[8:9])
    adapter.commit(failure)
    assert same(trainer.student, third)
    adapter.commit(failure)
    assert same(trainer.student, trainer.initial) and "to the source" in adapter.events[-1].text


def test_a_lowered_rate_has_the_backoff_once(make_adapter):
    adapter = make_adapter(learning_rate=1e-3)
    adapter.commit(Outcome(float("nan"), 0))
    assert adapter.guard.rates()[0] == pytest.approx(1e-3 / 4)
    adapter.commit(Outcome(1.0, drift=1.0))
    assert adapter.guard.rates()[0] == pytest.approx(1e-3 / 16)
    adapter.commit(Outcome(1.0, 0, stride=0.7))
    assert adapter.guard.rates()[0] == pytest.approx(1e-3 / 160)


@pytest.mark.parametrize("failure", ["step", "output"])
def test_in_shadow_mode_a_rollback_leaves_the_sources_mask_trusted(make_adapter, fog, failure):
    adapter = make_adapter(mode="shadow")
    drive(adapter, fog[:2])
    if failure == "step":
        adapter.commit(Outcome(float("nan"), 0))
    else:
        adapter.trainer.served[0].copy.cameras["camera"]["strengths"].fill_(torch.nan)
    assert not any(adapter.follow_up(predict(adapter, image)).distrust for image in fog[2:5])
    assert [event.kind for event in adapter.events] == [Kind.ROLLBACK]


def test_rollback_without_a_guard_says_so(make_adapter):
    with pytest.raises(UspError, match="guard is false"):
        make_adapter(guard=False).rollback()
