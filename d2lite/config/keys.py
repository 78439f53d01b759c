"""Every config key, with its default and meaning. docs/config.md is generated from this file."""

import math
from dataclasses import dataclass
from typing import Any

from ..utils.errors import UserError, suggest
from .values import Unset, convert, guess, to_int


@dataclass(frozen=True)
class Key:
    default: Any
    doc: str
    like: Any = None  # an example of the type, where the default does not show it
    choices: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None


def _fraction(default: float, doc: str) -> Key:
    return Key(default, doc, minimum=0, maximum=1)


def _count(default: int, doc: str) -> Key:
    return Key(default, doc, minimum=1)


def _amount(default: float, doc: str) -> Key:
    return Key(default, doc, minimum=0)


def _norm(default: str) -> Key:
    return Key(default, 'Normalisation: "", "FrozenBN", "BN", "SyncBN" or "GN".')


def _pooler(head: str) -> dict[str, Key]:
    return {
        f"MODEL.{head}.POOLER_RESOLUTION": _count(14, "Side of the pooled feature map."),
        f"MODEL.{head}.POOLER_SAMPLING_RATIO": _amount(0, "Samples per bin side; 0 adapts."),
        f"MODEL.{head}.POOLER_TYPE": Key(
            "ROIAlignV2",
            "ROIAlignV2 is aligned to pixel centres.",
            choices=("ROIAlignV2", "ROIAlign", "ROIPool"),
        ),
    }


_BOX_LOSS = Key("smooth_l1", "Box regression loss.", choices=("smooth_l1", "giou", "diou", "ciou"))
_BOX_WEIGHTS = "Scales of the (dx, dy, dw, dh) regression targets."
_BETA = "Error at which the smooth L1 loss turns linear; 0 is plain L1."
_CLASSES = "Classes, without background. Unless set, it comes from the training set or weights."

KEYS: dict[str, Key] = {
    "VERSION": Key(2, "Version of the config layout.", minimum=2, maximum=2),
    "OUTPUT_DIR": Key("./output", "Folder for checkpoints, metrics and logs."),
    "SEED": Key(-1, "Fixes the whole run. If negative, one is drawn, logged and saved."),
    "CUDNN_BENCHMARK": Key(False, "Lets cuDNN time its algorithms; helps if image sizes are few."),
    "VIS_PERIOD": _amount(0, "Steps between training images sent to TensorBoard; 0 is never."),
    # The model as a whole
    "MODEL.META_ARCHITECTURE": Key("GeneralizedRCNN", "A name in META_ARCH_REGISTRY."),
    "MODEL.WEIGHTS": Key("", "A file, or an hf://, detectron2:// or https:// address."),
    "MODEL.DEVICE": Key("cuda", 'Defaults to "cpu" where there is no GPU.'),
    "MODEL.MASK_ON": Key(False, "Predicts instance masks."),
    "MODEL.KEYPOINT_ON": Key(False, "Predicts keypoints."),
    "MODEL.CLASS_NAMES": Key((), "The model's classes. Comes from the training set.", like=("",)),
    "MODEL.PIXEL_MEAN": Key([103.53, 116.28, 123.675], "Per channel, in INPUT.FORMAT's order."),
    "MODEL.PIXEL_STD": Key([1.0, 1.0, 1.0], "Per channel, in INPUT.FORMAT's order."),
    "MODEL.COMPILE": Key(False, "Runs the backbone through torch.compile."),
    # Backbone
    "MODEL.BACKBONE.NAME": Key("build_resnet_backbone", "A name in BACKBONE_REGISTRY."),
    "MODEL.BACKBONE.FREEZE_AT": _amount(2, "Stages not trained: 1 is the stem, 2 adds res2."),
    "MODEL.RESNETS.DEPTH": Key(50, "18, 34, 50, 101 or 152."),
    "MODEL.RESNETS.OUT_FEATURES": Key(["res4"], "Stages whose output is used."),
    "MODEL.RESNETS.NORM": _norm("FrozenBN"),
    "MODEL.RESNETS.NUM_GROUPS": _count(1, "More than 1 makes a ResNeXt."),
    "MODEL.RESNETS.WIDTH_PER_GROUP": _count(64, "Channels per group in res2's 3x3 layers."),
    "MODEL.RESNETS.STRIDE_IN_1X1": Key(True, "True for MSRA's weights, false for timm's."),
    "MODEL.RESNETS.RES5_DILATION": Key(1, "2 dilates res5 and keeps res4's resolution."),
    "MODEL.RESNETS.RES2_OUT_CHANNELS": _count(256, "Use 64 for depths 18 and 34."),
    "MODEL.RESNETS.STEM_OUT_CHANNELS": _count(64, "Channels out of the stem."),
    "MODEL.TIMM.NAME": Key("", "The timm model of build_timm_fpn_backbone."),
    "MODEL.TIMM.PRETRAINED": Key(True, "Starts from timm's weights unless MODEL.WEIGHTS is set."),
    "MODEL.TIMM.NORM": Key("FrozenBN", "What its BatchNorms become.", choices=("FrozenBN", "BN")),
    "MODEL.FPN.IN_FEATURES": Key([], "Backbone stages, finest first.", like=[""]),
    "MODEL.FPN.OUT_CHANNELS": _count(256, "Channels of every level."),
    "MODEL.FPN.NORM": _norm(""),
    "MODEL.FPN.FUSE_TYPE": Key("sum", "How levels are merged.", choices=("sum", "avg")),
    # Proposals
    "MODEL.ANCHOR_GENERATOR.NAME": Key(
        "DefaultAnchorGenerator", "A name in ANCHOR_GENERATOR_REGISTRY."
    ),
    "MODEL.ANCHOR_GENERATOR.SIZES": Key(
        [[32, 64, 128, 256, 512]], "Square roots of anchor areas: a list per level, or one for all."
    ),
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": Key([[0.5, 1.0, 2.0]], "Height over width, likewise."),
    "MODEL.ANCHOR_GENERATOR.OFFSET": _fraction(0.0, "Anchor centre within its cell, in strides."),
    "MODEL.PROPOSAL_GENERATOR.NAME": Key("RPN", "A name in PROPOSAL_GENERATOR_REGISTRY."),
    "MODEL.PROPOSAL_GENERATOR.MIN_SIZE": _amount(0, "Smaller proposals are dropped, in pixels."),
    "MODEL.RPN.HEAD_NAME": Key("StandardRPNHead", "A name in RPN_HEAD_REGISTRY."),
    "MODEL.RPN.IN_FEATURES": Key(["res4"], "Levels that proposals come from."),
    "MODEL.RPN.CONV_DIMS": Key([-1], "Channels of each hidden 3x3 layer; -1 keeps the input's."),
    "MODEL.RPN.BOUNDARY_THRESH": Key(-1, "Ignores anchors this far outside the image; -1 is off."),
    "MODEL.RPN.IOU_THRESHOLDS": Key([0.3, 0.7], "Cut anchors into bands by IoU with an object."),
    "MODEL.RPN.IOU_LABELS": Key([0, -1, 1], "Per band: 0 background, -1 ignored, 1 object."),
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": _count(256, "Anchors in the loss."),
    "MODEL.RPN.POSITIVE_FRACTION": _fraction(0.5, "Largest share of those that are objects."),
    "MODEL.RPN.LOSS_WEIGHT": _amount(1.0, "Weight of both RPN losses."),
    "MODEL.RPN.BBOX_REG_LOSS_TYPE": _BOX_LOSS,
    "MODEL.RPN.BBOX_REG_LOSS_WEIGHT": _amount(1.0, "Further weight of the box loss."),
    "MODEL.RPN.BBOX_REG_WEIGHTS": Key((1.0, 1.0, 1.0, 1.0), _BOX_WEIGHTS),
    "MODEL.RPN.SMOOTH_L1_BETA": _amount(0.0, _BETA),
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": _count(12000, "Proposals per level before NMS, in training."),
    "MODEL.RPN.PRE_NMS_TOPK_TEST": _count(6000, "Proposals per level before NMS, in inference."),
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": _count(2000, "Proposals per image after NMS, in training."),
    "MODEL.RPN.POST_NMS_TOPK_TEST": _count(1000, "Proposals per image after NMS, in inference."),
    "MODEL.RPN.NMS_THRESH": _fraction(0.7, "IoU at which proposals suppress each other."),
    # Heads
    "MODEL.ROI_HEADS.NAME": Key(
        "Res5ROIHeads", "A name in ROI_HEADS_REGISTRY. The default, C4, is absent: set this."
    ),
    "MODEL.ROI_HEADS.NUM_CLASSES": _count(Unset(80), _CLASSES),
    "MODEL.ROI_HEADS.IN_FEATURES": Key(["res4"], "Levels that regions are pooled from."),
    "MODEL.ROI_HEADS.IOU_THRESHOLDS": Key([0.5], "Cut proposals into bands by IoU with an object."),
    "MODEL.ROI_HEADS.IOU_LABELS": Key([0, 1], "Per band: 0 background, -1 ignored, 1 object."),
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": _count(512, "Proposals in the loss."),
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": _fraction(0.25, "Largest share that are objects."),
    "MODEL.ROI_HEADS.PROPOSAL_APPEND_GT": Key(True, "Adds the true boxes to the proposals."),
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": _fraction(0.05, "Lowest score of a detection."),
    "MODEL.ROI_HEADS.NMS_THRESH_TEST": _fraction(0.5, "IoU at which detections are merged."),
    "MODEL.ROI_BOX_HEAD.NAME": Key("", "A name in ROI_BOX_HEAD_REGISTRY."),
    **_pooler("ROI_BOX_HEAD"),
    "MODEL.ROI_BOX_HEAD.NUM_CONV": _amount(0, "3x3 layers."),
    "MODEL.ROI_BOX_HEAD.CONV_DIM": _count(256, "Their channels."),
    "MODEL.ROI_BOX_HEAD.NORM": _norm(""),
    "MODEL.ROI_BOX_HEAD.NUM_FC": _amount(0, "Fully connected layers."),
    "MODEL.ROI_BOX_HEAD.FC_DIM": _count(1024, "Their width."),
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": Key(False, "One box for all classes."),
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": _BOX_LOSS,
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT": _amount(1.0, "Weight of the box loss."),
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": Key((10.0, 10.0, 5.0, 5.0), _BOX_WEIGHTS),
    "MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA": _amount(0.0, _BETA),
    "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": Key(False, "Later heads train on refined boxes."),
    "MODEL.ROI_BOX_CASCADE_HEAD.IOUS": Key((0.5, 0.6, 0.7), "IoU that makes an object, by stage."),
    "MODEL.ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS": Key(
        ((10.0, 10.0, 5.0, 5.0), (20.0, 20.0, 10.0, 10.0), (30.0, 30.0, 15.0, 15.0)), _BOX_WEIGHTS
    ),
    "MODEL.ROI_MASK_HEAD.NAME": Key(
        "MaskRCNNConvUpsampleHead", "A name in ROI_MASK_HEAD_REGISTRY."
    ),
    **_pooler("ROI_MASK_HEAD"),
    "MODEL.ROI_MASK_HEAD.NUM_CONV": _amount(0, "3x3 layers before the upsampling."),
    "MODEL.ROI_MASK_HEAD.CONV_DIM": _count(256, "Their channels."),
    "MODEL.ROI_MASK_HEAD.NORM": _norm(""),
    "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": Key(False, "One mask for all classes."),
    "MODEL.ROI_KEYPOINT_HEAD.NAME": Key(
        "KRCNNConvDeconvUpsampleHead", "A name in ROI_KEYPOINT_HEAD_REGISTRY."
    ),
    **_pooler("ROI_KEYPOINT_HEAD"),
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": Key((512,) * 8, "Channels of each 3x3 layer."),
    "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": _count(17, "Keypoints per object."),
    "MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE": _amount(1, "Others are not trained on."),
    "MODEL.ROI_KEYPOINT_HEAD.NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS": Key(
        True, "If false, the loss is divided by the most keypoints that a batch could hold."
    ),
    "MODEL.ROI_KEYPOINT_HEAD.LOSS_WEIGHT": _amount(1.0, "Weight of the keypoint loss."),
    "MODEL.RETINANET.NUM_CLASSES": _count(Unset(80), _CLASSES),
    "MODEL.RETINANET.IN_FEATURES": Key(["p3", "p4", "p5", "p6", "p7"], "Levels to detect on."),
    "MODEL.RETINANET.NUM_CONVS": _amount(4, "3x3 layers in each tower."),
    "MODEL.RETINANET.NORM": _norm(""),
    "MODEL.RETINANET.PRIOR_PROB": _fraction(0.01, "Score of every anchor at the start."),
    "MODEL.RETINANET.IOU_THRESHOLDS": Key([0.4, 0.5], "Cut anchors into bands by IoU."),
    "MODEL.RETINANET.IOU_LABELS": Key([0, -1, 1], "Per band: 0 background, -1 ignored, 1 object."),
    "MODEL.RETINANET.FOCAL_LOSS_ALPHA": Key(0.25, "Weight of objects against background."),
    "MODEL.RETINANET.FOCAL_LOSS_GAMMA": _amount(2.0, "How much easy anchors are discounted."),
    "MODEL.RETINANET.BBOX_REG_LOSS_TYPE": _BOX_LOSS,
    "MODEL.RETINANET.BBOX_REG_WEIGHTS": Key((1.0, 1.0, 1.0, 1.0), _BOX_WEIGHTS),
    "MODEL.RETINANET.SMOOTH_L1_LOSS_BETA": _amount(0.1, _BETA),
    "MODEL.RETINANET.SCORE_THRESH_TEST": _fraction(0.05, "Lowest score of a detection."),
    "MODEL.RETINANET.TOPK_CANDIDATES_TEST": _count(1000, "Detections per level before NMS."),
    "MODEL.RETINANET.NMS_THRESH_TEST": _fraction(0.5, "IoU at which detections are merged."),
    # Data
    "INPUT.FORMAT": Key("BGR", "Channels that the model takes.", choices=("BGR", "RGB", "L")),
    "INPUT.MASK_FORMAT": Key(
        "polygon",
        "How masks are held in training. An image with RLE always uses bitmasks.",
        choices=("polygon", "bitmask"),
    ),
    "INPUT.MIN_SIZE_TRAIN": Key((800,), "Short sides that training images are resized to."),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": Key(
        "choice", "One of those sizes, or any between two.", choices=("choice", "range")
    ),
    "INPUT.MAX_SIZE_TRAIN": _count(1333, "Longest side in training."),
    "INPUT.MIN_SIZE_TEST": _amount(800, "Short side in inference; 0 keeps the size."),
    "INPUT.MAX_SIZE_TEST": _count(1333, "Longest side in inference."),
    "INPUT.RANDOM_FLIP": Key(
        "horizontal", "Flips half the training images.", choices=("horizontal", "vertical", "none")
    ),
    "INPUT.CROP.ENABLED": Key(False, "Crops training images before resizing them."),
    "INPUT.CROP.TYPE": Key(
        "relative_range",
        "What SIZE means: see RandomCrop.",
        choices=("relative_range", "relative", "absolute", "absolute_range"),
    ),
    "INPUT.CROP.SIZE": Key([0.9, 0.9], "Height and width of the crop."),
    "INPUT.COLOR_JITTER.BRIGHTNESS": _fraction(0.0, "0.2 scales brightness by 0.8 to 1.2."),
    "INPUT.COLOR_JITTER.CONTRAST": _fraction(0.0, "Likewise for contrast."),
    "INPUT.COLOR_JITTER.SATURATION": _fraction(0.0, "Likewise for saturation."),
    "DATASETS.TRAIN": Key((), "Training sets: registered names, or paths.", like=("",)),
    "DATASETS.TEST": Key((), "Sets to evaluate on: registered names, or paths.", like=("",)),
    "DATASETS.VAL_FRACTION": _fraction(0.2, "Share of an unsplit set that PATH@val holds."),
    "DATASETS.SPLIT_SEED": Key(0, "Picks which images those are."),
    "DATASETS.CROWD_AS_OBJECTS": Key(False, "Reads annotations marked iscrowd as plain objects."),
    "DATALOADER.NUM_WORKERS": _amount(4, "Loader processes per rank, up to its share of cores."),
    "DATALOADER.ASPECT_RATIO_GROUPING": Key(True, "Keeps wide and tall images apart."),
    "DATALOADER.FILTER_EMPTY_ANNOTATIONS": Key(True, "Does not train on images with no object."),
    "DATALOADER.SAMPLER_TRAIN": Key(
        "TrainingSampler",
        "The second shows rare classes more often.",
        choices=("TrainingSampler", "RepeatFactorTrainingSampler"),
    ),
    "DATALOADER.REPEAT_THRESHOLD": _fraction(0.0, "A class in fewer images than this is rare."),
    "DATALOADER.REPEAT_SQRT": Key(True, "Takes the square root of each repeat factor."),
    "DATALOADER.MAX_CORRUPT_IMAGES": _amount(10, "Unreadable training images to skip at most."),
    # Training
    "SOLVER.IMS_PER_BATCH": _count(16, "Images per step, over all workers."),
    "SOLVER.MICRO_BATCH_SIZE": _amount(0, "Most images in one forward pass; 0 is a rank's share."),
    "SOLVER.MAX_ITER": _amount(40000, "Steps to train for."),
    "SOLVER.EPOCHS": _amount(0.0, "If set, replaces MAX_ITER, and STEPS keep their proportions."),
    "SOLVER.REFERENCE_WORLD_SIZE": _amount(
        0, "If set, the batch, rate and schedule are scaled from this many workers to yours."
    ),
    "SOLVER.OPTIMIZER": Key("SGD", "The optimizer.", choices=("SGD", "AdamW")),
    "SOLVER.BASE_LR": _amount(0.001, "Learning rate."),
    "SOLVER.BIAS_LR_FACTOR": _amount(1.0, "Multiplies the rate of biases."),
    "SOLVER.MOMENTUM": _fraction(0.9, "SGD's momentum, or AdamW's first beta."),
    "SOLVER.NESTEROV": Key(False, "Nesterov momentum, for SGD."),
    "SOLVER.WEIGHT_DECAY": _amount(0.0001, "Weight decay."),
    "SOLVER.WEIGHT_DECAY_NORM": _amount(0.0, "Weight decay of normalisation layers."),
    "SOLVER.WEIGHT_DECAY_BIAS": Key(None, "Of biases, if it differs.", like=0.0, minimum=0),
    "SOLVER.LR_SCHEDULER_NAME": Key(
        "WarmupMultiStepLR", "The schedule.", choices=("WarmupMultiStepLR", "WarmupCosineLR")
    ),
    "SOLVER.STEPS": Key((30000,), "Steps at which the rate is multiplied by GAMMA."),
    "SOLVER.GAMMA": _amount(0.1, "Factor of each drop in the rate."),
    "SOLVER.BASE_LR_END": _amount(0.0, "Rate at the end of the cosine schedule."),
    "SOLVER.WARMUP_ITERS": _amount(1000, "Steps of warm-up."),
    "SOLVER.WARMUP_FACTOR": _amount(0.001, "Share of the rate that warm-up starts at."),
    "SOLVER.WARMUP_METHOD": Key("linear", "Shape of the warm-up.", choices=("linear", "constant")),
    "SOLVER.CLIP_GRADIENTS.ENABLED": Key(False, "Clips gradients before each update."),
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": Key(
        "value",
        "Each element, each parameter's norm, or the norm of all.",
        choices=("value", "norm", "full_model"),
    ),
    "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": _amount(1.0, "The limit."),
    "SOLVER.CLIP_GRADIENTS.NORM_TYPE": _amount(2.0, "Order of the norm."),
    "SOLVER.AMP.ENABLED": Key(False, "Trains in mixed precision."),
    "SOLVER.AMP.DTYPE": Key("float16", "Its low precision.", choices=("float16", "bfloat16")),
    "SOLVER.EMA.ENABLED": Key(False, "Evaluates and saves a moving average of the weights."),
    "SOLVER.EMA.DECAY": _fraction(0.999, "Share of the average kept at each step."),
    "SOLVER.CHECKPOINT_PERIOD": _amount(
        5000, "Steps between checkpoints; 0 saves at the end only."
    ),
    "SOLVER.CHECKPOINTS_TO_KEEP": _amount(0, "Periodic checkpoints to keep; 0 keeps all."),
    # Evaluation
    "TEST.EVAL_PERIOD": _amount(0, "Steps between evaluations; 0 evaluates at the end only."),
    "TEST.LOSS_PERIOD": _amount(0, "Steps between measurements of validation_loss; 0 is never."),
    "TEST.METRIC": Key("", 'What "best" means. Defaults to segm/AP with masks, else bbox/AP.'),
    "TEST.METRIC_MODE": Key(
        "auto", "auto minimises a loss and maximises the rest.", choices=("auto", "max", "min")
    ),
    "TEST.SAVE_BEST": Key(False, "Keeps model_best.pth."),
    "TEST.EARLY_STOP_PATIENCE": _amount(0, "Stops after this many scores with no gain; 0 is off."),
    "TEST.DRY_RUN": Key(True, "Rehearses evaluation on one batch before the first step."),
    "TEST.IMS_PER_BATCH": _count(1, "Images per worker in one forward pass of evaluation."),
    "TEST.DETECTIONS_PER_IMAGE": _count(100, "Most detections per image; also the scorer's cap."),
    "TEST.KEYPOINT_OKS_SIGMAS": Key([], "Tolerance per keypoint; empty is COCO's.", like=[0.0]),
    "TEST.EXPECTED_RESULTS": Key([], "[task, metric, value, tolerance] rows that must hold."),
}

# Detectron2's keys for features that d2lite lacks. Each is accepted at its default only.
_ABSENT: dict[str, dict[str, Any]] = {
    "precomputed proposals": {
        "MODEL.LOAD_PROPOSALS": False,
        "DATASETS.PROPOSAL_FILES_TRAIN": (),
        "DATASETS.PROPOSAL_FILES_TEST": (),
        "DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TRAIN": 2000,
        "DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST": 1000,
    },
    "rotated boxes": {"MODEL.ANCHOR_GENERATOR.ANGLES": [[-90, 0, 90]]},
    "deformable convolutions": {
        "MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False] * 4,
        "MODEL.RESNETS.DEFORM_MODULATED": False,
        "MODEL.RESNETS.DEFORM_NUM_GROUPS": 1,
    },
    "federated or sigmoid loss": {
        "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
        "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
        "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": 0.5,
        "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": 50,
    },
    "semantic segmentation": {
        "MODEL.SEM_SEG_HEAD.NAME": "SemSegFPNHead",
        "MODEL.SEM_SEG_HEAD.IN_FEATURES": ["p2", "p3", "p4", "p5"],
        "MODEL.SEM_SEG_HEAD.IGNORE_VALUE": 255,
        "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 54,
        "MODEL.SEM_SEG_HEAD.CONVS_DIM": 128,
        "MODEL.SEM_SEG_HEAD.COMMON_STRIDE": 4,
        "MODEL.SEM_SEG_HEAD.NORM": "GN",
        "MODEL.SEM_SEG_HEAD.LOSS_WEIGHT": 1.0,
    },
    "panoptic segmentation": {
        "MODEL.PANOPTIC_FPN.INSTANCE_LOSS_WEIGHT": 1.0,
        "MODEL.PANOPTIC_FPN.COMBINE.ENABLED": True,
        "MODEL.PANOPTIC_FPN.COMBINE.OVERLAP_THRESH": 0.5,
        "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT": 4096,
        "MODEL.PANOPTIC_FPN.COMBINE.INSTANCES_CONFIDENCE_THRESH": 0.5,
    },
    "test-time augmentation": {
        "TEST.AUG.ENABLED": False,
        "TEST.AUG.MIN_SIZES": tuple(range(400, 1300, 100)),
        "TEST.AUG.MAX_SIZE": 4000,
        "TEST.AUG.FLIP": True,
    },
    "precise BN": {"TEST.PRECISE_BN.ENABLED": False, "TEST.PRECISE_BN.NUM_ITER": 200},
    "fixed-gamma or rescaled schedule": {"SOLVER.NUM_DECAYS": 3, "SOLVER.RESCALE_INTERVAL": False},
    "global settings": {"GLOBAL.HACK": 1.0, "FLOAT32_PRECISION": ""},
}
UNSUPPORTED = {
    key: Key(default, feature) for feature, keys in _ABSENT.items() for key, default in keys.items()
}


def convert_for_key(key: str, value: Any) -> Any:
    """`value` as `key` holds it, or a UserError that says what the key takes."""
    definition = KEYS.get(key) or UNSUPPORTED[key]
    if isinstance(value, Unset) or (definition.default is None and guess(value) is None):
        return guess(value)
    try:
        result = convert(value, definition.default if definition.like is None else definition.like)
        if key == "SOLVER.STEPS":  # often computed, as 0.7 * MAX_ITER
            result = tuple(math.ceil(round(step, 6)) for step in result)
        elif key == "INPUT.MIN_SIZE_TRAIN":
            result = tuple(to_int(item) for item in result)
        _check_range(result, definition)
    except (ValueError, OverflowError) as expected:
        raise UserError(f"{key} takes {expected}, not {guess(value)!r}.") from None
    if key in UNSUPPORTED and result != definition.default:
        raise UserError(
            f"{key} is set to {result!r}, but d2lite has no {definition.doc}.\n"
            f"Remove the key, or leave it at {definition.default!r}."
        )
    return _chosen(key, result, definition.choices) if definition.choices else result


def _check_range(value: Any, definition: Key) -> None:
    if definition.minimum is not None and value < definition.minimum:
        raise ValueError(f"a number of at least {definition.minimum}")
    if definition.maximum is not None and value > definition.maximum:
        raise ValueError(f"a number of at most {definition.maximum}")


def _chosen(key: str, value: str, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if choice.lower() == value.lower():
            return choice
    raise UserError(f"{key} cannot be {value!r}. {suggest(value, choices)}")
