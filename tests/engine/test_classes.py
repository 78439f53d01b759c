"""Sources and classes from training to fine-tuning, resuming, evaluating and predicting."""

import json
from pathlib import Path

import pytest
import torch

import d2lite
from d2lite.cli import check, predict
from d2lite.config.class_map import CLASS_MAP
from d2lite.data import DatasetCatalog, MetadataCatalog
from d2lite.data.annotations.store import load_dataset
from d2lite.engine import DefaultPredictor, DefaultTrainer
from d2lite.engine.startup.arguments import Request
from d2lite.engine.startup.recipe import config_for
from d2lite.export import export_model
from d2lite.modeling.output_classes import OutputClasses
from d2lite.structures import Boxes, Instances
from tests.helpers import assert_same_weights, refused, saved, train, with_options, write_json
from tools.chaos.faulty_job import TINY_RECIPE

pytestmark = pytest.mark.slow

QUICK = "SOLVER.MAX_ITER 2 SOLVER.CHECKPOINT_PERIOD 1 TEST.DRY_RUN false TEST.EVAL_PERIOD 0"


def export(shapes, path, names, images=slice(None)):
    """The training shapes, with only the classes that have a name in `names`, a text of three."""
    labels = json.loads((shapes / "train.json").read_text())
    renamed = [{**each, "name": name} for each, name in zip(labels["categories"], names.split())]
    labels["categories"] = [each for each in renamed if each["name"] != "-"]
    labels["images"] = labels["images"][images]
    classes, ids = ({each["id"] for each in labels[key]} for key in ("categories", "images"))
    labels["annotations"] = [
        e for e in labels["annotations"] if e["category_id"] in classes and e["image_id"] in ids
    ]
    return f"{write_json(path, labels)}::{shapes}/train"


@pytest.fixture(scope="module")
def street(shapes, tmp_path_factory):
    """A model of person, car and truck, and its labels."""
    folder = tmp_path_factory.mktemp("street")
    data = export(shapes, folder / "street.json", "person car truck")
    run = d2lite.train(data, config_file=TINY_RECIPE, output=folder, overrides=QUICK)
    return str(run.weights), data


def plan_of(cfg, data, options=""):
    cfg = with_options(cfg, f"DATASETS.TRAIN {data} DATASETS.TEST [] {options}")
    return DefaultTrainer(cfg).plan


def test_the_recipe_is_fitted_to_all_sources_and_registered_ones_too(shapes, capsys):
    more = export(shapes, "more.json", "- - kite", slice(10, None))
    records = list(load_dataset(export(shapes, "own.json", "cat dog -", slice(12))).records)
    DatasetCatalog.register("own", lambda: records)
    MetadataCatalog.get("own").thing_classes = ["cat", "dog"]
    cfg = config_for(Request(data=["own", more, str(shapes / "val.json")]))
    assert "for 14 training images" in capsys.readouterr().err
    assert cfg.RECIPE.NAME and cfg.DATASETS.IGNORE_CROWDS
    alone = config_for(Request(data="own", opts=["DATASETS.TEST", "own"]))
    assert alone.DATASETS.TRAIN == ("own",) and alone.RECIPE.NAME


def test_check_takes_the_same_sources_and_flags(shapes, capsys):
    first = export(shapes, "first.json", "person car -", slice(9))
    second = export(shapes, "second.json", "- truck sign", slice(7, None))
    flags = ["--classes", "person,vehicle=car+truck", "--ignore-classes", "sign"]
    check.main([first, "--data", second, *flags, "--no-estimate", "SEED", "1"])
    said = capsys.readouterr().out
    assert "used once with the later labels" in said and "say nothing about 'person'" in said
    assert "'sign', read as regions to ignore" in said and "\nvehicle " in said


def test_fine_tuning_keeps_a_class_that_the_photos_lack(cfg, shapes, street):
    start = f"MODEL.WEIGHTS {street[0]}"
    plan = plan_of(cfg, export(shapes, "new.json", "bus car -"), start)
    assert plan.class_names == ("person", "car", "truck", "bus")
    assert plan.train[0].records[0]["unlabelled_classes"] == [0, 2]
    other_task = plan_of(cfg, export(shapes, "pets.json", "cat dog -"), start)
    assert other_task.class_names == ("cat", "dog")
    chosen = plan_of(cfg, export(shapes, "new.json", "bus car -"), f"{start} {CLASS_MAP} bus,truck")
    assert chosen.class_names == ("bus", "truck")
    data = export(shapes, "new.json", "bus car -")
    complete = plan_of(cfg, data, f"{start} DATASETS.FULLY_LABELLED {data}")
    assert "unlabelled_classes" not in complete.train[0].records[0]
    with refused("FULLY_LABELLED names old.json, which is not a source"):
        plan_of(cfg, data, "DATASETS.FULLY_LABELLED old.json")
    with refused("'buss', which is not a class.*Did you mean 'bus'"):
        plan_of(cfg, export(shapes, "new.json", "bus car -"), f"{CLASS_MAP} buss")


def test_a_renamed_or_merged_class_keeps_what_the_weights_learnt(cfg, shapes, street):
    data = export(shapes, "people.json", "person - -")
    options = f"DATASETS.TRAIN {data} DATASETS.TEST [] {CLASS_MAP} vehicle=truck+car,walker=person"
    trainer = DefaultTrainer(with_options(cfg, f"MODEL.WEIGHTS {street[0]} {options}"))
    trainer.resume_or_load(resume=False)
    assert trainer.plan.train[0].records[0]["unlabelled_classes"] == [0]
    rows = "roi_heads.box_predictor.cls_score.weight"
    before = saved(Path(street[0]).parent)["model"][rows]
    assert torch.equal(trainer.model.state_dict()[rows], before[[2, 0, 3]])


def test_a_fine_tuned_run_resumes_as_the_same_run(cfg, shapes, street):
    data = export(shapes, "new.json", "sign car -")
    cfg = with_options(cfg, f"{QUICK} MODEL.WEIGHTS {street[0]} DATASETS.TRAIN {data}")
    cfg = with_options(cfg, "DATASETS.TEST []")
    ignoring = "DATASETS.IGNORE_CLASSES sign"
    train(cfg, f"OUTPUT_DIR whole {ignoring}")
    train(cfg, f"OUTPUT_DIR cut {ignoring}", crash_at=1)
    train(cfg, "OUTPUT_DIR cut", resume=True)
    assert_same_weights("whole", "cut")
    assert saved("cut")["class_names"] == ["person", "car", "truck"]


def test_a_stored_run_goes_on_teaching_crowds_as_background(stored_run):
    stored_run.DATASETS.IGNORE_CROWDS = True  # as its recipe now says
    trainer = DefaultTrainer(stored_run)
    trainer.resume_or_load(resume=True)
    assert not trainer.cfg.DATASETS.IGNORE_CROWDS


def test_the_checkpoint_remembers_the_class_map(cfg, shapes, log):
    data = export(shapes, "street.json", "sign car truck")
    options = {"config_file": TINY_RECIPE, "overrides": QUICK}
    run = d2lite.train(
        data, classes={"vehicle": ["car", "truck"]}, ignore_classes="sign", **options
    )
    assert run.load().class_names == ["vehicle"]
    report = d2lite.evaluate(run.weights, data=f"{data}@val")
    assert report["results"]["bbox"]["AP"] == run.scores["bbox"]["AP"]
    plan = plan_of(cfg, data, f"MODEL.WEIGHTS {run.weights} OUTPUT_DIR second")
    assert plan.class_names == ("vehicle",)
    assert any("ignored_regions" in record for record in plan.train[0].records)
    start, more = f"MODEL.WEIGHTS {run.weights}", export(shapes, "more.json", "bus car truck")
    wider = plan_of(cfg, more, f"{start} OUTPUT_DIR third {CLASS_MAP} bus,vehicle")
    assert wider.cfg.DATASETS.CLASS_MAP == ("bus", "vehicle=vehicle+car+truck")
    assert wider.train[0].stats.objects == load_dataset(more).stats.objects
    cars = plan_of(cfg, more, f"{start} OUTPUT_DIR third {CLASS_MAP} vehicle=car")
    assert cars.cfg.DATASETS.CLASS_MAP == ("vehicle=car",)
    command = f"{QUICK} {start} DATASETS.TRAIN {more} DATASETS.TEST [] {CLASS_MAP} bus,vehicle"
    train(cfg, f"{command} OUTPUT_DIR cut", crash_at=1)
    train(cfg, f"{command} OUTPUT_DIR cut", resume=True)
    assert saved("cut")["datasets"]["train"][0]["objects"] == wider.train[0].stats.objects
    plan_of(cfg, more, f"{start} OUTPUT_DIR fourth")
    assert "leaves out 'bus'" in log.text and "--classes vehicle,bus" in log.text
    assert run.load(classes="vehicle=car+truck").class_names == ["vehicle"]
    renamed = run.load(classes="wheels=vehicle")
    assert renamed.cfg.DATASETS.CLASS_MAP == ("wheels=vehicle+car+truck",)


def test_compared_models_are_each_read_with_their_own_class_map(street):
    weights, data = street
    for name, classes in [
        ("renamed", "walker=person,truck=car,car=truck"),
        ("merged", "person,car=car+truck"),
    ]:
        export_model(weights, f"{name}.safetensors", classes=classes)
    labels = json.loads(Path(data.partition("::")[0]).read_text())
    model, labels["annotations"] = d2lite.load(weights, score_threshold=None), []
    for image in labels["images"]:  # labels that the barely trained model scores on
        found = model(Path(data.partition("::")[2], image["file_name"]))
        for (x0, y0, x1, y1), index in zip(found.boxes.tolist(), found.classes.tolist()):
            each = {"image_id": image["id"], "bbox": [x0, y0, x1 - x0, y1 - y0]}
            number = len(labels["annotations"]) + 1
            labels["annotations"].append(each | {"id": number, "category_id": index + 1})
    easy = f"{write_json('easy.json', labels)}::{data.partition('::')[2]}"

    def scores(*models, **options):
        report = d2lite.evaluate(*models, data=easy, **options)
        return [each["scores"]["bbox"]["value"] for each in report["models"]]

    first, second = scores(weights, "renamed.safetensors")
    assert first == pytest.approx(second) and first > 50
    for models in [(weights, "merged.safetensors"), ("merged.safetensors", weights)]:
        with refused(r"cannot be compared.*--classes car=car\+truck"):
            d2lite.evaluate(*models, data=f"{data}@val")  # which has cars and trucks
    first, second = scores("merged.safetensors", weights, classes="car=car+truck")
    assert first == pytest.approx(second) and first > 50


def test_a_trained_model_keeps_renames_and_merges(shapes, street):
    photo = shapes / "val/0001.png"
    plain = d2lite.load(street[0], score_threshold=0)(photo)
    model = d2lite.load(street[0], score_threshold=0, classes="lorry=truck,person")
    result = model(photo)
    assert (model.class_names, model.category_ids) == (["lorry", "person"], [3, 1])
    is_kept = plain.classes != 1
    assert 0 < is_kept.sum() < len(plain)
    assert result.classes.tolist() == (plain.classes[is_kept] == 0).astype(int).tolist()
    assert result.boxes.tolist() == plain.boxes[is_kept].tolist()
    assert DefaultPredictor(model.cfg).metadata.thing_classes == ["lorry", "person"]
    predict.main([street[0], str(photo), "--classes", "lorry=truck", "--format", "coco"])
    written = json.loads(Path("predictions/predictions.json").read_text())
    assert [(each["id"], each["name"]) for each in written["categories"]] == [(3, "lorry")]
    for wrong in ("bus", "vehicle=car+truk"):
        with refused("which is not a class of"):
            d2lite.load(street[0], classes=wrong)


def test_an_object_that_two_merged_classes_found_is_kept_once():
    here, there = [0, 0, 10, 10], [20, 20, 30, 30]
    found = Instances(
        (40, 40),
        pred_boxes=Boxes([here, here, here, here, there, there]),
        scores=torch.tensor([0.9, 0.8, 0.7, 0.6, 0.5, 0.5]),
        pred_classes=torch.tensor([3, 2, 1, 0, 1, 2]),
    )
    kept = OutputClasses((0, 1, 1, -1)).apply(found)
    assert kept.pred_classes.tolist() == [1, 0, 1]
    assert kept.scores.tolist() == pytest.approx([0.8, 0.6, 0.5])


def test_a_model_and_its_results_are_scored_on_the_mapped_classes(shapes, street):
    weights, data = street
    options = {"data": f"{data}@train", "classes": "vehicle=car+truck", "ignore_classes": "person"}
    report = d2lite.evaluate(weights, **options)
    assert [each["name"] for each in report["classes"]] == ["vehicle"]
    labels = json.loads(Path(data.partition("::")[0]).read_text())["annotations"]
    images = {each["image_id"] for each in load_dataset(data).records}
    swapped = {1: 2, 2: 3, 3: 2}  # so every person is found as a car, and every car as a truck
    rows = [
        {key: each[key] for key in ("image_id", "bbox")} | {"category_id": category, "score": score}
        for each in labels
        for category, score in ((swapped[each["category_id"]], 0.9), (each["category_id"], 0.95))
        if each["image_id"] in images
    ]
    report = d2lite.evaluate(write_json("results.json", rows), **{**options, "data": data})
    assert report["results"]["bbox"]["AP"] == 100
    with refused("--ignore-classes names 'persn'"):
        d2lite.evaluate(weights, data=data, ignore_classes="persn")


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("model.safetensors", None),
        pytest.param("model.onnx", None, marks=pytest.mark.long),
        pytest.param("model.onnx", "64x64", marks=pytest.mark.long),
    ],
)
def test_an_exported_file_has_the_mapped_classes(name, size, shapes, street):
    photo, classes = shapes / "val/0001.png", "vehicle=truck+car,person"
    wanted = d2lite.load(street[0], score_threshold=0.1, classes=classes)(photo)
    export_model(street[0], name, classes=classes, size=size)
    model = d2lite.load(name, score_threshold=0.1)
    assert (model.class_names, model.category_ids) == (["vehicle", "person"], [2, 1])
    assert model(photo).classes[:3].tolist() == wanted.classes[:3].tolist() != []
    vehicles = d2lite.load(name, score_threshold=0.1, classes="wheels=vehicle")
    assert vehicles.class_names == ["wheels"]
    assert len(vehicles(photo)) == (model(photo).classes == 0).sum() > 0
