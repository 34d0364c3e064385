"""One plant's log, written in many forms, gives the steps that the plant took."""

import csv
import datetime as dt
import gzip
import io
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_training.config.dataset import DatasetSettings
from rl_training.datasets.reading import read_dataset
from rl_training.errors import ConfigError
from tests.datasets.logs import steps

NAMES = ["Zeit", "Anlage", "temp °C", "pump", "power", "reward", "done", "note"]
UNITS = ["", "", "°C", "-", "W", "EUR", "", ""]
KEYS = {"obs": ["temp °C", "pump"], "actions": "power"}
DATES = [
    "%Y-%m-%d %H:%M:%S",
    "%Y/%m/%d %H:%M",
    "%d.%m.%Y %H:%M",
    "%d.%m.%y %H:%M:%S",
    "%d/%m/%Y %H:%M:%S",
    "%m/%d/%Y %I:%M %p",
    "%d-%b-%y %H:%M:%S",
    "%b %d, %Y %I:%M:%S %p",
    "%Y%m%d%H%M%S",
    "offsets",
    "unix",
]
SWITCHES = [("0", "1"), ("FALSE", "TRUE"), ("False", "True"), ("Off", "On")]
NOTES = ["", "", "", "'til noon", "the operators'", 'said "stop", twice', "a;b", "two\nlines"]


def plant(rng):
    """Its rows, oldest first, and the steps that they show."""
    start = dt.datetime(2026, rng.randint(1, 12), rng.randint(1, 28), 22, 30)
    interval, whole = dt.timedelta(minutes=rng.choice([1, 5, 15, 60])), rng.random() < 0.15
    rows, truth = [], []
    for machine in ["north", "south", "west"][: rng.randint(1, 3)]:
        temp, mine = 60.0, {}
        for tick in range(40):
            temp += rng.gauss(0, 1)
            values = [temp, rng.randint(0, 1), rng.uniform(500, 3000), -rng.random() * 9]
            row = [start + tick * interval, machine, *(round(x, 0 if whole else 2) for x in values)]
            row += [int(rng.random() < 0.04), rng.choice(NOTES)]
            if (fate := rng.random()) > 0.06:
                mine[tick] = row
            elif fate > 0.03:
                row[2] = rng.choice(["Bad", "#N/A", "I/O Timeout", None])
            rows += [row] * (fate > 0.03)
        for tick, row in mine.items():
            after, later = mine.get(tick + 1), mine.get(tick + 2)
            if row[6]:
                truth.append([*row[2:6], *row[2:4], True, False])
            elif after:
                truth.append([*row[2:6], *after[2:4], False, not (later or after[6])])
    return sorted(rows, key=lambda row: row[:2]), np.float32(truth).tolist(), whole


def arranged(rows, rng):
    order = rng.choice(["oldest", "newest", "by machine", "shuffled", "overlapping"])
    if order == "shuffled":
        return rng.sample(rows, len(rows))
    if order == "by machine":
        return sorted(rows, key=lambda row: row[1])
    return {"oldest": rows, "newest": rows[::-1], "overlapping": rows[:25] + rows[15:]}[order]


def stamp(moment, form):
    moment = moment.replace(tzinfo=dt.timezone.utc)
    if form == "offsets":  # the clocks change at midnight
        zone = dt.timezone(dt.timedelta(hours=2 if moment.hour >= 22 else 1))
        return moment.astimezone(zone).isoformat()
    return f"{moment.timestamp():.0f}" if form == "unix" else moment.strftime(form)


def as_csv(rows, rng, whole):
    """The path, and whether the file leaves its decimal mark in doubt."""
    separator, decimal = rng.choice([",.", ";,", ";.", "\t.", "\t,", "|.", ",,"])
    group = rng.choice(["", "", " ", "'", "," if decimal == "." else "."])
    dates, switch = rng.choice(DATES), rng.choice(SWITCHES)

    def number(x):
        if not isinstance(x, float):
            return x
        return f"{x:,.{0 if whole else 2}f}".translate({ord(","): group, ord("."): decimal})

    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    ending = rng.choice(["\n", "\r\n"])
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=ending)
    writer.writerows(
        rng.choice([[], [["Plant 7, March"], []], [["Exported", "2026"], ["By", "me"]]])
    )
    writer.writerows([["timestamp" if dates == "unix" else NAMES[0], *NAMES[1:]]])
    writer.writerows([UNITS] * rng.randint(0, 1))
    for at, machine, temp, pump, power, reward, done, note in rows:
        cells = [number(temp), switch[pump], number(power), number(reward), switch[done]]
        writer.writerow([stamp(at, dates), machine, *cells, note])
    writer.writerows(rng.choice([[], [[], ["120 rows exported"]], [[stamp(at, dates), "no"]]]))
    data = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "cp1252", "utf-16"]))
    name, data = rng.choice([("log.csv", data)] * 4 + [("log.csv.gz", gzip.compress(data))])
    Path(name).write_bytes(data)
    return {"path": name}, decimal if whole and group in (",", ".") else None


def as_workbook(rows, rng):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Exported by", "me"])
    sheet = book.create_sheet("data")
    for row in [["Plant 7"], [], NAMES, *[UNITS] * rng.randint(0, 1), *rows]:
        sheet.append(row)
    book.save("log.xlsx")
    return {"path": "log.xlsx"}


def as_typed(rows, form):
    columns = dict(zip(NAMES, map(list, zip(*rows, strict=True)), strict=True))
    if form == "pandas":
        return {"table": pytest.importorskip("pandas").DataFrame(columns).set_index("Zeit")}
    columns["temp °C"] = [x if isinstance(x, float) else None for x in columns["temp °C"]]
    if form == "polars":
        return {"table": pytest.importorskip("polars").DataFrame(columns)}
    pq.write_table(pa.table(columns), "log.parquet")
    return {"path": "log.parquet"} if form == "parquet" else {"table": pa.table(columns)}


def check(seed, form):
    """Only a mark that could be for thousands may be refused, and then the named key mends it."""
    rng = random.Random(f"{seed} {form}")
    rows, truth, whole = plant(rng)
    rows, decimal = arranged(rows, rng), None
    if form == "csv":
        source, decimal = as_csv(rows, rng, whole)
    else:
        source = as_workbook(rows, rng) if form == "xlsx" else as_typed(rows, form)
    if decimal:
        with pytest.raises(ConfigError, match=r"row \d+, column 'power' .* dataset\.decimal"):
            read_dataset(DatasetSettings(**source, **KEYS))
    found = steps(read_dataset(DatasetSettings(**source, **KEYS, decimal=decimal)))
    assert sorted(found) == sorted(truth), f"seed {seed}"


@pytest.mark.parametrize(
    ("form", "count"),
    [("csv", 150), ("xlsx", 10), ("parquet", 10), ("arrow", 10), ("pandas", 10), ("polars", 10)],
)
def test_every_form_gives_the_steps_that_the_plant_took(form, count):
    for seed in range(count):
        check(seed, form)
