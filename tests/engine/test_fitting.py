"""The recipe that --data chooses, and how it is fitted."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

import d2lite
from d2lite.cli import check
from d2lite.config.node import flatten, to_dict
from d2lite.engine import config_from_args, default_argument_parser
from d2lite.engine.startup import recipe_fitting
from d2lite.engine.startup.arguments import Request
from d2lite.engine.startup.recipe import take_choices_of_rank_0
from d2lite.modeling.architectures import describe_model
from d2lite.runtime import comm
from tests.data.exports import coco, photos
from tests.helpers import refused, write_json

CPU, GPU, EARLIER = "mask_rcnn_R_18_FPN_cpu", "mask_rcnn_R_50_FPN_gpu", "mask_rcnn_R_18_FPN_small"


def export(boxes, size=(800, 600), images=10, folder="set"):
    """Each training image has a box of each (width, height)."""
    Path(folder).mkdir()
    Image.new("1", size).save(f"{folder}/blank.png")
    blank = Path(folder, "blank.png").read_bytes()
    Path(folder, "blank.png").unlink()
    for split, count in (("train", images), ("val", 2)):
        Path(folder, split).mkdir()
        labels = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "thing"}]}
        for image in range(1, count + 1):
            name = f"{split}{image}.png"
            Path(folder, split, name).write_bytes(blank)
            sides = {"width": size[0], "height": size[1]}
            labels["images"].append({"id": image, "file_name": name, **sides})
            for at, box in enumerate(boxes):
                each = {"image_id": image, "category_id": 1, "bbox": [at, at, *box]}
                labels["annotations"].append(each | {"id": len(labels["annotations"]) + 1})
        write_json(f"{folder}/{split}.json", labels)
    return folder


def arguments(data, options=""):
    return default_argument_parser().parse_args(["--data", str(data), *shlex.split(options)])


def fitted(data, options=""):
    return config_from_args(arguments(data, options))


def with_anchors(data, options=""):
    return fitted(data, f"--model {CPU} {options}")


def test_small_objects_get_a_large_input_and_small_anchors(capsys):
    small = with_anchors(export([(20, 20), (60, 60)], folder="small"))
    assert "small objects are then 21 pixels across" in capsys.readouterr().err
    large = with_anchors(export([(300, 300), (500, 500)], folder="large"))
    assert (small.INPUT.MIN_SIZE_TEST, large.INPUT.MIN_SIZE_TEST) == (640, 320)
    assert small.MODEL.ANCHOR_GENERATOR.SIZES[0] == [12, 17]
    assert large.MODEL.ANCHOR_GENERATOR.SIZES[::4] == [[32, 45], [512, 724]]  # as the strides
    assert small.INPUT.TILE.SIZE == large.INPUT.TILE.SIZE == 0


def test_a_class_that_is_always_large_gets_a_wide_window_and_fewer_steps():
    narrow = fitted(export([(20, 20), (20, 20), (550, 550)], images=40, folder="seldom"))
    wide = fitted(export([(20, 20), (550, 550), (550, 550)], images=40, folder="usually"))
    assert [each.INPUT.SCALE_JITTER.WINDOW for each in (narrow, wide)] == [256, 384]
    assert [each.SOLVER.MAX_ITER for each in (narrow, wide)] == [900, 600]
    assert abs(wide.INPUT.MIN_SIZE_TEST * 550 / 600 - 384) <= 16


def test_the_largest_objects_fit_in_a_window():
    cfg = with_anchors(export([(20, 20), (20, 20), (550, 550)]))
    jitter, largest = cfg.INPUT.SCALE_JITTER, 550 * cfg.INPUT.MIN_SIZE_TEST / 600
    assert largest * jitter.RANGE[0] < jitter.WINDOW < largest <= 1.5 * jitter.WINDOW
    assert cfg.MODEL.ANCHOR_GENERATOR.SIZES[-1][-1] == pytest.approx(largest, rel=0.3)


def test_anchors_take_the_objects_shapes():
    cfg = with_anchors(export([(20, 100), (30, 120), (40, 120)]))
    assert cfg.MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS == [[2.67, 4.0, 6.0]]


def test_length_follows_the_images_and_the_limit_the_most_crowded():
    few = fitted(export([(50, 50)] * 150, folder="few"))
    many = fitted(export([(50, 50)], images=200, folder="many"))
    assert (few.SOLVER.MAX_ITER, many.SOLVER.MAX_ITER) == (450, 4500)
    assert (few.TEST.DETECTIONS_PER_IMAGE, many.TEST.DETECTIONS_PER_IMAGE) == (300, 100)
    assert few.MODEL.RPN.POST_NMS_TOPK_TEST > few.TEST.DETECTIONS_PER_IMAGE


@pytest.mark.parametrize(
    "options",
    [
        "MODEL.DEVICE cuda",
        f"--model {EARLIER}",
        "MODEL.META_ARCHITECTURE RetinaNet MODEL.DEVICE cuda",
    ],
)
def test_a_crowded_validation_image_raises_the_limit_and_every_cap_on_proposals(options):
    data = export([(50, 50)], images=2)
    labels = json.loads(Path(data, "val.json").read_text())
    one = labels["annotations"].pop(0)
    labels["annotations"] += [one | {"bbox": [n % 700, n // 700, 50, 50]} for n in range(1500)]
    write_json(f"{data}/val.json", labels)
    cfg = fitted(data, options)
    caps = [flatten(cfg)[key] for key in describe_model(cfg).proposal_keys]
    assert (cfg.TEST.DETECTIONS_PER_IMAGE, set(caps)) == (3000, {9000})


def test_a_model_with_few_queries_announces_no_more_detections(monkeypatch, capsys):
    def with_120_queries(cfg):
        return replace(describe_model(cfg), max_detections=120, proposal_keys=())

    monkeypatch.setattr(recipe_fitting, "describe_model", with_120_queries)
    assert fitted(export([(50, 50)] * 150, images=1)).TEST.DETECTIONS_PER_IMAGE == 120
    assert "finds at most 120" in capsys.readouterr().err


@pytest.mark.parametrize("options", ["", "MODEL.DEVICE cuda", "MODEL.KEYPOINT_ON false"])
def test_keypoint_labels_set_all_three_keys(options):
    photos("set/a.jpg", "set/b.jpg")
    coco("set/labels.json", ["a.jpg", "b.jpg"], keypoints=[25, 20, 2, 55, 20, 2])
    cfg = fitted("set", options)
    count = cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS
    expected = (False, 17, []) if "false" in options else (True, 2, [0.05, 0.05])
    assert (cfg.MODEL.KEYPOINT_ON, count, list(cfg.TEST.KEYPOINT_OKS_SIGMAS)) == expected


def test_tiny_objects_in_huge_images_turn_tiles_on(capsys):
    data = export([(24, 24)] * 3, size=(6000, 4000), images=2)
    cfg = fitted(data)
    assert (cfg.INPUT.TILE.SIZE, cfg.INPUT.MIN_SIZE_TEST) == (768, 768)
    assert "in tiles of 768" in capsys.readouterr().err
    assert fitted(data, "--tile 0").INPUT.TILE.SIZE == 0
    assert fitted(data, "--tile 900").INPUT.TILE.SIZE == 900


def test_check_recommends_tiles_for_a_config_without_them(capsys):
    data = export([(8, 8)], size=(2400, 1800), images=1)
    check.main([data, "--no-estimate", "INPUT.TILE.SIZE", "0"])
    assert "Train with --tile 768" in capsys.readouterr().out


def test_every_chosen_key_can_be_overruled(shapes, monkeypatch):
    chosen, make = {}, recipe_fitting.Choice
    monkeypatch.setattr(recipe_fitting, "Choice", lambda *c: chosen.setdefault(c[0], 0) or make(*c))
    with_anchors(shapes)
    own = {
        "MODEL.MASK_ON": False,
        "INPUT.TILE.SIZE": 48,
        "INPUT.MIN_SIZE_TEST": 96,
        "INPUT.MAX_SIZE_TEST": 97,
        "INPUT.SCALE_JITTER.RANGE": [0.9, 1.1],
        "INPUT.SCALE_JITTER.WINDOW": 80,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 7,
        "MODEL.ANCHOR_GENERATOR.SIZES": [[7]],
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[3.0]],
        "MODEL.RPN.PRE_NMS_TOPK_TEST": 9,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 8,
        "TEST.DETECTIONS_PER_IMAGE": 1,
        "SOLVER.AMP.ENABLED": not torch.cpu._is_avx512_bf16_supported(),
        "SOLVER.AMP.DTYPE": "float16",
        "SOLVER.IMS_PER_BATCH": 3,
        "SOLVER.MAX_ITER": 17,
        "SOLVER.STEPS": [11],
        "SOLVER.WARMUP_ITERS": 16,
        "SOLVER.CHECKPOINT_PERIOD": 3,
        "TEST.EVAL_PERIOD": 4,
        "TEST.LOSS_PERIOD": 0,
        "TEST.SAVE_BEST": False,
        "DATALOADER.IMAGE_CACHE_MB": 1,
    }
    assert set(chosen) == set(own)
    for key, value in own.items():
        assert to_dict(flatten(with_anchors(shapes, f"{key} '{value}'"))[key]) == value, key


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("INPUT.MIN_SIZE_TRAIN [96]", {"INPUT.SCALE_JITTER.ENABLED": 0, "INPUT.MIN_SIZE_TEST": 96}),
        ("INPUT.CROP.ENABLED true", {"INPUT.SCALE_JITTER.ENABLED": False}),
        ("SOLVER.STEPS [100]", {"SOLVER.LR_SCHEDULER_NAME": "WarmupMultiStepLR"}),
        ("SOLVER.OPTIMIZER SGD", {"SOLVER.BASE_LR": 0.01, "SOLVER.WEIGHT_DECAY": 1e-4}),
        ("SOLVER.BASE_LR 0.02", {"SOLVER.OPTIMIZER": "SGD", "SOLVER.BASE_LR": 0.02}),
        ("SOLVER.BASE_LR 0.02 SOLVER.OPTIMIZER AdamW", {"SOLVER.OPTIMIZER": "AdamW"}),
        ("SOLVER.BASE_LR 0.0005", {"SOLVER.OPTIMIZER": "Muon"}),
        ("SOLVER.EPOCHS 2", {"SOLVER.MAX_ITER": 7, "SOLVER.WARMUP_ITERS": 1}),
        ("DATASETS.TEST []", {"TEST.SAVE_BEST": False, "TEST.LOSS_PERIOD": 0}),
        ("MODEL.DEVICE cuda", {"RECIPE.NAME": GPU, "SOLVER.AMP.DTYPE": "float16"}),
    ],
)
def test_the_recipe_follows_a_key_that_the_user_set(options, expected, shapes):
    values = flatten(fitted(shapes, options))
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize("kept", ["input_size", "anchors"])
def test_only_what_the_user_lists_is_fitted(kept):
    data = export([(300, 300)])
    cfg, wholly_fitted = with_anchors(data, f"RECIPE.FIT [{kept}]"), with_anchors(data)
    assert (cfg.INPUT == wholly_fitted.INPUT) == (kept == "input_size")
    assert (cfg.MODEL.ANCHOR_GENERATOR.SIZES[0] == [16]) == (kept != "anchors")


@pytest.mark.parametrize(
    ("images", "options", "batch", "steps"),
    [
        (40, "", 2, 900),
        (40, "--num-gpus 2", 2, 900),
        (40, "RECIPE.EPOCHS 90", 2, 1800),
        (39, "", 4, 500),
        (401, "", 4, 4600),
        (40, "--num-gpus 3", 4, 500),
        (40, "--num-machines 2", 4, 500),
        (40, "--tile 640", 4, 500),
        (40, "SOLVER.MAX_ITER 50", 4, 50),
        (40, "SOLVER.IMS_PER_BATCH 3", 3, 600),
        (40, "RECIPE.FIT [input_size]", 4, 500),
    ],
)
def test_a_small_set_gets_a_small_batch_if_the_workers_can_share_it(images, options, batch, steps):
    solver = fitted(export([(50, 50)], images=images), options).SOLVER
    assert (batch, steps) == (solver.IMS_PER_BATCH, solver.MAX_ITER)


@pytest.mark.parametrize("variable", ["TORCHELASTIC_RUN_ID", "WORLD_SIZE", "PET_NNODES"])
def test_the_batch_stays_whole_under_a_launcher(variable, monkeypatch):
    monkeypatch.setenv(variable, "4")
    assert fitted(export([(50, 50)], images=40)).SOLVER.IMS_PER_BATCH == 4


@pytest.mark.parametrize("is_supported", [True, False])
def test_bfloat16_is_used_only_where_the_processor_has_it(is_supported, shapes, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_supported)
    amp = fitted(shapes).SOLVER.AMP
    assert (is_supported, "bfloat16") == (amp.ENABLED, amp.DTYPE)


def test_a_detector_to_start_from_gets_the_heads_that_it_has(stored_run):
    assert fitted("shapes", "MODEL.WEIGHTS output/model_0000001.pth").RECIPE.NAME == EARLIER
    torch.save({"model": {"backbone.bottom_up.stem.conv1.weight": torch.ones(1)}}, "trunk.pth")
    assert fitted("shapes", "MODEL.WEIGHTS trunk.pth").RECIPE.NAME == CPU


def anchors_after_agreeing(small, large):
    args = arguments(large if comm.get_rank() else small, f"--model {CPU}")
    cfg = config_from_args(args)
    take_choices_of_rank_0(cfg, Request.of(cfg))
    return cfg.MODEL.ANCHOR_GENERATOR.SIZES[0]


@pytest.mark.slow
def test_every_rank_takes_the_first_ones_choices(on_ranks):
    sets = [Path(export([(side, side)], folder=f"set{side}")).absolute() for side in (20, 300)]
    assert on_ranks(2, anchors_after_agreeing, *sets) == [[12, 17]] * 2


@pytest.mark.parametrize(
    ("options", "recipe"),
    [
        ("", "sharp"),
        ("MODEL.FPN.OUT_CHANNELS 96 MODEL.ROI_HEADS.NMS_THRESH_TEST 0.6", "sharp"),
        ("--model fast", "fast"),
        ("MODEL.RESNETS.DEPTH 50", CPU),
        ("MODEL.ANCHOR_GENERATOR.SIZES [[7]]", CPU),
        ("MODEL.RPN.IOU_THRESHOLDS [0.2,0.5]", CPU),
        ("MODEL.ROI_HEADS.NAME CascadeROIHeads", CPU),
        ("MODEL.ROI_MASK_HEAD.NAME MyMaskHead", CPU),
        ("MODEL.WEIGHTS mobilenet.pth", "sharp"),
        ("MODEL.WEIGHTS mobilenet.pth MODEL.DEVICE cuda", "sharp"),
        ("MODEL.WEIGHTS resnet.pth", CPU),
        ("MODEL.WEIGHTS efficientnet.pth MODEL.DEVICE cuda", GPU),
        ("MODEL.WEIGHTS mobilenet.pth MODEL.BACKBONE.NAME build_timm_fpn_backbone", CPU),
    ],
)
def test_the_recipe_has_the_parts_that_the_keys_and_weights_are_for(options, recipe, shapes):
    torch.save({"blocks.2.5.dw_start.conv.weight": torch.ones(1)}, "mobilenet.pth")
    torch.save({"conv_stem.weight": torch.ones(1)}, "efficientnet.pth")
    torch.save({"conv1.weight": torch.ones(1)}, "resnet.pth")
    assert recipe == fitted(shapes, options).RECIPE.NAME


@pytest.mark.parametrize(("recipe", "size", "low"), [("sharp", 768, 0.5), (CPU, 640, 0.6)])
def test_small_objects_get_the_recipes_largest_input(recipe, size, low):
    options = fitted(export([(20, 20), (30, 30)]), f"--model {recipe}").INPUT
    assert (size, low) == (options.MIN_SIZE_TEST, options.SCALE_JITTER.RANGE[0])


@pytest.mark.parametrize("key", ["MODEL.RESNETS.DEPTH 50", "MODEL.ANCHOR_GENERATOR.SIZES [[8]]"])
def test_a_key_that_the_named_recipe_never_reads_is_refused(key):
    with refused("would have no effect, since fast has no such part"):
        fitted(export([(20, 20)]), f"--model fast {key}")


def test_validation_images_with_no_object_choose_no_best_model(capsys):
    labels = Path(export([(20, 20)]), "val.json")
    write_json(labels, json.loads(labels.read_text()) | {"annotations": []})
    assert not fitted("set").TEST.SAVE_BEST
    assert "no validation objects to score" in capsys.readouterr().err


@pytest.mark.slow
def test_a_share_of_0_trains_on_every_image_and_resumes_so():
    photos("set/a.png")
    coco("set/labels.json", ["a.png"])
    with refused("too few images.*VAL_FRACTION 0"):
        fitted("set")
    options = "MODEL.WEIGHTS '' SOLVER.MAX_ITER 1 DATALOADER.NUM_WORKERS 0 INPUT.MIN_SIZE_TEST 64"
    d2lite.train("set", model="fast", overrides=shlex.split(f"{options} DATASETS.VAL_FRACTION 0"))
    resumed = fitted("set", "--resume")
    assert (resumed.DATASETS.TRAIN, resumed.DATASETS.TEST) == (("set",), ())
    with refused("trains fast, so it cannot resume as sharp"):
        fitted("set", "--resume --model sharp")
