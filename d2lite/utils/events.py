"""Metrics: where training puts them, and the writers that show them."""

from .event_storage import EventStorage, HistoryBuffer, get_event_storage, has_event_storage
from .event_writers import (
    CommonMetricPrinter,
    CurveWriter,
    EventWriter,
    JSONWriter,
    TensorboardXWriter,
)

__all__ = [
    "CommonMetricPrinter",
    "CurveWriter",
    "EventStorage",
    "EventWriter",
    "HistoryBuffer",
    "JSONWriter",
    "TensorboardXWriter",
    "get_event_storage",
    "has_event_storage",
]
