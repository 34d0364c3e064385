"""Files as spreadsheets, loggers and programs write them."""

import datetime as dt
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_training.config.dataset import DatasetSettings
from rl_training.datasets.reading import read_dataset
from rl_training.errors import ConfigError
from tests.datasets.logs import episodes, lines, read, read_table, steps

HEADER = "obs,action,reward"
ROWS = [[i, i % 2, 1] for i in range(30)]
WHOLE = [list(range(30))]


def column(cells, separator=";", reward="1", **keys):
    rows = [[cell, 0, reward] for cell in cells]
    return read(lines(HEADER.replace(",", separator), rows, separator), **keys)


@pytest.mark.parametrize(
    ("cells", "keys", "numbers"),
    [
        (["2.781,5", "950,25", "1.030"], {}, [2781.5, 950.25, 1030]),
        (["2,781.5", "1,234,567", "1,030"], {}, [2781.5, 1234567, 1030]),
        (["950", "2.781"], {"reward": "0,5"}, [950, 2781]),
        (["950", "2.781"], {"reward": "0.5"}, [950, 2.781]),
        (["950", "2.781"], {"decimal": ","}, [950, 2781]),
        (["1.250", "2.500"], {"separator": ","}, [1.25, 2.5]),
        (["1,250", "0,125"], {}, [1.25, 0.125]),
        (["1\u00a0234,5", "12 345", "1'000"], {}, [1234.5, 12345, 1000]),
        (["\u22121.5", "(2.5)", "3.5-", "+4.5", "1.5E+02"], {}, [-1.5, -2.5, -3.5, 4.5, 150]),
        (["21,5 °C", "22 °C"], {}, [21.5, 22]),
        (["$1,200.50", "-$3.00", "($4.00)"], {}, [1200.5, -3, -4]),
        (["np.float32(0.5)", "tensor(1.5)", '="2.5"', "'3.5"], {}, [0.5, 1.5, 2.5, 3.5]),
        (["\uff11\uff12.\uff15", "1"], {}, [12.5, 1]),
        (["WAHR", "FALSCH", "On", "off", "1"], {}, [1, 0, 1, 0, 1]),
    ],
)
def test_numbers_are_read_as_they_were_meant(cells, keys, numbers):
    assert episodes(column(cells, **keys)) == [np.float32(numbers).tolist()]


@pytest.mark.parametrize(
    ("cells", "keys", "message"),
    [
        (["950", "2.781"], {}, r"row 2, column 'obs' has '2.781', .* dataset\.decimal"),
        (["950", "2.781"], {"separator": ","}, r"'2.781', .* dataset\.decimal"),
        (["1.250", "2.781"], {"separator": "\t"}, r"'1.250', .* dataset\.decimal"),
        (["1,5", "2.5"], {}, "row 2, column 'obs' has '2.5', but row 1 has '1,5'"),
        (["1,5", "2,5"], {"decimal": "."}, "but dataset.decimal is '.'"),
        (["45%", "50%"], {}, "or a hundredth of it"),
        (["900 W", "1.2 kW", "950 W", "1.3 kW"], {}, "in one unit"),
        (["1", "2", "3", "4", "<0.1", "<0.1", "<0.1"], {}, "row 5, column 'obs' has '<0.1'"),
        (["low", "high", "low"], {}, "row 1, column 'obs' has 'low'"),
    ],
)
def test_numbers_in_doubt_are_refused_with_their_place(cells, keys, message):
    with pytest.raises(ConfigError, match=message):
        column(cells, **keys)


def test_a_mark_is_decided_by_a_row_far_below():
    cells = ["1.250"] * 200_000 + ["2.500,5"]
    assert column(cells).obs[()][[0, -1], 0].tolist() == [1250, 2500.5]


@pytest.mark.parametrize(
    "bad", ["Bad", "#N/A", "#DIV/0!", "", "NaN", "inf", "1.#IND", "9.9e37", "-9999", "Off", "1.2.3"]
)
@pytest.mark.parametrize("place", range(3))
def test_a_bad_reading_is_a_gap(bad, place):
    rows = [[i, i / 2, i / 4] for i in range(30)]
    rows[12][place] = bad
    dataset = read(lines(HEADER, rows))
    if (bad, place) == ("-9999", 2):  # a reward may be a penalty
        assert episodes(dataset) == WHOLE
    else:
        assert episodes(dataset) == [list(range(12)), list(range(13, 30))]
        assert f"row 13, column {HEADER.split(',')[place]!r}" in dataset.account.losses[0]


def test_a_reading_of_bad_quality_is_a_gap():
    rows = [[*row, "Bad (comm)" if row[0] == 12 else "Good"] for row in ROWS]
    dataset = read(lines(HEADER + ",Quality", rows))
    assert episodes(dataset) == [list(range(12)), list(range(13, 30))]


@pytest.mark.parametrize(
    "text",
    [
        "sep=,\n" + lines(HEADER, ROWS),
        "# made by logger 2, at 1 Hz\nreward,dense\n" + lines("# " + HEADER, ROWS),
        lines("# obs action reward", ROWS, "  "),
        lines(HEADER + "\nm³/h,1,EUR\nSmp,Avg,Tot", ROWS),
        lines("Obs (m),Action [-],Reward", ROWS),
        lines(HEADER, ROWS).replace("\n", "\r"),
        lines(HEADER, ROWS).replace("\n", "\r\r\n"),
        lines(HEADER + ",", [[*row, ""] for row in ROWS]),
        lines(HEADER, [[*row, ""] for row in ROWS]),
        lines(HEADER + ",note", [[*row, "'til"] if row[0] % 9 == 1 else row for row in ROWS]),
        lines("name," + HEADER, [*([f"n{row[0]}", *row] for row in ROWS), ["Total", 435, 15, 30]]),
        lines(HEADER, ROWS) + "30,0",
        lines(HEADER, ROWS) + "30 rows exported,,\n",
        lines(HEADER, ROWS) + "30 rows exported\n  \n",
        pytest.param(
            lines(HEADER, ROWS) + "\0" * 100,
            marks=pytest.mark.skipif(sys.version_info < (3, 11), reason="csv refuses zero bytes"),
        ),
    ],
)
def test_what_stands_around_the_rows_makes_no_difference(text):
    assert steps(read(text)) == steps(read(lines(HEADER, ROWS)))


def test_a_last_number_that_is_cut_off_is_not_read():
    text = lines("action,reward,obs", [[0, 1, 2000.5 + i] for i in range(30)])
    assert episodes(read(text[:-1]))[0][-1] == 2029.5
    assert episodes(read(text[:-5]))[0][-1] == 2028.5


def test_a_row_for_each_tag_is_refused_with_the_fix():
    text = lines("time,tag,value", [[0, "level", 1], [0, "valve", 2]])
    with pytest.raises(ConfigError, match=r"value of 'tag'\. Pivot"):
        read(text, obs="level", actions="valve")


def test_tags_with_their_own_timestamps_must_agree():
    def text(late):
        stamp = "2026-03-01 10:{:02}".format
        rows = [[stamp(i), i, stamp(i + late * (i > 4)), 0, 1] for i in range(30)]
        return lines("time 1,obs,time 2,action,reward", rows)

    assert episodes(read(text(0))) == WHOLE
    with pytest.raises(ConfigError, match="row 6, column 'time 2' is not the time in 'time 1'"):
        read(text(1))


def test_a_logger_that_starts_again_cuts_the_episode():
    for between in (HEADER, "# restart", "15,1"):
        dataset = read(lines(HEADER, ROWS[:15]) + lines(between, ROWS[15:]))
        assert episodes(dataset) == [list(range(15)), list(range(15, 30))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines(HEADER, ROWS) + lines("action,obs,reward", ROWS), "row 31 is another header"),
        (lines(HEADER, ROWS) + lines(HEADER + ",note", ROWS), "row 31 is another header"),
        (lines("x,y,z", ROWS[:5]) + lines(HEADER, ROWS), "rows of numbers above the header"),
        (lines(HEADER, [[9, *row] for row in ROWS]), "row 1 has 4 cells, and the header has 3"),
        (lines("0,1,2", ROWS), "it has no header"),
        (
            lines(HEADER + ",note", [[*row, '"open' if row[0] == 7 else "ok"] for row in ROWS]),
            "quotation mark .* line 9",
        ),
        (lines("obs,obs,action,reward", [[0, *row] for row in ROWS]), "more than one column"),
        ("", "no header"),
    ],
)
def test_a_file_that_is_not_one_table_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)


def test_a_folders_name_means_nothing(tmp_path):
    (tmp_path / "seed=1 [a]").mkdir()
    assert episodes(read(lines(HEADER, ROWS), "seed=1 [a]/log.csv")) == WHOLE


def test_another_code_page_can_be_named():
    data = lines("Давление,action,reward", ROWS).encode("cp1251")
    with pytest.raises(ConfigError, match=r"dataset\.encoding"):
        read(data, obs="Давление")
    assert episodes(read(data, obs="Давление", encoding="cp1251")) == WHOLE


def test_names_that_differ_by_case_are_two_columns():
    columns = {"v": [1, 2], "V": [230, 231], "action": [0, 1], "reward": [0, 0]}
    pq.write_table(pa.table(columns), "log.parquet")
    assert episodes(read_dataset(DatasetSettings(path="log.parquet", obs="V"))) == [[230, 231]]


@pytest.mark.parametrize(
    "write",
    [str, lambda x: str(np.array(x)), lambda x: repr(np.float32([x])), lambda x: str(tuple(x))],
)
def test_a_cell_may_hold_the_text_of_a_list(write):
    rows = [[f'"{write([i, 1.125, -2.0])}"', f"[{i % 2}]", 1] for i in range(30)]
    dataset = read(lines(HEADER, rows))
    assert steps(dataset)[3] == [3, 1.125, -2, 1, 1, 4, 1.125, -2, 0, 0]
    assert dataset.columns["obs", ()] == ["obs[0]", "obs[1]", "obs[2]"]


@pytest.mark.parametrize(
    "cell", [lambda i: [i, 7.0], lambda i: [[i], [7.0]], lambda i: {"x": i, "y": [7.0]}]
)
def test_a_cell_may_hold_a_list_or_a_struct(cell):
    columns = {
        "obs": [cell(i) for i in range(4)] + [None],
        "action": [[0.5]] * 5,
        "reward": [1] * 5,
    }
    pq.write_table(pa.table(columns), "log.parquet")
    found = steps(read_dataset(DatasetSettings(path="log.parquet")))
    assert found == [[i, 7, 0.5, 1, i + 1, 7, 0, i == 2] for i in range(3)]


def test_next_observations_are_matched_by_name():
    columns = {"obs_0": [1], "obs_1": [2], "next_obs_1": [4], "next_obs_0": [3]}
    dataset = read_table(columns | {"action": [0], "reward": [0]}, obs=["obs_1", "obs_0"])
    assert steps(dataset) == [[2, 1, 0, 0, 4, 3, 0, 1]]


def test_a_workbook_with_two_sheets_of_logs_needs_a_word():
    book = pytest.importorskip("openpyxl").Workbook()
    for name, offset in (("May", 0), ("June", 1.125)):
        sheet = book.create_sheet(name)
        sheet.append(["clock", *HEADER.split(",")])
        for i in (0, 1, 2, 9, 10):
            sheet.append([dt.time(10, i), offset + i, True, 1])
    book.save("log.xlsx")
    with pytest.raises(ConfigError, match=r"'May', 'June' .* dataset\.sheet"):
        read_dataset(DatasetSettings(path="log.xlsx"))
    dataset = read_dataset(DatasetSettings(path="log.xlsx", sheet="June"))
    assert episodes(dataset) == [[1.125, 2.125, 3.125], [10.125, 11.125]]


@pytest.mark.parametrize("name", ["log.xlsx", "log.parquet", "log.csv.gz"])
def test_a_damaged_file_is_refused(name):
    with pytest.raises(ConfigError, match="cannot be read"):
        read(lines(HEADER, ROWS), name)


def test_a_table_too_large_for_memory_is_refused_from_its_size(monkeypatch):
    monkeypatch.setattr("rl_training.machine.memory_limit", lambda: 100_000)
    with pytest.raises(ConfigError, match="with about 30,002 rows, needs"):
        read(lines(HEADER, [[1, 0, 1]] * 30_000).replace(HEADER, "obs,act,rew   "))


def test_parquet_from_a_database_with_decimals_and_zoned_times():
    duckdb = pytest.importorskip("duckdb")
    duckdb.sql(
        "COPY (SELECT i::DECIMAL(9, 2) AS obs, i % 2 AS action, 1 AS reward,"
        " TIMESTAMPTZ '2026-03-01 00:00:00+01' + to_minutes(i) AS time"
        " FROM range(30) AS rows(i) ORDER BY i DESC) TO 'log.parquet'"
    )
    assert episodes(read_dataset(DatasetSettings(path="log.parquet"))) == WHOLE
