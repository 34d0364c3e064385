"""From a config's `dataset` to the reader of its format."""

import os
from collections.abc import Sequence
from pathlib import Path

from rl_training.config.dataset import TABLE_KEYS, DatasetSettings
from rl_training.datasets.archives import read_archive
from rl_training.datasets.dataset import Dataset, DatasetError, refusal
from rl_training.errors import describe, require_extra

_CSV = (".csv", ".tsv", ".txt", ".dat", ".log", ".gz", ".bz2", ".zst")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET = (".parquet", ".pq")
_TABLES = (*_CSV, *_WORKBOOKS, *_PARQUET)


def settings_of(dataset: str | DatasetSettings) -> DatasetSettings:
    return DatasetSettings(path=dataset) if isinstance(dataset, str) else dataset


def _minari_folder(name: str) -> Path | None:
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    path = Path(name).expanduser()
    places = (path / "data", path, root / name / "data")
    return next((place for place in places if (place / "metadata.json").is_file()), None)


def is_dataset(name: str) -> bool:
    return Path(name).suffix.lower() in (".npz", *_TABLES) or _minari_folder(name) is not None


def _read_table(settings: DatasetSettings, name: str, info_fields: Sequence[str]) -> Dataset:
    import pyarrow as pa

    from rl_training.datasets import frames, sheets
    from rl_training.datasets.tables import read_table

    path, suffix = Path(name), Path(name).suffix.lower()
    if suffix not in _CSV:
        settings.refuse(["encoding"], f"{name} is not a CSV")
    if suffix not in _WORKBOOKS:
        settings.refuse(["sheet"], f"{name} is not a workbook")
    try:
        if settings.path is None:
            source = frames.frame_source(name, settings.table.value)
        elif suffix in _PARQUET:
            source = frames.parquet_source(path)
        else:
            read = sheets.csv_source if suffix in _CSV else sheets.workbook_source
            source = read(path, settings)
        return read_table(source, settings, info_fields)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise DatasetError(f"it cannot be read. {describe(error)}") from None


def _read(settings: DatasetSettings, name: str, info_fields: Sequence[str]) -> Dataset:
    if settings.path is None and getattr(settings.table, "value", None) is None:
        problem = "is text, and no table. A table is not saved, so pass it again from Python"
        raise settings.error("table", f"{settings.table!r} {problem}, or set dataset.path.")
    path = Path(name)
    if settings.path is None or (path.is_file() and path.suffix.lower() in _TABLES):
        return _read_table(settings, name, info_fields)
    folder = _minari_folder(name)
    if folder is None and not path.exists():
        raise DatasetError("there is no such file, and no Minari dataset with this id is here.")
    if folder is None and not (path.is_file() and path.suffix.lower() == ".npz"):
        raise DatasetError("it is not a .csv, .xlsx, .parquet or .npz file, or a Minari folder.")
    settings.refuse(TABLE_KEYS, f"{name} is not a table")
    if folder is None:
        return read_archive(path, info_fields)
    require_extra("A Minari dataset", "minari", "minari", "h5py")
    from rl_training.datasets.minari_format import read_minari

    return read_minari(name, folder, info_fields)


def read_dataset(settings: DatasetSettings, info_fields: Sequence[str] = ()) -> Dataset:
    """Whole episodes in time order, with each gap marked as truncated."""
    name = os.path.expanduser(settings.path or "table")
    try:
        dataset = _read(settings, name, info_fields)
    except DatasetError as error:
        raise refusal(name, str(error)) from error.__cause__
    if not len(dataset):
        problem = "it has no steps. A step needs the observation after it too"
        raise refusal(name, f"{'. Left out: '.join([problem, *dataset.account.losses])}.")
    dataset.cut_at_gaps()
    return dataset
