"""GeoJSON, in pixels and on maps."""

import json
from pathlib import Path

import numpy as np
import pytest

from d2lite.data.detection_utils import corners_of
from tests.data.exports import BOX, files, load, notes, objects, photos, put, stems
from tests.helpers import refused
from tests.inference.conftest import predict  # noqa: F401
from tests.inference.scripted import box_of, save, scene

EAST, NORTH = 500_000, 5_800_000  # of the map's corner, in UTM zone 33. A pixel is half a metre


def ring(x0, y0, x1, y1):
    return [[x0, y0], [x1, y0], [x1, y1], [x0, y1], [x0, y0]]


def feature(*rings, kind="Polygon", **properties):
    geometry = {"type": kind, "coordinates": list(rings)}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def collection(*features, **more):
    return {"type": "FeatureCollection", "features": features, **more}


WIDGET = feature(ring(*BOX), objectType="annotation", classification={"name": "widget"})


@pytest.mark.parametrize(
    ("image", "labels", "content"),
    [
        ("a.png", "a.geojson", collection(WIDGET)),
        ("a.ome.tif", "a.json", [WIDGET]),
        ("images/a.jpg", "annotations/A.jpg.geojson", WIDGET),
        ("images/a.jpg", "qupath/a.geojson", [feature(ring(*BOX), Label="widget")]),
        ("slide.png", "labels.geojson", [feature(ring(20, -15, 60, -45), category="widget")]),
    ],
)
def test_outlines_in_pixels(image, labels, content):
    photos(f"set/{image}")
    put(f"set/{labels}", content)
    assert objects("set") == [("widget", BOX)] and files("set") == [f"set/{image}"]
    assert objects(f"set/{labels}") == [("widget", BOX)]


def test_holes_parts_and_what_is_no_object():
    photos("set/a.png", "set/b.png", "set/unlabelled.png")
    cell = {"objectType": "cell", "classification": {"names": ["Tumor", "Positive"]}}
    later = feature(ring(*BOX), **cell)
    later["geometry"]["plane"] = {"c": -1, "z": 2, "t": 0}
    shapes = [
        feature(ring(*BOX), ring(30, 20, 40, 30), **cell),
        feature([ring(0, 0, 4, 4)], [ring(70, 50, 9000, 9000)], kind="MultiPolygon", **cell),
        feature(ring(0, 0, 80, 60), objectType="annotation"),
        feature(ring(0, 0, 80, 60), classification={"name": "Region*"}),
        feature(ring(1, 1, 9, 9), classification={"name": "Ignore*"}),
        feature(1, 2, kind="Point", **cell),
        later,
    ]
    put("set/a.geojson", collection(*shapes))
    put("set/b.geojson", collection())
    dataset = load("set")
    assert dataset.classes == ("Tumor: Positive",) and stems("set") == "ab"
    assert [each["area"] for each in dataset.records[0]["annotations"]] == [1100, 116]
    assert sorted(dataset.report.counts.values()) == [1] * 5
    assert [corners_of(each) for each in dataset.records[0]["ignored_regions"]] == [[1, 1, 9, 9]]
    assert dataset.stats.images[1].is_background


def test_splits_keep_their_own_images():
    for split in ("train", "val"):
        photos(f"set/images/{split}/a.png")
        put(f"set/labels/{split}/a.geojson", WIDGET)
    assert files("set@val") == ["set/images/val/a.png"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (feature(ring(15.0001, 52.3, 15.0002, 52.3001)), "need a GeoTIFF"),
        (feature(ring(1000, 1000, 1200, 1200)), "no outline in set/a.geojson lies on set/a.png"),
        (feature([[1, 2], [3, "x"], [5, 6]]), r"features\[0\]: its ring"),
        (feature(kind="Circle"), "the type 'Circle'"),
        ({"shape": 1}, 'no "features"'),
    ],
)
def test_what_cannot_be_read_is_named(content, message):
    photos("set/a.png")
    put("set/a.geojson", content)
    with refused(message):
        load("set")


def test_labels_with_no_image_are_refused():
    photos("set/a.png", "set/b.png")
    put("set/c.geojson", WIDGET)
    with refused("c.geojson: it has no image of the same name"):
        load("set")


def save_map(path, east=EAST, north=NORTH):
    rasterio = pytest.importorskip("rasterio")
    Path(path).parent.mkdir(exist_ok=True)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, east, 0, -0.5, north)}
    with rasterio.open(path, "w", width=60, height=40, count=3, dtype="uint8", **place) as file:
        file.write(scene().transpose(2, 0, 1))


def on_map(box, crs):
    xs, ys = np.transpose(ring(*box))
    warp = pytest.importorskip("rasterio.warp")
    return np.transpose(warp.transform("EPSG:32633", crs, EAST + xs / 2, NORTH - ys / 2)).tolist()


@pytest.mark.parametrize(
    ("crs", "stated"),
    [
        ("EPSG:4326", None),
        ("EPSG:4326", "urn:ogc:def:crs:OGC:1.3:CRS84"),
        ("EPSG:32633", None),
        ("EPSG:3857", "urn:ogc:def:crs:EPSG::3857"),
        (None, None),
    ],
)
def test_outlines_on_a_geotiff(crs, stated):
    save_map("set/a.tif")
    box = [10, 5, 30, 25]
    outline = feature(on_map(box, crs) if crs else ring(*box), **{"class": "tree"})
    member = {"crs": {"type": "name", "properties": {"name": stated}}} if stated else {}
    put("set/a.geojson", collection(outline, **member))
    assert objects("set") == [("tree", box)]


def test_coordinates_that_fit_in_two_ways_are_not_guessed():
    save_map("set/a.tif", east=0, north=20)
    put("set/a.geojson", collection(feature(ring(2, 2, 10, 10))))
    with refused("as pixels and as the image's own map coordinates"):
        load("set")
    put("set/a.geojson", collection(feature(ring(2, 2, 10, 10)), image={"coordinates": "pixels"}))
    assert objects("set") == [("object", [2, 2, 10, 10])]


def test_layers_are_shared_out_among_the_tiles_that_they_lie_on():
    for number in range(3):
        save_map(f"set/tile{number}.tif", east=EAST + 30 * number)
    trees = [feature(on_map(box, "EPSG:4326")) for box in ([50, 5, 70, 25], [900, 0, 910, 9])]
    put("set/trees.geojson", collection(*trees))
    put("set/cars.geojson", collection(feature(on_map([1, 2, 5, 6], "EPSG:4326"))))
    assert objects("set") == [("cars", [1, 2, 5, 6]), ("trees", [50, 5, 60, 25])]
    [_, second] = load("set").records
    assert [corners_of(each) for each in second["annotations"]] == [[0, 5, 10, 25]]
    assert "outlines on no image, dropped: 1" in notes("set")


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_predictions_are_read_back_with_their_photo_and_not_its_overlay(predict, name):  # noqa: F811
    save_map(f"photos/{name}") if name == "a.tif" else save(f"photos/{name}", scene())
    predict(formats="overlay,geojson")
    masks = scene().transpose(2, 0, 1) > 127
    expected = sorted(zip(("cat", "cat", "dog"), (list(box_of(each)) for each in masks)))
    for _ in ("as written", "as an editor saves it"):
        assert objects("out") == expected
        assert files("out/geojson") == [str(Path("photos", name).resolve())]
        areas = [each["area"] for each in load("out").records[0]["annotations"]]
        assert areas == masks.sum(axis=(1, 2)).tolist()
        content = json.loads(Path("out/geojson/a.geojson").read_text())
        put("out/geojson/a.geojson", collection(*content["features"]))


def test_a_property_that_may_be_meant_as_the_class_is_named(log):
    photos("set/a.png")
    put("set/a.geojson", [feature(ring(*BOX), species="oak", height=3)])
    assert objects("set") == [("object", BOX)] and "rename it: species" in log.text
    put("set/a.geojson", [feature(ring(*BOX), species="oak", class_id=3)])
    assert objects("set") == [("3", BOX)]
