"""From a dataset's name to its cleaned labels, which a run reads once."""

import hashlib
import logging
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...config import CfgNode
from ...config.class_map import groups_of
from ...runtime.errors import UserError
from ...runtime.garbage_collection import gc_paused
from ...utils.catalog import DatasetCatalog, DatasetDict, Metadata, MetadataCatalog
from ...utils.logger import log_first_n
from ..sharing import folder_of_this_machine, once_per_machine
from .class_mapping import with_mapped_classes, with_unlabelled_classes
from .classes import find_class
from .dataset import CleanDataset, clean_dataset
from .merging import MergedSource, Part, merge, merged_source_named, parts_of
from .reader import RawDataset, ReadOptions
from .sources import FileSource, source_at
from .splits import SPLITS

_Key = tuple[str, ReadOptions]


class DatasetStore:
    """Reads and cleans each dataset once, and does not see later changes to its files.

    `with_store` has one travel with a config, for the methods that take nothing but a config.
    """

    def __init__(self) -> None:
        self._as_listed: dict[_Key, tuple[Any, CleanDataset]] = {}  # with what was registered
        self._parts: dict[tuple[str, str | None, ReadOptions], CleanDataset] = {}  # of merged sets
        self._mapped: dict[_Key, tuple[CleanDataset, CleanDataset]] = {}  # with its original
        self._renumbered: dict[_Key, tuple[CleanDataset, CleanDataset]] = {}  # with its original
        self._shared_folder: Path | None = None

    def __deepcopy__(self, memo: Any) -> "DatasetStore":
        return self  # a config's clones are of the same run

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetStore, ()  # a pickled config, or model, holds no labels

    def read(self, name: str, options: ReadOptions) -> CleanDataset:
        """Returns a cleaned dataset with the classes that its source or the class map lists."""
        key, listed = (name, _before_numbering(options)), self._read_once(name, options)
        if key not in self._mapped or self._mapped[key][0] is not listed:
            with gc_paused():
                self._mapped[key] = listed, with_mapped_classes(listed, options)
        dataset = self._mapped[key][1]
        for line in dataset.report.lines():
            log_first_n(logging.INFO, f"{name}: {line}", key="message")
        _fill_in_metadata(dataset)
        return dataset

    def load(self, name: str, options: ReadOptions) -> CleanDataset:
        """Returns a cleaned dataset with the options' classes, or else its own real ones."""
        dataset = self.read(name, options)
        stated = options.classes or stated_classes(name, options)
        classes = stated or without_grouping_classes(dataset)
        key = name, replace(options, classes=classes)
        if key not in self._renumbered or self._renumbered[key][0] is not dataset:
            numbered = dataset.with_classes(classes)
            marked = with_unlabelled_classes(numbered, options.unlabelled_classes)
            self._renumbered[key] = dataset, marked
        return self._renumbered[key][1]

    def source_classes(self, names: Iterable[str], options: ReadOptions) -> list[str]:
        """Returns the class names of some datasets before the class map, each once."""
        lists = (self._read_once(name, options).real_classes() for name in names)
        return list(dict.fromkeys(each for classes in lists for each in classes))

    def _read_once(self, name: str, options: ReadOptions) -> CleanDataset:
        key, registered = (name, _before_mapping(options)), registered_source(name)
        if key not in self._as_listed or self._as_listed[key][0] != registered:
            source = source_of(name) or DatasetCatalog[name]
            self._as_listed[key] = registered, self._read(name, source, key[1])
        return self._as_listed[key][1]

    def _read(self, name: str, source: Any, options: ReadOptions) -> CleanDataset:
        crowds = options.crowd_as_objects
        if isinstance(source, MergedSource):
            parts = [part for each in source.members for part in self._parts_of(each, options)]
            unused: list[Part] = []
            if len(source.members) > 1:  # a lone source lacks no other's class
                unused = [part for each in source.members for part in self._rest_of(each, options)]
            with gc_paused():
                return merge(name, parts, source.split, options, unused)
        if not isinstance(source, FileSource):
            # Every rank calls a user's function, since it may do more than return the records.
            raw = _from_function(source, MetadataCatalog.get(name))
            with gc_paused():
                return clean_dataset(name, raw, crowds, is_from_files=False)
        with gc_paused():
            return once_per_machine(
                self._shared_folder,
                (source, options),
                lambda: clean_dataset(name, source.read(options), crowds, is_from_files=True),
            )

    def _parts_of(self, name: str, options: ReadOptions) -> list[Part]:
        sources = parts_of(name, source_of(name) or DatasetCatalog[name], options)
        return [self._part(name, split, source, options) for split, source in sources.items()]

    def _rest_of(self, name: str, options: ReadOptions) -> list[Part]:
        """The other splits of a source such as "export@val", as far as they can be read."""
        source, rest = source_of(name), []
        if isinstance(source, FileSource) and source.split:
            for split in sorted(source.parts(options).keys() & set(SPLITS) - {source.split}):
                with suppress(UserError):
                    rest.append(self._part(name, split, replace(source, split=split), options))
        return rest

    def _part(self, name: str, split: str | None, source: Any, options: ReadOptions) -> Part:
        if (name, split, options) not in self._parts:
            self._parts[name, split, options] = self._read(name, source, options)
        return Part(name, split, self._parts[name, split, options])

    @contextmanager
    def shared_between_ranks(self) -> Iterator[None]:
        """A machine's ranks read once in this block, and then hold one copy. All must enter it."""
        with folder_of_this_machine() as folder:
            self._shared_folder = folder
            try:
                yield
            finally:
                self._shared_folder = None
            held = (*self._as_listed.values(), *self._mapped.values(), *self._renumbered.values())
            self._parts.clear()
            if folder:
                for records in {dataset.records for _, dataset in held}:
                    records._share_through(folder)

    @contextmanager
    def in_catalog(self, options: Mapping[str, ReadOptions]) -> Iterator[None]:
        """Has the catalogs answer from this store during the block, with `options` by name.

        It is for a user's `build_` methods, which may ask for a dataset by its name alone.
        """
        catalog = DatasetCatalog.data
        before = {name: catalog.get(name) for name in options}
        entries = {n: _StoredSource(n, self, options[n], registered_source(n)) for n in options}
        catalog.update(entries)
        try:
            self._describe_in_metadata(options)
            yield
        finally:
            for name, entry in entries.items():
                if catalog.get(name) is entry:  # unless the block has registered another
                    del catalog[name]
                    catalog.update({name: source} if (source := before[name]) else {})
            self._describe_in_metadata(options)

    def _describe_in_metadata(self, options: Mapping[str, ReadOptions]) -> None:
        for name, each in options.items():
            if held := self._mapped.get((name, _before_numbering(each))):
                _fill_in_metadata(held[1])


def store_of(cfg: CfgNode) -> DatasetStore:
    """Returns the store that travels with `cfg`, or else a new one."""
    return vars(cfg).get("_store") or DatasetStore()


def with_store(cfg: CfgNode, store: DatasetStore | None = None) -> CfgNode:
    """Returns `cfg`, or a copy, that reads through `store`: by default its own, or a new one."""
    store = store or store_of(cfg)
    if vars(cfg).get("_store") is not store:
        cfg = cfg.clone()
        vars(cfg)["_store"] = store
    return cfg


class StoreHandover:
    """Passes the labels that a recipe was fitted to on to the next run, and to no later one.

    Pickling counts as that run, and sends the labels to its workers through a temporary file.
    """

    def __init__(self, store: DatasetStore | None = None, path: str = "", digest: str = "") -> None:
        self._store, self._path, self._digest = store, path, digest

    def __deepcopy__(self, memo: Any) -> "StoreHandover":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        held = self.take()._as_listed
        from_files = {key: each for key, each in held.items() if each[1].is_from_files}
        if not from_files:
            return StoreHandover, ()
        content = pickle.dumps(from_files, pickle.HIGHEST_PROTOCOL)
        self._file = tempfile.NamedTemporaryFile(prefix="d2lite-labels-")  # noqa: SIM115
        self._file.write(content)
        self._file.flush()
        return StoreHandover, (None, self._file.name, hashlib.sha256(content).hexdigest())

    def take(self) -> DatasetStore:
        """Returns the store the first time, and an empty one from then on."""
        store, path, self._store, self._path = self._store or DatasetStore(), self._path, None, ""
        with suppress(OSError):  # the file ends with the process that wrote it
            content = Path(path).read_bytes() if path else b""
            if hashlib.sha256(content).hexdigest() == self._digest:
                store._as_listed = pickle.loads(content)
        return store


class RegisteredSource(FileSource):
    """What DatasetCatalog holds for a dataset in files."""

    def __call__(self) -> list[DatasetDict]:
        """Returns the cleaned dataset dicts."""
        with gc_paused():
            return list(load_dataset(self.name).records)


@dataclass(frozen=True)
class _StoredSource:
    """What DatasetCatalog holds during `DatasetStore.in_catalog`, in place of `registered`."""

    name: str
    store: DatasetStore
    options: ReadOptions
    registered: Any

    def __call__(self) -> list[DatasetDict]:
        is_mapped = self.options.class_map or self.options.ignore_classes
        if self.registered and not isinstance(self.registered, FileSource) and not is_mapped:
            return self.registered()
        with gc_paused():
            return list(self.store.load(self.name, self.options).records)


def registered_source(name: str) -> Any:
    """Returns the function or the `FileSource` that is registered under a name, or None."""
    entry = DatasetCatalog.data.get(name)
    return entry.registered if isinstance(entry, _StoredSource) else entry


def source_of(name: str) -> Any:
    """Returns the function, `FileSource` or `MergedSource` that a name stands for, or None."""
    return _single_source(name) or merged_source_named(name, _is_one_source)


def _single_source(name: str) -> Any:
    return registered_source(name) or source_at(name)


def _is_one_source(name: str) -> bool:
    source = _single_source(name)
    images = source.image_root if isinstance(source, FileSource) else None
    return source is not None and (images is None or images.exists())


def _before_numbering(options: ReadOptions) -> ReadOptions:
    return replace(options, classes=(), unlabelled_classes=())


def _before_mapping(options: ReadOptions) -> ReadOptions:
    return replace(_before_numbering(options), class_map=(), ignore_classes=())


def _store_and_options(name: str) -> tuple[DatasetStore, ReadOptions]:
    entry = DatasetCatalog.data.get(name)
    is_stored = isinstance(entry, _StoredSource)
    return (entry.store, entry.options) if is_stored else (DatasetStore(), ReadOptions())  # type: ignore[union-attr]


def load_dataset(name: str, options: ReadOptions | None = None) -> CleanDataset:
    """Returns a cleaned dataset, for a caller that has no config.

    `name` is a registered name, or a path of the form PATH[::IMAGE_FOLDER][@SPLIT].
    """
    store, usual = _store_and_options(name)
    return store.load(name, options or usual)


def read_dataset(name: str, options: ReadOptions) -> CleanDataset:
    """As `load_dataset`, but with the classes just as the dataset's source lists them."""
    return _store_and_options(name)[0].read(name, options)


def user_classes(name: str) -> tuple[str, ...]:
    """Returns the classes that the user put in a dataset's metadata, and not those d2lite did."""
    metadata = MetadataCatalog.get(name)
    listed = tuple(map(str, metadata.get("thing_classes", ())))
    if listed != tuple(metadata.get("published_classes", ())):
        metadata.set(user_classes=listed)
    return metadata.get("user_classes", ())


def stated_classes(name: str, options: ReadOptions) -> tuple[str, ...]:
    """Returns the classes that the class map or else the user's metadata lists, or ()."""
    listed = tuple(groups_of(options.class_map)) or user_classes(name)
    return tuple(each for each in listed if find_class(each, options.ignore_classes) is None)


def without_grouping_classes(dataset: CleanDataset) -> tuple[str, ...]:
    """Returns a dataset's classes without its unused parent and background ones, which it logs."""
    for index in dataset.placeholders:
        message = f"dropped {dataset.classes[index]!r}, an unused parent or background category."
        log_first_n(logging.INFO, f"{dataset.name}: {message}", key="message")
    return dataset.real_classes()


def _from_function(function: Any, metadata: Metadata) -> RawDataset:
    records = function()  # first, since it may fill in the metadata
    if not hasattr(records, "__len__") or isinstance(records, dict | str):
        raise UserError(
            f"dataset {metadata.name!r} gave {type(records).__name__}, not a list of dicts."
        )
    classes = list(map(str, metadata.get("thing_classes", ())))
    indices = metadata.get("thing_dataset_id_to_contiguous_id", {})
    ids = {index: own for own, index in indices.items()}
    category_ids = [ids.get(index, index) for index in range(len(classes))]
    return RawDataset(f"dataset {metadata.name!r}", records, classes, category_ids)


def _fill_in_metadata(dataset: CleanDataset) -> None:
    """Makes the metadata of a dataset in files describe what `DatasetCatalog.get` returns."""
    if not dataset.is_from_files and registered_source(dataset.name):
        return
    user_classes(dataset.name)  # which keeps the user's list, before that is replaced below
    options, metadata = _store_and_options(dataset.name)[1], MetadataCatalog.get(dataset.name)
    classes = options.classes or stated_classes(dataset.name, options) or dataset.real_classes()
    ids = {own: index for index, own in enumerate(dataset.category_ids_for(classes))}
    metadata.set(**{**dataset.metadata, **metadata.as_dict()})
    # The second copy tells `user_classes` whether the user has changed the first.
    metadata.set(thing_classes=list(classes), published_classes=list(classes))
    metadata.set(thing_dataset_id_to_contiguous_id=ids)
