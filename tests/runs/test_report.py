import json
import os
import re
import shutil
import subprocess
import sys
import tracemalloc
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest
from playwright.sync_api import expect, sync_playwright
from support import ROOT

from headrace.core.errors import ConfigError
from headrace.experiment.config import Experiment
from headrace.runs.report import write_report
from headrace.runs.report.records import read_history


class Page(HTMLParser):
    """The report of these folders, parsed as HTML."""

    def __init__(self, *folders):
        super().__init__()
        self.source, self.builder = write_report(folders).read_text("utf-8"), TreeBuilder()
        self.feed(self.source)
        self.root = self.builder.close()

    def handle_starttag(self, name, attributes):
        self.builder.start(name, dict(attributes))
        if name == "meta":
            self.builder.end(name)

    def handle_endtag(self, name):
        self.builder.end(name)

    def handle_data(self, text):
        if not text.isspace():  # the templates are indented
            self.builder.data(text)

    def texts(self, path):
        return [list(element.itertext()) for element in self.root.iterfind(f".//{path}")]

    def chart(self, title):
        (chart,) = (c for c in self.root.iter("figure") if c.findtext(".//h3") == title)
        return chart

    def legend(self, title):
        return dict(entry.itertext() for entry in self.chart(title).iter("li"))

    def data(self, title):
        """For each series: its x, mean, low and high."""
        return json.loads(self.chart(title).get("data-chart"))["series"]

    def marks(self, title):
        marks = self.chart(title).iterfind(".//*[@data-at]")
        return {(float(mark.get("data-at")), mark.get("title")) for mark in marks}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def rows_of(**columns):
    """Each row takes a second and 100 steps, unless `seconds` says otherwise."""
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [{"steps": 100 * n, "seconds": n} | row for n, row in enumerate(rows, 1)]


@pytest.fixture
def make_run(tmp_path):
    def make_run(rows=(), name="run", summary=None, warnings=(), **settings):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        config = {"format": 1, "env": {"id": "Toy-v0"}, "algorithm": {"type": "ppo"}} | settings
        write_lines(folder / "config.yaml", [config])
        write_lines(folder / "metrics.jsonl", rows)
        if summary:
            write_lines(folder / "summary.json", [{"format": 1} | summary])
        if warnings:
            write_lines(folder / "warnings.jsonl", warnings)
        return folder

    return make_run


def test_the_head_sums_up_the_run(make_run):
    summary = {"reason": "reached the target", "steps": 334848, "seconds": 300.0}
    summary |= {"steps_per_second": 1116.2, "mean_return": 475.9}
    summary |= {"limit": "actors", "diagnosis": "Add actors."}
    assert Page(make_run(summary=summary)).texts("article") == [
        [
            *("limit: actors", "run", "Toy-v0 · ppo"),
            *("return", "475.9", "steps", "334,848", "steps/s", "1,116", "time", "5 min"),
            *("Ended: reached the target.", "Add actors."),
        ]
    ]


@pytest.mark.processes
def test_a_stored_folder_of_format_1_is_reported_without_a_training_library(tmp_path):
    folder = shutil.copytree(ROOT / "tests/formats/run-1", tmp_path / "old")
    check = (
        "import sys, pathlib; from headrace.runs.report import write_report;"
        "print(write_report([pathlib.Path('old')]), {'torch', 'gymnasium'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-P", "-c", check], cwd=tmp_path, timeout=60)
    assert output == b"old/report.html set()\n"
    page = (folder / "report.html").read_text("utf-8")
    assert "<dt>steps</dt><dd>64</dd>" in page
    assert not re.search(r'<link|src=|url\(|@import|href="[^#]', page)


@pytest.mark.parametrize("summary", [None, {"reason": "interrupted", "steps": 100}])
def test_a_running_or_resumed_run_is_shown_up_to_its_last_whole_line(make_run, summary):
    folder = make_run(rows_of(mean_return=[1, 2]), summary=summary)
    with (folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"steps": 300, "mean_return": 3')
    page = Page(folder)
    assert page.texts("article//dd") == [["2"], ["200"], ["\N{EN DASH}"], ["2 s"]]
    assert page.texts("article/p")[-1] == ["Not ended: it is still running, or it was killed."]


def test_a_run_of_the_newest_format_is_reported(make_run):
    folder = make_run(rows_of(mean_return=[1]), format=Experiment.model_fields["format"].default)
    assert Page(folder).texts("article/h2") == [["run"]]


def test_a_run_with_no_update_yet_says_so(make_run):
    folder = make_run()
    (folder / "metrics.jsonl").unlink()
    assert Page(folder).texts("footer") == [["No update has been logged yet."]]


def test_returns_are_drawn_to_scale_with_their_stages(make_run):
    page = Page(make_run(rows_of(mean_return=[0, 10, None, 5], stage=[0, 0, 1, 1])))
    assert page.data("Toy-v0, by steps")[0][:2] == [[100, 200, 400], [0, 10, 5]]
    assert page.marks("Toy-v0, by steps") == {(200, "run: stage 1 from step 200")}


def test_an_evaluation_is_drawn_at_its_checkpoint(make_run):
    evaluated = {"eval/steps": [None, None, 100], "eval/mean_return": [None, None, 7]}
    page = Page(make_run(rows_of(**evaluated, **{"info/lost": [1, 2, 3]})))
    assert page.data("eval/mean_return")[0][:2] == [[100], [7]]
    assert page.texts("section[@id='episodes']//h3") == [["info/lost"]]


def test_each_environment_has_its_own_axis_for_returns(make_run):
    near = make_run(rows_of(mean_return=[1]), "near")
    far = make_run(rows_of(mean_return=[-900]), "far", env={"id": "Far-v0"})
    page = Page(near, far)
    assert page.legend("Toy-v0, by time") == {"near": "1"}
    assert page.legend("Far-v0, by time") == {"far": "-900"}


def test_the_rate_is_the_momentary_one(make_run):
    page = Page(make_run(rows_of(seconds=[1, 2, 2, 6], steps_per_second=[777] * 4)))
    assert page.data("Steps a second")[0][:2] == [[200, 400], [100, 25]]
    assert page.legend("Steps a second") == {"run": "25"}


def test_a_thinned_rate_is_steps_over_seconds(make_run):
    seconds = [5 * (n // 2) + n % 2 for n in range(480)]
    history = read_history(make_run(rows_of(seconds=seconds)) / "metrics.jsonl")
    assert history.metrics["steps_per_second"][-1][2:] == pytest.approx((200 / 5, 25, 100))


def test_time_is_split_by_seconds_and_not_by_rows(make_run):
    learner = {"time/update": [1, 1], "time/waiting": [0, 8]}
    actors = {"actor_time/inference": [None, 0.75], "actor_time/table_full": [None, 0.25]}
    page = Page(make_run(rows_of(**learner, **actors)))
    assert list(page.legend("run: learner").values()) == ["20%", "0%", "80%", "0%"]
    assert page.data("run: learner")[0][1] == pytest.approx([1, 1, 1 / 9])
    assert page.legend("run: actors")["table full"] == "25%"


def test_heads_and_the_users_own_figures_are_drawn_and_constants_are_listed(make_run):
    columns = {"entropy/action.move": [1, 0.5], "world_loss": [3, 2], "novelty": [4, 8]}
    page = Page(make_run(rows_of(**columns, temperature=[0.5, 0.5], gpu_utilization=[None] * 2)))
    assert page.texts("section[@id='losses']//h3") == [["world_loss"], ["entropy/action.move"]]
    assert page.legend("novelty") == {"run": "8"}
    assert page.texts("ul[@class='constants']") == [["Throughout:", "temperature", "0.5"]]
    assert "GPU" not in page.source


def test_what_is_not_a_finite_number_is_left_out(make_run):
    odd = [None, "high", [1], True, float("nan"), float("inf"), 10**400]
    page = Page(make_run([{"steps": 1}, [], {"loss": 9}, *rows_of(loss=[*odd, 2])]))
    assert page.data("loss")[0][:2] == [[800], [2]]
    assert page.legend("loss") == {"run": "2"}


def test_a_long_run_is_thinned_in_little_memory_and_keeps_its_spikes(make_run):
    losses = [0.0] * 20_000
    losses[777], losses[12_345] = -50.0, 50.0
    folder = make_run(rows_of(loss=losses))
    tracemalloc.start()
    points = read_history(folder / "metrics.jsonl").metrics["loss"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (folder / "metrics.jsonl").stat().st_size / 3
    assert len(points) <= 240
    assert (min(p.low for p in points), max(p.high for p in points)) == (-50, 50)
    page = Page(folder)
    *_, lows, highs = page.data("loss")[0]
    assert (min(lows), max(highs)) == (-50, 50)
    assert len(page.source) < 100_000


def test_the_latest_warnings_are_listed_and_marked_on_their_chart(make_run):
    warning = {"steps": 100, "seconds": 1.5, "kind": "lag"}
    warnings = [warning | {"message": f"Number {n}."} for n in range(1, 61)]
    folder = make_run(rows_of(policy_lag=[1, 9], entropy=[1, 1]), warnings=warnings)
    with (folder / "warnings.jsonl").open("a") as file:
        file.write('{"steps": 2')
    page = Page(folder)
    rows = page.texts("table[@class='warnings']/tbody/tr")
    assert (len(rows), rows[-1]) == (50, ["100", "1.5 s", "lag", "Number 60."])
    assert page.texts("article/a") == [["60 warnings"]]
    assert (100, "run: Number 60.") in page.marks("Policy lag")
    assert not page.marks("entropy")


def test_runs_get_distinct_names_and_their_differing_settings_come_first(make_run):
    first, second = make_run(name="a/run", seed=1), make_run(name="b/run", seed=2, steps=5)
    page = Page(first, second, first, make_run(name="b/other", seed=1))
    assert page.texts("table[@class='different']//tr") == [
        ["setting", "a/run", "b/run", "other"],
        ["seed", "1", "2", "1"],
        ["steps", "\N{EN DASH}", "5", "\N{EN DASH}"],
    ]
    assert page.texts("div[@class='settings']/dl") == [
        ["algorithm.type", "ppo"],
        ["env.id", "Toy-v0"],
    ]
    assert [path.parent for path in first.parents[1].rglob("report.html*")] == [first]


def test_the_users_text_stays_text(make_run):
    text = "\"'><img src=x onerror=f()>&amp;é"
    folder = make_run(
        rows_of(**{text: [1, 2]}, mean_return=[1, 2]),
        name=text,
        summary={"reason": text, "limit": text, "diagnosis": text},
        warnings=[{"steps": 100, "kind": text, "message": text}],
        env={"id": text, "args": {text: text}},
    )
    page = Page(folder)
    assert not [e for e in page.root.iter() if e.tag == "img" or "onerror" in e.attrib]
    assert page.legend(text) == {text: "2"}
    assert [f"env.args.{text}", text] in page.texts("dl/div")


def test_the_users_text_stays_text_in_a_sweep(tmp_path):
    text = "\"'><img src=x onerror=f()>&amp;{{ 1 + 1 }}"
    folder = shutil.copytree(ROOT / "tests/formats/sweep-1", tmp_path / "sweep")
    odd = {"name": "algorithm.gamma=0.5,seed=1", "changes": {"x": text}, "seed": 1, "error": text}
    with (folder / "runs.jsonl").open("a") as runs:
        runs.write(json.dumps(odd | {"state": "finished"}) + "\n")
    page = Page(folder)
    assert not [e for e in page.root.iter() if e.tag == "img" or "onerror" in e.attrib]
    assert page.texts("nav") == [["Scores", "Returns", "Differences", "Runs"]]
    assert f"x={text}" in page.legend("Mean return in evaluation")
    assert [odd["name"], "finished", text] in page.texts("section[@id='runs']//tr")


@pytest.mark.processes
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_charts_hover_zoom_and_hide_with_no_network(make_run, cleanup):
    name = "<img src=x onerror=alert(1)>&amp;"
    columns = {"mean_return": range(10, 110), "</script>": range(100), "time/update": [1] * 100}
    runs = [make_run(rows_of(**columns), name), make_run(rows_of(mean_return=[5000] * 50), "other")]
    address = write_report(runs).as_uri()
    chromium = cleanup.enter_context(sync_playwright()).chromium
    alone = ["--host-resolver-rules=MAP * ~NOTFOUND"]
    browser = chromium.launch(executable_path=shutil.which("chromium"), args=alone)
    page, trouble = cleanup.enter_context(browser).new_page(), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on("request", lambda request: request.url == address or trouble.append(request.url))
    page.goto(address)
    assert page.locator("canvas").count() == page.locator("figure").count() == 5
    chart = page.locator("figure").first
    assert chart.locator(".key").all_text_contents() == [name, "other"]

    def scale(axis, condition):
        check = f"chart => (({{min, max}}) => {condition})(chart.plot.scales.{axis})"
        page.wait_for_function(check, arg=chart.element_handle())

    area = chart.locator(".u-over").bounding_box()
    left, middle = area["x"], area["y"] + area["height"] / 2
    page.mouse.move(left + 1, middle)
    expect(chart.locator("b")).to_have_text(["10", "5K"])
    page.mouse.down()
    page.mouse.move(left + area["width"] / 4, middle, steps=3)
    page.mouse.up()
    scale("x", "max < 3000")
    page.mouse.dblclick(left + 9, middle)
    scale("x", "max == 10000")
    scale("y", "max >= 5000")
    chart.locator("button").last.click()
    scale("y", "max <= 1000")
    assert not trouble


def test_a_folder_name_need_not_be_utf_8(make_run):
    assert Page(make_run(name=os.fsdecode(b"caf\xe9"))).texts("article/h2") == [["caf\ufffd"]]


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("config.yaml", None, "is not a run folder: it has no config.yaml"),
        ("config.yaml", "- other: program", "is not a run folder"),
        ("config.yaml", "{", "Cannot read"),
        ("config.yaml", "format: 3", "has format 3, and this version reads up to 2"),
        ("summary.json", '{"format": 3, "steps": "many"}', "has format 3"),
    ],
)
def test_what_is_no_readable_run_is_refused_in_one_line(make_run, file, text, complaint):
    good, bad = make_run(name="good"), make_run(name="bad")
    if text:
        (bad / file).write_text(text)
    else:
        (bad / file).unlink()
    with pytest.raises(ConfigError, match=complaint) as refusal:
        write_report([good, bad])
    assert "\n" not in str(refusal.value)
    assert not (good / "report.html").exists()


@pytest.mark.parametrize("text", ['{"format": 1, "steps": "many"}', "{"])
def test_a_damaged_summary_is_named_and_the_rest_is_reported(make_run, text, caplog):
    (folder := make_run(name="run")).joinpath("summary.json").write_text(text)
    assert write_report([folder]).exists()
    assert f"the damaged {folder}/summary.json" in caplog.text
