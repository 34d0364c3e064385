"""Episodes, order and gaps. Each log's observation counts its true steps."""

import datetime as dt
import itertools
import random

import numpy as np
import pytest

from rl_training.errors import ConfigError
from tests.datasets.logs import episodes, lines, read, read_table, steps

START = dt.datetime(2026, 3, 3, 23, 50)


def log(obs, keys=None, **columns):
    rows = zip(obs, *columns.values(), strict=True)
    text = lines(",".join(["action,reward,obs", *columns]), ([0, 1, *row] for row in rows))
    return read(text, **keys or {})


def runs(*edges):
    return [list(range(a, b)) for a, b in itertools.pairwise(edges)]


def at(seconds, form="%Y-%m-%d %H:%M:%S"):
    return [(START + dt.timedelta(seconds=float(x))).strftime(form) for x in seconds]


ENDS = [i % 10 == 9 for i in range(30)]


@pytest.mark.parametrize(
    "columns",
    [
        {"done": ENDS},
        {"Terminals": ENDS},
        {"is_done": ["1" if end else "" for end in ENDS]},
        {"not_done": [float(not end) for end in ENDS]},
    ],
)
def test_a_flag_ends_an_episode_under_its_usual_names(columns):
    assert episodes(log(range(30), **columns)) == [[*x, "end"] for x in runs(0, 10, 20, 30)]


def test_done_is_truncation_where_another_column_says_so():
    expected = [[*range(10)], [*range(10, 20), "end"], [*range(20, 30), "end"]]
    assert episodes(log(range(30), done=ENDS, timeout=[i == 9 for i in range(30)])) == expected
    really = [i in (19, 29) for i in range(30)]
    assert episodes(log(range(30), done=ENDS, terminated=really)) == expected


@pytest.mark.parametrize(
    "columns",
    [
        {"step": [i % 10 for i in range(30)]},
        {"t": [i % 10 / 50 for i in range(30)]},
        {"Time (s)": [i % 10 + i / 1000 for i in range(30)]},
        {"Schritt": [i % 10 + 1 for i in range(30)]},
        {"": [i % 10 for i in range(30)]},
        {"global_step": range(30), "episode_step": [i % 10 for i in range(30)]},
        {"is_first": [i % 10 == 0 for i in range(30)]},
        {"run_id": ["b"] * 10 + ["a"] * 10 + ["b"] * 10},
        {"episode": [0] * 10 + [1] * 10 + [0] * 10, "time": at(range(0, 1800, 60))},
        {"seed": [0] * 20 + [1] * 10, "episode": [0] * 10 + [1] * 20},
    ],
)
def test_an_episode_ends_where_a_column_starts_again(columns):
    dataset = log(range(30), **columns)
    assert sorted(episodes(dataset)) == runs(0, 10, 20, 30)
    assert not dataset.account.gaps


@pytest.mark.parametrize(
    "columns",
    [
        {"step": [1] * 10 + [2] * 12 + [1] * 8},  # of a recipe
        {"T": [90 - i / 2 for i in range(30)]},
        {"id": range(500, 530), "end": ["x"] * 30, "unit": ["W"] * 30},
        {"hour": [i % 6 for i in range(30)], "note": ["ok", "check"] * 15},
        {"cycle": [f"00:0{i * 7 % 10}:00" for i in range(30)]},
        {"date": ["2026-03-03"] * 30},
    ],
)
def test_a_name_alone_does_not_give_a_column_a_role(columns):
    assert episodes(log(range(30), **columns)) == runs(0, 30)


def test_a_column_can_be_ignored():
    assert episodes(log(range(30), {"ignore": ["done"]}, done=ENDS)) == runs(0, 30)


def test_a_column_can_be_observed_and_name_the_episode():
    keys = {"obs": ["setpoint", "obs"], "episode": "setpoint"}
    dataset = log(range(6), keys, setpoint=[300] * 3 + [301] * 3)
    assert episodes(dataset) == [[300] * 3, [301] * 3]


MIXED = [100 * machine + i for i in range(10) for machine in range(3)]
APART = [[*range(x, x + 10)] for x in (0, 100, 200)]
TICKS = [x % 100 for x in MIXED]


@pytest.mark.parametrize(
    "columns",
    [
        {"episode": "ABC" * 10},
        {"env": [0, 1, 2] * 10, "episode": [0] * 30},
        {"machine": "ABC" * 10, "time": at(range(0, 600, 20))},
        {"Anlage": "ABC" * 10, "Zeit": at(60 * np.array(TICKS))},
        {"Anlage": "ABC" * 10, "step": TICKS},
    ],
)
def test_machines_in_one_table_are_taken_apart(columns):
    assert episodes(log(MIXED, **columns)) == APART


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"Anlage": "ABC" * 10}, "same 'Anlage' .* dataset.episode"),
        ({"Anlage": "ABC" * 10, "time": at(range(0, 600, 20))}, "same 'Anlage'"),
        ({"nr": [1, 2, 3] * 10, "time": TICKS}, "differ in 'nr'.* dataset.episode"),
        ({"time": at(60 * np.array(TICKS))}, "rows 1 and 2 have the same 'time'"),
        ({"episode": random.Random(0).sample("ABC" * 10, 30)}, "mixed in no order"),
        ({"time": np.cumsum(np.arange(30) % 3 * 40 + 1) ** 2}, "not equally long"),
        ({"episode": 2 - np.arange(30) // 10}, "'episode' counts down"),
        ({"minutes": range(150, 0, -5)}, "'minutes' does not count up.* dataset.step"),
        (
            {"time": [f"Monday 10h{59 - i}" for i in range(30)]},
            "'Monday 10h59', which is not a time",
        ),
        ({"Anlage": "ABC" * 10, "time": at(60 * np.array(TICKS) + [0, 1, 2] * 10)}, "'Anlage'"),
        ({"episode": np.arange(30) // 10, "done": ENDS[::-1]}, "newest first"),
    ],
)
def test_an_order_in_doubt_is_refused(columns, message):
    with pytest.raises(ConfigError, match=message):
        log(MIXED, **columns)


def test_machines_that_nothing_names_are_refused():
    with pytest.raises(ConfigError, match="as if 3 machines or environments took turns"):
        log((np.random.default_rng(0).normal(size=(40, 3)).cumsum(0) + 30 * np.arange(3)).ravel())
    for wave in (np.sin(2 * np.arange(240)), np.sin(3 * np.arange(240)), np.arange(240) * 7 % 13):
        assert len(episodes(log(wave))) == 1
    daily = np.sin(np.arange(240) * np.pi / 12) + np.random.default_rng(0).normal(0, 0.01, 240)
    assert len(episodes(log(daily))) == 1


def test_a_label_ends_an_episode_only_where_the_readings_leap():
    assert episodes(log(sorted(MIXED), Anlage=sorted("ABC" * 10))) == APART
    assert episodes(log(range(30), operator=sorted("ABC" * 10))) == runs(0, 30)


def test_months_are_not_taken_for_days():
    firsts = [f"01/{i % 12 + 1:02}/{2026 + i // 12}" for i in range(30)]
    assert episodes(log(range(30), date=firsts)) == runs(0, 30)


def test_episodes_of_single_rows_are_refused():
    with pytest.raises(ConfigError, match="Nearly every row ends an episode, according to 'x'"):
        log(range(30), {"episode": "x"}, x=range(30))


@pytest.mark.parametrize(
    "order",
    [
        [*range(29, -1, -1)],
        random.Random(0).sample(range(30), 30),
        [*range(15, 30), *range(15)],
        [*range(10), 11, 10, *range(12, 30)],
    ],
)
@pytest.mark.parametrize("name", ["time", "step", "stamp"])
def test_rows_are_put_in_order(order, name):
    clock = at(60 * np.array(order)) if name == "stamp" else order
    assert episodes(log(order, **{name: clock})) == runs(0, 30)


@pytest.mark.parametrize(
    "form",
    [
        "%d/%m/%Y %H:%M",
        "%m/%d/%Y %H:%M",
        "%y-%m-%d %H:%M:%S",
        "%d.%m.%Y %H:%M:%S",
        "%a %b %d %H:%M:%S CET %Y",
        "%Y-%m-%dT%H:%M:%S.000Z",
        "%Y-%m-%d %H:%M:%S GMT+0100",
        "%Y%m%d_%H%M%S",
        "%H:%M:%S",
        "%I:%M %p",
        "%d.%m.%Y,%H:%M",
    ],
)
def test_a_log_goes_on_through_midnight_and_is_cut_at_its_hole(form):
    ticks = [*range(20), *range(25, 35)]
    name = "Datum,Uhrzeit" if "," in form else "stamp"
    dataset = log(ticks, **{name: at(60 * np.array(ticks), form)})
    assert episodes(dataset) == [[*range(20)], [*range(25, 35)]]
    assert dataset.account.gaps == 1


def test_the_order_of_day_and_month_can_be_given():
    stamps = at(range(0, 1800, 60), "%d/%m/%Y %H:%M")
    assert "day first" in log(range(30), stamp=stamps).account.notes[0]
    assert episodes(log(range(30), {"day_first": False}, stamp=stamps)) == runs(0, 10, 30)
    with pytest.raises(ConfigError, match="Write all dates in one form"):
        log(range(3), stamp=["13/01/2026 10:00", "13/01/2026 10:01", "01/14/2026 10:00"])


def test_an_hour_that_local_time_repeats_is_not_shuffled_together():
    minutes = [*range(0, 180, 15), *range(120, 300, 15)]
    assert episodes(log(range(24), time=at(60 * np.array(minutes)))) == runs(0, 12, 24)


def test_offsets_from_utc_count():
    stamps = [f"2026-10-25T0{h}:{m}0:00+0{z}:00" for h, z in ("12", "22", "21") for m in "03"]
    assert episodes(log(range(6), stamp=stamps)) == runs(0, 6)


@pytest.mark.parametrize("period", [0.3, 0.9, 1.03, 1.4, 10])
def test_rounded_stamps_are_no_gaps(period):
    form = "%Y-%m-%d %H:%M" + ":%S" * (period < 10)
    assert episodes(log(range(200), time=at(period * np.arange(200), form))) == runs(0, 200)


def test_rows_of_one_stamp_are_reversed_only_if_they_join_up():
    stamps = at(range(0, 600, 10), "%Y-%m-%d %H:%M")[::-1]
    assert episodes(log(range(59, -1, -1), time=stamps)) == runs(0, 60)
    forwards = [54 - i // 6 * 6 + i % 6 for i in range(60)]
    assert episodes(log(forwards, time=stamps, step=forwards)) == runs(0, 60)
    with pytest.raises(ConfigError, match="order of its rows is not known"):
        log(forwards, time=stamps)


def test_a_rows_number_may_run_against_its_time():
    assert episodes(log(range(29, -1, -1), record=range(30), time=at(range(290, -1, -10)))) == runs(
        0, 30
    )


def test_a_counter_under_any_name_shows_its_holes():
    ticks = [*range(20), *range(25, 40)]
    assert episodes(log(ticks, Minuten=5 * np.array(ticks))) == [[*range(20)], [*range(25, 40)]]


def test_one_lost_second_is_a_gap():
    ticks = [*range(20), *range(21, 40)]
    assert episodes(log(ticks, time=at(ticks))) == [[*range(20)], [*range(21, 40)]]


def test_a_loops_wall_clock_does_not_cut_its_steps():
    clock = 1.8e9 + np.random.default_rng(0).exponential(0.002, 90).cumsum()
    assert episodes(log(range(90), timestamp=clock)) == runs(0, 90)
    assert episodes(log(range(90), timestamp=(clock - 1.8e9) * 1e3, step=range(90))) == runs(0, 90)


def test_rows_that_pandas_dropped_leave_a_gap():
    frame = pytest.importorskip("pandas").DataFrame({"obs": range(30), "action": 0, "reward": 1})
    assert episodes(read_table(frame[frame.obs != 12])) == [[*range(12)], [*range(13, 30)]]
    shuffled = frame.sample(frac=1, random_state=0)
    with pytest.raises(ConfigError, match="'index' does not count up"):
        read_table(shuffled)
    assert episodes(read_table(shuffled, step="index")) == runs(0, 30)


def test_the_parts_of_a_time_may_each_have_a_column():
    ticks = [*range(800, 740, -1), *range(735, 700, -1)]
    moments = [START + dt.timedelta(hours=tick - 60) for tick in ticks]
    parts = {unit: [getattr(x, unit) for x in moments] for unit in ("year", "month", "day", "hour")}
    expected = [[*range(701, 736)], [*range(741, 801)]]
    assert episodes(log(ticks, **parts)) == expected
    assert episodes(log(ticks, date=[x.date() for x in moments], hour=parts["hour"])) == expected


def test_a_loop_that_logs_after_each_step_is_aligned():
    rows = [[0, 0, "", "", ""], [0, 1, 5, 1, 0], [0, 2, 6, 2, 1], [1, 7, "", "", ""]]
    rows += [[1, 8, 7, 3, 0]]
    header = "episode,obs,action,reward,done"
    expected = [[0, 5, 1, 1, 0, 0], [1, 6, 2, 1, 1, 0], [7, 7, 3, 8, 0, 1]]
    assert steps(read(lines(header, rows))) == expected
    with pytest.raises(ConfigError, match="row 1 has an observation, but no action or reward"):
        read(lines(header, rows[:3]))


def test_the_resets_of_a_vector_environment_are_no_steps():
    rows, expected = [], []
    for start in range(0, 50, 10):
        rows += [[start + i + 0.5, 0, 1, start + i + 1.5, i == 2] for i in range(3)]
        rows += [[start + 3.5, 0, 0, start + 10.5, False]]
        expected += [[start + 0.5, start + 1.5, start + 2.5, "end"]]
    assert episodes(read(lines("obs,action,reward,next_obs,done", rows[:-1]))) == expected
    assert episodes(read(lines("obs,action,reward,x,done", rows[:-1]))) == expected
