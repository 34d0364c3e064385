import csv
import json
import shutil
from pathlib import Path

import gymnasium
import pytest
from playwright.sync_api import sync_playwright

from rl_training import TrainConfig
from rl_training.run.folder import OWN_ENVIRONMENTS, RunFolder
from tests.helpers import append_metrics
from tests.tasks import Costly

HOSTILE = '</script><img src=x onerror="console.error(1)"><b>%{x} & \x1b[31m'


def made_up(path, finals, env_id="A-v0", seed=0, total=20, **algo_kwargs):
    """A run folder for each final score."""
    for number, final in enumerate(finals, seed):
        folder = RunFolder(Path(path, f"{env_id}-{number}"))
        folder.path.mkdir(parents=True)
        fields = {"env_id": env_id, "seed": number, "total_timesteps": total}
        folder.describe(TrainConfig(algo="dqn", algo_kwargs=algo_kwargs, **fields), {})
        for step, score in ((10, 0), (20, final)):
            append_metrics(folder, step, {"eval_return_mean": score, "time_elapsed": step / 9})


def numbers(cli, *folders):
    outcome = cli("report", *folders, "--csv", "numbers.csv")
    assert list(outcome.values) == ["csv_path", "report_path"], outcome.err
    with open("numbers.csv") as file:
        rows = list(csv.reader(file))[1:]
    return {tuple(row[:4]): float(row[5]) for row in rows}, outcome.err


def test_groups_are_named_by_what_differs_and_compared(cli):
    made_up("low", [1, 2, 3, 4, 10], gamma=0.5)
    made_up("high", [6, 7, 8, 9, 10], gamma=0.9)
    made_up("low", [10] * 5, "B-v0", gamma=0.5)
    made_up("high", [20] * 5, "B-v0", gamma=0.9)
    found, table = numbers(cli, "low", "high")
    low, high = "dqn (gamma=0.5)", "dqn (gamma=0.9)"
    assert (found["iqm", "A-v0", low, ""], found["mean", "A-v0", low, ""]) == (3, 4)
    assert found["iqm", "all environments, scaled", low, ""] == pytest.approx(
        (0.3 + 0.4 + 4 * 0.5) / 6
    )
    assert found["probability_of_improvement", "", high, low] == pytest.approx((20.5 / 25 + 1) / 2)
    assert ("A is better" in table, "too few seeds" in table) == (True, False)
    assert "<td>algo_kwargs.gamma</td><td>0.5</td><td>0.9</td>" in Path("report.html").read_text()


def given(path, finals, seed, env=None, eval_env=None):
    """Runs with functions of their own, and a record of them if there are any to name."""
    made_up(path, finals, None, seed)
    for folder in Path(path).iterdir() if env else ():
        (folder / OWN_ENVIRONMENTS).write_text(json.dumps({"env": env, "eval_env": eval_env}))


def test_runs_are_filed_under_the_function_that_scored_them(cli):
    given("a", [1], 0, "m.small#01")
    given("b", [101], 1, "m.<lambda>#02")
    given("c", [7], 2, "m.<lambda>#03")
    given("d", [5], 3, "m.easy#04", "m.small#01")
    found, table = numbers(cli, ".")
    assert {key[1:3]: value for key, value in found.items() if key[0] == "mean"} == {
        ("m.small", "dqn"): 1,
        ("m.small", "dqn (trained_on=m.easy#04)"): 5,
        ("m.<lambda>#02", "dqn"): 101,
        ("m.<lambda>#03", "dqn"): 7,
        ("all environments, scaled", "dqn"): pytest.approx((0.2 + 1 + 1) / 3),
    }
    assert "told apart" not in table
    given("e", [1, 101], 4)
    assert "2 runs have no record of their env= function" in numbers(cli, ".")[1]


def test_returns_that_never_vary_get_no_common_scale(cli):
    made_up("a", [0, 0])
    made_up("a", [0, 0], "B-v0")
    assert {key[1] for key in numbers(cli, "a")[0]} == {"A-v0", "B-v0"}


def test_a_run_is_not_shown_on_another_environment_without_a_word(cli, small):
    task = {"env_id": "CartPole-v1", "eval_env": lambda: gymnasium.make("CartPole-v1")}
    folder = small("c51", backend="torch", **task).learn(10).run_dir
    numbers(cli, folder)
    assert "only its script can make" in Path("report.html").read_text(encoding="utf-8")
    filmed = cli("record", "--checkpoint", folder, "--output", "a.gif", "--max-steps", 1)
    assert (filmed.status, "CartPole-v1 is used in its place" in filmed.err) == (0, True)


def test_it_says_what_weakens_the_answer(cli):
    made_up("a", [1, 2], gamma=0.5)
    made_up("again", [1], gamma=0.5)
    made_up("b", [8, 9], gamma=0.9, total=99)
    with Path("a/A-v0-0/metrics.jsonl").open("a") as file:
        file.write('{"step": 30, "metr')
    _, table = numbers(cli, ".")
    for remark in (
        "too few seeds to tell",
        "seed 0 twice",
        "2 of the runs are unfinished",
        "numbers of steps",
    ):
        assert remark in table
        assert remark in Path("report.html").read_text()
    assert "A is better" not in table


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["missing"], "not a folder"), (["empty"], "no run"), (["a", "--output", "x.txt"], ".html")],
)
def test_bad_input_is_refused(cli, arguments, cause):
    made_up("a", [1])
    Path("empty").mkdir()
    outcome = cli("report", *arguments)
    assert (outcome.status, cause in outcome.err) == (2, True)


@pytest.fixture
def browser_path():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    return next(found, None) or pytest.skip("needs Chromium")


def test_a_browser_shows_limits_and_an_episode_beside_the_baseline(cli, small, browser_path):
    class Named(Costly):
        metadata = {"observation_names": [HOSTILE], "action_names": ["valve"]}  # noqa: RUF012

    model = small(env=Named, limits={"cost": 6.5})
    model.add_baseline("PI", lambda obs: 1)
    result = model.learn()
    assert cli("report", result.run_dir).status == 0
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        page.goto(Path("report.html").absolute().as_uri())
        chart = page.locator("h2:text('Episodes') ~ .grid .chart").first
        chart.locator(".legendtext").first.wait_for()
        titles = [HOSTILE, "valve (command)", "reward", "cost (sum so far)"]
        assert chart.locator(".annotation-text").all_text_contents() == titles
        assert chart.locator(".legendtext").all_text_contents() == ["policy", "PI", "limit"]
        assert chart.locator(".scatterlayer .trace").count() == 2 * 4 + 1
        cells = page.locator("h2:text('Limits') ~ .table").first.locator("td").all_text_contents()
        assert cells[2:4] + cells[6:] == ["cost", "6.5", "1 of 1", "0 of 17 (0%)"]
        assert page.locator("img").count() == 0


def test_a_browser_draws_it_offline_and_names_stay_text(cli, small, browser_path):
    runs = {}
    for algo, name in (("c51", HOSTILE), ("qr_dqn", "=1+1"), ("dqn", "plain")):
        for seed in (0, 1):
            folder = small(algo, seed=seed, output_dir="study").learn().run_dir
            runs[folder.name] = {"variant": name}
    manifest = {"format": "rl-training study", "format_version": 1, "runs": runs}
    Path("study/study.json").write_text(json.dumps(manifest))
    found, table = numbers(cli, "study")
    assert ("iqm", "Drift-v0", "'=1+1", "") in found
    assert "\x1b" not in table

    trouble, requests = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path)
        page = browser.new_context(offline=True).new_page()
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := Path("report.html").absolute().as_uri())
        page.wait_for_function("document.querySelectorAll('.heatmaplayer image').length == 4")
        charts = page.locator(".chart").all()
        assert len(charts) == 2 + 1 + 3 + 5 + 2
        assert all(chart.locator(".trace, .hm").count() for chart in charts)
        assert HOSTILE in charts[0].locator(".legendtext").all_text_contents()
        assert page.locator("img").count() == 0
    assert (
        trouble,
        [request for request in requests if not request.startswith(("data:", "blob:"))],
    ) == ([], [url])
