"""The parts of the recipes `sharp` and `fast`. The family's own tests are in test_families.py."""

import pytest
import timm
import torch

from d2lite.checkpoint.weight_loading import load_weights
from d2lite.checkpoint.weights import Weights
from d2lite.evaluation.augmented import GeneralizedRCNNWithTTA
from d2lite.model_zoo import get_config
from d2lite.modeling import PROPOSAL_GENERATOR_REGISTRY, build_model
from d2lite.modeling.architectures import describe_model
from d2lite.modeling.backbone import MobileNetV4
from d2lite.modeling.proposal_generator import anchor_free
from d2lite.modeling.proposal_generator.anchor_free import (
    AnchorFreeRPN,
    match_by_centre,
    squares_of,
)
from d2lite.modeling.roi_heads import refining
from d2lite.modeling.roi_heads.refining import box_around, expected_iou, probabilities_within
from d2lite.modeling.roi_heads.refining_mask_head import mask_losses
from d2lite.structures import Boxes, Instances
from d2lite.structures.fixed_shapes import fixed_shapes
from d2lite.utils.event_storage import EventStorage
from tests.helpers import refused, train, with_options
from tests.modeling.test_families import REFINING
from tests.modeling.test_ignoring import EVERYWHERE, losses_of, sample

STRIDES = (8, 16, 32)


@pytest.fixture
def model(cfg):
    torch.manual_seed(0)
    options = f"{REFINING} MODEL.ROI_HEADS.NUM_CLASSES 3 TEST.DETECTIONS_PER_IMAGE 100"
    return build_model(with_options(cfg, options))


def test_the_mobilenet_computes_what_timms_does_from_its_weights(log):
    torch.manual_seed(0)
    theirs = timm.create_model("mobilenetv4_conv_small")
    images = torch.randn(4, 3, 64, 96)
    for _ in range(3):  # for statistics that are not the initial ones
        theirs(images)
    model = build_model(with_options(get_config("finetune/fast.yaml"), "MODEL.DEVICE cpu"))
    load_weights(model, Weights("timm's", theirs.state_dict()), strict=False)
    assert log.messages == ["Loaded timm's into backbone.bottom_up; the other layers start afresh."]
    x = theirs.eval().bn1(theirs.conv_stem(images))
    for stage, ours in zip(theirs.blocks, model.backbone.bottom_up(images).values()):
        torch.testing.assert_close(ours, x := stage(x), rtol=1e-3, atol=1e-4)


def test_the_mobilenet_freezes_its_first_stages():
    learning = {name for name, p in MobileNetV4(freeze_at=2).named_parameters() if p.requires_grad}
    assert {name.partition(".")[0] for name in learning} == {"res3", "res4", "res5"}


def test_strided_depthwise_layers_learn_in_bfloat16_as_in_float32():
    torch.manual_seed(0)
    block, x, gradients = MobileNetV4().res4[0], torch.randn(2, 64, 9, 9), []
    for is_mixed in (False, True):
        with torch.autocast("cpu", enabled=is_mixed):
            loss = block(x).float().square().sum()
        gradients += torch.autograd.grad(loss, block.dw_mid.weight)
    assert torch.cosine_similarity(*(each.flatten() for each in gradients), dim=0) > 0.99


def cells_of(*objects):
    """For each object, the stride and centre of each cell that learns it, in a 256x256 image."""
    squares = torch.cat([squares_of(torch.zeros(1, 1, 256 // s, 256 // s), s) for s in STRIDES])
    index, is_matched = match_by_centre(squares, torch.tensor(objects).float(), STRIDES)
    rows = torch.cat([Boxes(squares).sizes()[:, :1] / 4, Boxes(squares).get_centers()], dim=1)
    return [rows[is_matched & (index == i)].long().tolist() for i in range(len(objects))]


@pytest.mark.parametrize(
    ("side", "strides"), [(2, {8}), (40, {8}), (60, {8, 16}), (100, {16, 32}), (250, {32})]
)
def test_an_object_is_learnt_on_the_levels_that_suit_its_size(side, strides):
    [cells] = cells_of([1, 1, 1 + side, 1 + side])
    assert {stride for stride, _, _ in cells} == strides


def test_tiny_and_thin_objects_have_cells_and_neighbours_share_none():
    assert cells_of([17, 17, 18, 18]) == [[[8, 20, 20]]]
    assert cells_of([1, 17, 40, 18]) == [[[8, 12, 20], [8, 20, 20], [8, 28, 20]]]
    left, right = cells_of([0, 0, 30, 30], [10, 0, 40, 30])
    assert max(x for _, x, _ in left) < min(x for _, x, _ in right)


def test_a_crowded_image_is_matched_in_parts_as_it_is_at_once(monkeypatch):
    corners = 200 * torch.rand(30, 2, generator=torch.Generator().manual_seed(0))
    objects = torch.cat([corners, corners + 50], dim=1).tolist()
    at_once = cells_of(*objects)
    monkeypatch.setattr(anchor_free, "_PAIRS_AT_ONCE", 10_000)
    assert cells_of(*objects) == at_once and all(at_once)


def test_the_proposal_stage_learns_nothing_of_what_is_not_labelled(model):
    generator = model.proposal_generator
    assert losses_of(model, sample())["loss_rpn_cls"] > 1e-6
    assert losses_of(model, sample([EVERYWHERE]))["loss_rpn_cls"] < 1e-12
    losses_of(model, {**sample(), "unlabelled_classes": [1]})
    assert generator.cls_logits.bias.grad.sign().tolist() == [1, 0, 1]
    losses_of(model, sample([EVERYWHERE], objects=[[8, 8, 40, 40]]))
    assert generator.cls_logits.bias.grad[0] < 0  # an object in a region is still learnt


def test_a_subclass_of_the_proposal_stage_is_described_as_it_is(cfg, monkeypatch):
    subclass = type("Mine", (AnchorFreeRPN,), {})
    monkeypatch.setitem(PROPOSAL_GENERATOR_REGISTRY._obj_map, "Mine", subclass)
    own = describe_model(with_options(cfg, f"{REFINING} MODEL.PROPOSAL_GENERATOR.NAME Mine"))
    assert "proposal_generator.cls_logits" in own.class_layers and not own.anchor_keys


def test_every_parameter_has_a_gradient_with_no_object_in_the_batch(model):
    losses = losses_of(model, sample(), sample())
    assert losses["loss_mask"] == losses["loss_mask_dice"] == losses["loss_rpn_loc"] == 0
    assert all(each.grad is not None for each in model.parameters())


def rectangle(x0, y0, x1, y1, certainty=20.0):
    logits = torch.full((1, 20, 20), -certainty)
    logits[:, y0:y1, x0:x1] = certainty
    return logits


def test_a_mask_gives_its_box_and_keeps_its_place_in_it():
    logits, region = rectangle(2, 5, 12, 20), torch.tensor([[100.0, 0, 140, 20]])
    logits[:, 5:10, 2:7] = -20
    box = box_around(logits, region)
    assert box[0].tolist() == pytest.approx([104, 5, 124, 20], abs=0.02)
    found = probabilities_within(logits, region, box)[0, 0] > 0.5
    assert not found[:6, :10].any() and found[7:].all() and found[:, 10:].all()


def test_an_empty_mask_keeps_its_region_and_loses_its_score():
    nothing, region = rectangle(0, 0, 0, 0), torch.tensor([[10.0, 10, 30, 50]])
    torch.testing.assert_close(box_around(nothing, region), region, rtol=0, atol=0.01)
    masks = [nothing, rectangle(2, 2, 18, 18, certainty=1.0), rectangle(2, 2, 18, 18)]
    assert expected_iou(torch.cat(masks)).tolist() == pytest.approx([0, 0.61, 1], abs=0.01)


def test_the_losses_of_a_right_and_of_an_undecided_mask():
    truth = (rectangle(0, 0, 10, 20) > 0)[None].float()
    with EventStorage():
        right = mask_losses(40 * truth[..., ::2, ::2] - 20, 40 * truth - 20, truth)
        undecided = mask_losses(torch.zeros(1, 1, 10, 10), 0 * truth, truth)
    assert sum(right.values()) < 1e-5
    expected = {"loss_mask": 2 * 1.5 * 0.6931, "loss_mask_dice": 2 * (1 - 201 / 401)}
    assert {name: loss.item() for name, loss in undecided.items()} == pytest.approx(expected, 1e-3)


def detect(model, threshold):
    model.roi_heads.box_predictor.test_score_thresh = threshold
    with torch.no_grad():
        return model.eval()([{"image": sample()["image"]}])[0]["instances"]


@pytest.fixture
def confident(model):
    """Its scores are spread out, in both stages and in its masks."""
    with torch.no_grad():
        model.proposal_generator.cls_logits.weight *= 100
        model.roi_heads.mask_head.coarse.weight *= 100
        model.roi_heads.mask_head.coarse.bias += 2
    return model


def test_a_threshold_only_cuts_the_list_of_detections_which_is_best_first(confident):
    every = detect(confident, 0.0)
    assert every.scores.tolist() == sorted(every.scores.tolist(), reverse=True)
    for kept in (3, 10):
        some = detect(confident, every.scores[kept - 1 : kept + 1].mean().item())
        torch.testing.assert_close(some.scores, every.scores[:kept])
        torch.testing.assert_close(some.pred_boxes.tensor, every.pred_boxes.tensor[:kept])
    assert detect(confident, 0.999).pred_masks.shape == (0, 64, 64)


def test_boxes_that_their_masks_move_together_become_one(confident, monkeypatch):
    same = torch.tensor([[5.0, 5, 40, 40]])
    monkeypatch.setattr(refining, "box_around", lambda logits, _: same.expand(len(logits), -1))
    assert sorted(detect(confident, 0.0).pred_classes.tolist()) == [0, 1, 2]
    with fixed_shapes():
        assert detect(confident, 0.0).scores.count_nonzero() == 3


def test_augmentation_at_test_time_keeps_the_masks_corrections(confident, cfg):
    one_version = "TEST.AUG.MIN_SIZES [64] TEST.AUG.FLIP false TEST.DETECTIONS_PER_IMAGE 100"
    wanted = detect(confident, 0.05)
    with torch.no_grad():
        augmented = GeneralizedRCNNWithTTA(with_options(cfg, one_version), confident)
        [found] = augmented([{"image": sample()["image"]}])
    torch.testing.assert_close(found["instances"].scores, wanted.scores)


def test_a_batch_with_many_masks_gives_what_each_image_does_at_once(confident, monkeypatch):
    images = [{"image": sample()["image"].flip(axes)} for axes in ([], [1])]
    with torch.no_grad():
        together = [each["instances"] for each in confident.eval()(images)]
        monkeypatch.setattr(refining, "_MASKS_AT_ONCE_ON_A_CPU", 1000)
        for found, image in zip(together, images):
            wanted = confident([image])[0]["instances"]
            assert len(wanted) > 32
            torch.testing.assert_close(found.scores, wanted.scores)


def test_fixed_shapes_give_the_same_detections(confident):
    threshold = detect(confident, 0.0).scores[9:11].mean().item()
    wanted = detect(confident, threshold)
    with fixed_shapes():
        padded = detect(confident, threshold)
    found = padded[padded.scores.topk(int(padded.scores.count_nonzero())).indices]
    torch.testing.assert_close(found.scores, wanted.scores)
    torch.testing.assert_close(found.pred_boxes.tensor, wanted.pred_boxes.tensor, rtol=0, atol=1e-3)


def test_given_boxes_get_masks_and_stay_as_they_are(confident):
    corners = [[4.0, 4, 30, 40], [20, 30, 60, 50]]
    given = Instances((64, 64), pred_boxes=Boxes(corners), pred_classes=torch.tensor([0, 2]))
    [found] = confident.eval().inference([{"image": sample()["image"]}], [given], False)
    assert found.pred_boxes.tensor.tolist() == corners and found.pred_masks.shape == (2, 1, 28, 28)


def test_an_unknown_detail_map_is_refused(cfg):
    with refused(r"DETAIL_FEATURES is \['stem'\], but the features on offer"):
        build_model(with_options(cfg, f"{REFINING} MODEL.ROI_MASK_HEAD.DETAIL_FEATURES [stem]"))


def test_a_mask_head_that_would_go_unused_is_refused(cfg):
    with refused("has a mask head of its own"):
        build_model(with_options(cfg, f"{REFINING} MODEL.ROI_MASK_HEAD.NAME MyMaskHead"))


@pytest.mark.slow
def test_a_run_with_muon_does_not_resume_with_adamw(cfg):
    train(cfg, "SOLVER.OPTIMIZER Muon SOLVER.MAX_ITER 1 DATASETS.TEST []")
    with refused("optimizer is of another kind"):
        train(cfg, "SOLVER.OPTIMIZER AdamW SOLVER.MAX_ITER 2 DATASETS.TEST []", resume=True)
