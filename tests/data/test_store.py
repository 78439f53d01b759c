"""What a read of a dataset depends on, and what its fingerprint covers."""

import copy
import gc
import json
from pathlib import Path

import pytest
import torch

from d2lite.data import (
    DatasetCatalog,
    MetadataCatalog,
    build_detection_test_loader,
    get_detection_dataset_dicts,
)
from d2lite.data.annotations.configuring import datasets_in_catalog, load_for_config
from d2lite.data.annotations.store import load_dataset
from d2lite.data.datasets import register_dataset
from d2lite.evaluation import COCOEvaluator, inference_on_dataset
from d2lite.evaluation.coco_evaluation import split_off_detections
from d2lite.modeling.architectures import attach_description
from tests.helpers import perfect_detections, refused, with_options, write_json

OWN = ["circle", "square", "triangle"]
REVERSED = "MODEL.CLASS_NAMES triangle,square,circle"


@pytest.fixture
def held_out(shapes):
    register_dataset("held_out", shapes / "train.json", split="val")
    return "held_out"


class Oracle(torch.nn.Module):
    """Predicts the labels, with its classes numbered as a config says."""

    def __init__(self, cfg, name):
        super().__init__()
        self.records = {each["image_id"]: each for each in load_for_config(cfg, name).records}

    def forward(self, inputs):
        return [{"instances": perfect_detections(self.records[x["image_id"]])} for x in inputs]


def test_a_config_leaves_no_trace_in_later_reads(cfg, held_out, log):
    before = DatasetCatalog.get(held_out)
    metadata = copy.deepcopy(MetadataCatalog.get(held_out).as_dict())
    assert metadata["thing_classes"] == OWN and len(before) == 2
    other = with_options(cfg, f"{REVERSED} DATASETS.VAL_FRACTION 0.5")
    assert len(build_detection_test_loader(other, held_out).dataset) == 6
    assert MetadataCatalog.get(held_out).as_dict() == metadata
    assert DatasetCatalog.get(held_out) == before
    assert "use predictor.metadata" in log.text


def test_within_a_block_calls_with_no_config_read_as_it_says(cfg, held_out):
    other = with_options(cfg, f"{REVERSED} DATASETS.VAL_FRACTION 0.5")
    with datasets_in_catalog(other, [held_out]):
        assert get_detection_dataset_dicts(held_out) == list(
            load_for_config(other, held_out).records
        )
        assert MetadataCatalog.get(held_out).thing_classes == OWN[::-1]
        assert MetadataCatalog.get(held_out).thing_dataset_id_to_contiguous_id == {3: 0, 2: 1, 1: 2}
    assert MetadataCatalog.get(held_out).thing_classes == OWN
    assert len(DatasetCatalog.get(held_out)) == 2


@pytest.mark.parametrize("mapper", [None, lambda record: {"image_id": record["image_id"]}])
def test_an_evaluator_with_no_config_follows_its_own_loader(cfg, held_out, mapper):
    first = with_options(cfg, f"{REVERSED} DATASETS.VAL_FRACTION 0.5")
    second = with_options(cfg, "DATASETS.SPLIT_SEED 7 DATASETS.SPLIT_BY name")
    loaders = [build_detection_test_loader(each, held_out, mapper) for each in (first, second)]
    evaluator = COCOEvaluator(held_out)
    for each, loader, images in zip((first, second), loaders, (6, 3)):
        model = Oracle(each, held_out)
        assert inference_on_dataset(model, loader, evaluator)["bbox"]["AP"] == pytest.approx(100)
        evaluator.reset()
        for batch in loader:
            for sample, output in zip(batch, model(batch)):
                evaluator.process([sample], [output])
        results, [scored] = split_off_detections(evaluator.evaluate())
        assert results["bbox"]["AP"] == pytest.approx(100)
        assert len(scored.images) == images


def test_an_evaluator_that_is_given_a_config_follows_it(cfg, held_out):
    cfg = with_options(cfg, f"{REVERSED} DATASETS.VAL_FRACTION 0.5")
    model = Oracle(cfg, held_out)
    results = inference_on_dataset(
        model, [list(model.records.values())], COCOEvaluator(held_out, cfg)
    )
    assert results["bbox"]["AP"] == pytest.approx(100)


def test_the_models_own_names_win_over_the_loaders(cfg, held_out, shapes):
    trained = with_options(cfg, REVERSED)
    model = attach_description(Oracle(trained, held_out), trained)
    evaluator = COCOEvaluator(held_out, output_dir="out")
    results = inference_on_dataset(model, build_detection_test_loader(cfg, held_out), evaluator)
    assert results["bbox"]["AP"] == pytest.approx(100)
    written = json.loads(Path("out/coco_instances_results.json").read_text())
    labels = json.loads((shapes / "train.json").read_text())["annotations"]
    labels = [each for each in labels if each["image_id"] in model.records]
    assert [each["category_id"] for each in written] == [each["category_id"] for each in labels]


def score_on_this_rank(cfg, name):
    loader = build_detection_test_loader(cfg, name)
    return inference_on_dataset(Oracle(cfg, name), loader, COCOEvaluator(name))["bbox"]["AP"]


@pytest.mark.slow
def test_a_rank_with_no_image_gets_the_same_score(cfg, shapes, on_ranks):
    cfg = with_options(cfg, f"{REVERSED} DATASETS.VAL_FRACTION 0.15 DATASETS.SPLIT_BY name")
    scores = on_ranks(3, score_on_this_rank, cfg, f"{shapes}/train.json@val")
    assert scores == pytest.approx([100] * 3)


LABELS = {
    "images": [{"id": n, "file_name": f"{n}.png", "width": 50, "height": 40} for n in (1, 2)],
    "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    "annotations": [
        {"image_id": image, "category_id": kind, "bbox": [x, 2, 9, 9], "area": 40}
        | {"segmentation": [[x, 2, x + 9, 2, x, 11]], "keypoints": [x, 3, 2]}
        for image, kind, x in ((1, 1, 0), (1, 2, 10), (2, 2, 20))
    ],
}


def stats_after(change, name="labels.json"):
    labels = copy.deepcopy(LABELS)
    change(labels)
    return load_dataset(write_json(name, labels)).stats


def swap_ids(section, reference):
    def swap(labels):
        for items, key in ((labels[section], "id"), (labels["annotations"], reference)):
            for each in items:
                each[key] = 3 - each[key]

    return swap


@pytest.mark.parametrize(
    ("section", "fields"),
    [
        ("categories", {"name": "cow"}),
        ("images", {"file_name": "3.png"}),
        ("images", {"width": 51}),
        ("annotations", {"category_id": 2}),
        ("annotations", {"image_id": 2}),
        ("annotations", {"bbox": [0, 2, 9, 9.5]}),
        ("annotations", {"area": 41}),
        ("annotations", {"segmentation": [[0, 2, 9, 2, 9, 11]]}),
        ("annotations", {"keypoints": [0, 3, 1]}),
        ("annotations", {"iscrowd": 1}),
    ],
    ids=str,
)
def test_any_change_of_a_label_changes_the_fingerprint(section, fields):
    changed = stats_after(lambda labels: labels[section][0].update(fields))
    assert changed.fingerprint != stats_after(len).fingerprint


def test_the_fingerprint_tells_an_oriented_box_from_its_mirror_image():
    def tilted(angle):
        box = {"rbox": [9, 9, 8, 4, angle], "segmentation": []}
        return stats_after(lambda labels: labels["annotations"][0].update(box))

    assert tilted(30).fingerprint != tilted(-30).fingerprint


def test_place_ids_and_order_leave_the_fingerprint_as_it_is():
    first = stats_after(len)
    for same in (
        stats_after(len, "elsewhere/other.json"),
        stats_after(swap_ids("categories", "category_id")),
        stats_after(lambda labels: labels["annotations"].reverse()),
        stats_after(lambda labels: labels["annotations"][0].update(bbox=[0.0, "2", 9, 9])),
    ):
        assert (same.fingerprint, same.ordered_fingerprint) == (
            first.fingerprint,
            first.ordered_fingerprint,
        )
    reordered = stats_after(swap_ids("images", "image_id"))
    assert reordered.fingerprint == first.fingerprint
    assert reordered.ordered_fingerprint != first.ordered_fingerprint


def test_the_summary_counts_by_name():
    summary = load_dataset(write_json("labels.json", LABELS)).summary()
    assert summary == {
        "fingerprint": "9f1f9d7ac037",
        "images": 2,
        "objects": 3,
        "objects_by_class": {"cat": 1, "dog": 2},
    }


def test_the_garbage_collector_runs_again_after_a_failed_read():
    with refused("category_id is 9"):
        stats_after(lambda labels: labels["annotations"][0].update(category_id=9))
    assert gc.isenabled()
