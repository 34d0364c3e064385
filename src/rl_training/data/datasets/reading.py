"""From a config's `dataset` to the reader of its format."""

import os
from pathlib import Path

from rl_training.config.dataset import TABLE_KEYS, DatasetSettings
from rl_training.data.datasets.archives import read_archive
from rl_training.data.datasets.dataset import Dataset, refusal
from rl_training.errors import require_extra

_TABLES = (".csv", ".tsv", ".txt", ".gz", ".parquet", ".pq")


def settings_of(dataset: str | DatasetSettings) -> DatasetSettings:
    return DatasetSettings(path=dataset) if isinstance(dataset, str) else dataset


def _minari_folder(name: str) -> Path | None:
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    path = Path(name).expanduser()
    places = (path / "data", path, root / name / "data")
    return next((place for place in places if (place / "metadata.json").is_file()), None)


def is_dataset(name: str) -> bool:
    return Path(name).suffix.lower() in (".npz", *_TABLES) or _minari_folder(name) is not None


def _read(settings: DatasetSettings) -> Dataset:
    name, path = settings.path, Path(settings.path).expanduser()
    if path.is_file() and path.suffix.lower() in _TABLES:
        from rl_training.data.datasets.tables import read_table

        return read_table(path, settings)
    folder = _minari_folder(name)
    if folder is None and not (path.is_file() and path.suffix.lower() == ".npz"):
        if path.exists():
            raise refusal(name, "it is not a .npz, .csv or .parquet file, or a Minari folder.")
        raise refusal(name, "there is no such file, and no Minari dataset with this id is here.")
    for key in (*TABLE_KEYS, "decimal"):
        if getattr(settings, key) is not None:
            raise settings.error(key, f"would be ignored, because {name} is not a table.")
    if folder is None:
        return read_archive(path)
    require_extra("A Minari dataset", "minari", "minari", "h5py")
    from rl_training.data.datasets.minari_format import read_minari

    return read_minari(name, folder)


def read_dataset(settings: DatasetSettings) -> Dataset:
    dataset = _read(settings)
    if not len(dataset):
        raise refusal(dataset.name, "it has no steps. A step needs the observation after it too.")
    return dataset
