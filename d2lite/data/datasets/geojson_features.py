"""The outlines in a GeoJSON file, and where they lie in an image's pixels."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...runtime.errors import UserError
from ...structures.outlines import Ring, join_rings
from ..annotations.cleaner import BadValue, Faults, to_numbers
from ..images import Size
from ..images.georeference import LON_LAT, Georeference
from .files import read_json

ORIENTED_BOX = "oriented_box"  # the property "shape" of a polygon that is one, and no mask

# A GIS edits only the flat properties, so those come before QuPath's.
_CLASS_KEYS = (
    *("class", "class_name", "classname", "label", "category", "classification"),
    *("class_id", "classid", "category_id"),
)
_QUPATH_GRIDS = ("tile", "tmaCore", "root")
_LON_LAT_NAMES = ("CRS84", ":4326")  # whose axes GeoJSON has in one order, whatever the name


class Outline(NamedTuple):
    """One feature: its class or "", and a polygon for each part, with the holes cut into it."""

    name: str
    parts: list[Ring]
    is_oriented_box: bool


@dataclass(frozen=True)
class Features:
    """What a GeoJSON file holds.

    Args:
        file: its path.
        outlines: the features that have an area, in the file's coordinates.
        dropped: for each other feature, what it is, in the plural.
        crs: the coordinate system that the file states, or None.
        image: what `d2lite predict` says of the image, or {}.
        texts: the names of the properties that hold text, unless QuPath wrote them.
    """

    file: Path
    outlines: list[Outline]
    dropped: list[str]
    crs: str | None
    image: dict[str, Any]
    texts: frozenset[str]

    def points(self) -> np.ndarray:
        """(P, 2): every point of every outline."""
        rings = (ring for each in self.outlines for ring in each.parts)
        return np.concatenate([np.zeros((0, 2)), *rings])

    def with_points(self, points: np.ndarray) -> "Features":
        """Returns the features with these in place of their `points`."""
        lengths = [len(ring) for each in self.outlines for ring in each.parts]
        rings = iter(np.split(points, np.cumsum(lengths, dtype=int)))
        moved = [each._replace(parts=[next(rings) for _ in each.parts]) for each in self.outlines]
        return replace(self, outlines=moved)

    def boxes(self) -> np.ndarray:
        """(N, 2, 2): the lowest and the highest coordinates of each outline."""
        points = (np.concatenate(each.parts) for each in self.outlines)
        return np.reshape([(each.min(axis=0), each.max(axis=0)) for each in points], (-1, 2, 2))


def read_features(file: Path, encoding: str) -> Features:
    """Reads a FeatureCollection, a list of features or one feature, as QuPath may write each."""
    content = read_json(file, encoding)
    content = {"features": content} if isinstance(content, list) else content
    if not isinstance(content, dict) or not content.keys() & {"features", "geometry"}:
        raise BadValue('it has no "features", as GeoJSON does. Export it again')
    listed, outlines, dropped = content.get("features", [content]), [], []
    facts = [each.get("properties") or {} for each in listed]
    has_detections = any(_kind_of(each) in ("detection", "cell") for each in facts)
    with Faults() as faults:
        for position, (feature, properties) in enumerate(zip(listed, facts)):
            with faults.of(file, f"features[{position}]"):
                parts = list(_polygons(feature["geometry"]))
                is_box = properties.get("shape") == ORIENTED_BOX and list(map(len, parts)) == [4]
                outline = Outline(_class_of(properties), parts, is_box)
                if reason := _why_no_object(outline, feature, has_detections):
                    dropped.append(reason)
                else:
                    outlines.append(outline)
    crs = content.get("crs") and str(content["crs"]["properties"]["name"])
    crs = LON_LAT if crs and crs.endswith(_LON_LAT_NAMES) else crs
    image = content.get("image")
    texts = frozenset(
        key for each in facts if not _kind_of(each) for key in each if isinstance(each[key], str)
    )
    return Features(file, outlines, dropped, crs, image if isinstance(image, dict) else {}, texts)


def _kind_of(properties: dict[str, Any]) -> Any:
    return properties.get("objectType") or properties.get("object_type")


def _class_of(properties: dict[str, Any]) -> str:
    folded = {key.lower(): value for key, value in properties.items()}
    value = next((folded[key] for key in _CLASS_KEYS if folded.get(key) not in (None, "")), "")
    if isinstance(value, str) and value.startswith("{"):  # a GIS saves a nested value as text
        value = json.loads(value)
    if isinstance(value, dict):
        value = value.get("name") or ": ".join(value.get("names", ()))
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _polygons(geometry: dict[str, Any] | None) -> Iterator[Ring]:
    kind = geometry["type"] if geometry else None
    if geometry and kind == "GeometryCollection":
        yield from (part for each in geometry["geometries"] for part in _polygons(each))
    elif geometry and kind in ("Polygon", "MultiPolygon"):
        given = geometry["coordinates"]
        for rings in filter(None, [given] if kind == "Polygon" else given):
            yield join_rings([_open_ring(ring) for ring in rings])
    elif kind not in (None, "Point", "MultiPoint", "LineString", "MultiLineString"):
        raise BadValue(f"its geometry has the type {kind!r:.40}, which GeoJSON does not have")


def _open_ring(positions: Any) -> Ring:
    """(N, 2), without any altitude, and without the last point if that repeats the first."""
    ring = to_numbers([position[:2] for position in positions], "ring").reshape(len(positions), 2)
    return ring[:-1] if len(ring) > 1 and (ring[0] == ring[-1]).all() else ring


def _why_no_object(outline: Outline, feature: dict[str, Any], has_detections: bool) -> str | None:
    if not outline.parts:
        return "points, lines and features with no geometry"
    kind, plane = _kind_of(feature.get("properties") or {}), feature["geometry"].get("plane") or {}
    if plane.get("z") or plane.get("t"):
        return "outlines on a later page of a stack"
    if kind in _QUPATH_GRIDS or outline.name == "Region*":
        return "QuPath's tiles, cores, and Region* annotations"
    if kind == "annotation" and has_detections and not outline.name:
        return "annotations with no class around QuPath's detections"
    return None


def in_pixels(features: Features, image: Path, size: Size, place: Georeference | None) -> Features:
    """Returns the features in an image's pixels, by the one reading that puts them on it."""
    points = features.points()
    if not len(points) or features.image.get("coordinates") == "pixels":
        return features
    # Anything in degrees that fits in one image is far less than one unit wide.
    may_be_pixels = np.median(np.ptp(features.boxes(), axis=1).max(axis=1)) >= 1
    readings = {"pixels": points} if may_be_pixels and not features.crs else {}
    if place:
        systems = systems_of(features, points, place)
        readings |= {name: place.to_pixels(points, crs) for name, crs in systems.items()}
    elif may_be_pixels and (points[:, 1] <= 0).mean() > 0.5:
        readings = {"pixels": points * (1, -1)}  # QGIS hangs an image with no place below its axis
    fitting = {name: each for name, each in readings.items() if _is_inside(each, size).any()}
    if len(fitting) == 1:
        return features.with_points(*fitting.values())
    if fitting:
        raise UserError(
            f"the coordinates of {features.file} fit {image} as {' and as '.join(fitting)}.\n"
            'Say which: save it from a GIS with its "crs", or for pixels, add at its top: '
            '"image": {"coordinates": "pixels"}'
        )
    cause = "Check that they are of this image, at its full resolution."
    if not place:
        cause += " Map coordinates need a GeoTIFF, and this image states no place."
    example = ", ".join(f"{value:.9g}" for value in points[0])
    raise UserError(
        f"no outline in {features.file} lies on {image}, which is {size[0]}x{size[1]}: the first "
        f"starts at {example}.\n{cause}"
    )


def systems_of(features: Features, points: np.ndarray, place: Georeference) -> dict[str, Any]:
    """The map systems that some points may be in, by name, with the likeliest first."""
    if features.crs:
        return {features.crs: features.crs}
    systems = {"longitude and latitude": LON_LAT} if (np.abs(points) <= (360, 90)).all() else {}
    if systems and not place.crs.is_projected:
        return systems
    return systems | {"the image's own map coordinates": place.crs}


def _is_inside(points: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """(P,): whether each point is in an image of this width and height."""
    return np.logical_and(*((points >= 0) & (points <= size)).T)
