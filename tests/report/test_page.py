import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from draftline.api import train
from draftline.config import TrainConfig
from draftline.report import publish
from draftline.report.card import model_card
from draftline.report.charts import chart
from draftline.report.run import read_run
from draftline.run.folder import RunFolder
from tests import tiny
from tests.helpers import SMALL_RUN, read_metrics

SCRIPT = "<script>document.title='ran'</script>"
SOURCE = "<img src=x onerror=\"document.title='ran'\">"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def folder(target, tmp_path_factory):
    """A finished run on markup, from two files of which one names its source."""
    root = tmp_path_factory.mktemp("secret")
    # The prompts differ, because copies of one record cannot be held out.
    rows = [{"prompt": f"{chr(0x100 + n)}</pre>{SCRIPT}", "response": f"é€ {SCRIPT}"} for n in range(300)]
    named = tiny.write_jsonl(root / "named.jsonl", [row | {"source": SOURCE} for row in rows[:150]])
    bare = tiny.write_jsonl(root / "private.jsonl", [*rows[150:], {"messages": [{"role": "wizard", "content": "?"}]}])
    options = {"target": target, "data": [named, bare], "out": root / "run", "steps": 30, "validate_every": 10}
    train(TrainConfig(**SMALL_RUN | options | {"anchors": 32}))
    return root / "run"


def test_markup_in_the_data_is_text(folder):
    page = Page(folder / "report.html")
    assert page.text.count(SCRIPT) == 2 and f"é€ {SCRIPT}<|im_end|>" in page.text and SOURCE in page.text
    assert "mark" in page.tags and not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href", "onerror"} and "url(" not in page.text


def test_a_browser_displays_the_script_and_does_not_run_it(folder, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("needs chromium")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}",
        *["--no-sandbox"] * (not os.geteuid()),
    ]

    def shown(path):
        command = [browser, *flags, "--dump-dom", path.as_uri()]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout

    (tmp_path / "unescaped.html").write_text(SCRIPT)
    assert "<title>ran</title>" in shown(tmp_path / "unescaped.html")
    page = shown(folder / "report.html")
    assert "<title>run · draftline</title>" in page and html.escape(SCRIPT, quote=False) in page


def test_the_figures_add_up(folder):
    figures, page = json.loads((folder / "validation.json").read_text()), Page(folder / "report.html")
    length = figures["acceptance_length"]
    assert length == max(row.get("validation_acceptance_length", 0) for row in read_metrics(folder)) > 1
    assert 1 + sum(figures["by_slot"]) == pytest.approx(length)
    assert set(figures["by_source"]) == {SOURCE, "private.jsonl"} and set(figures["by_context"]) == {"64", "128"}
    for groups in (figures["by_source"].values(), figures["by_context"].values()):
        tokens = sum(group["acceptance_length"] * group["rounds"] for group in groups)
        assert tokens == pytest.approx(length * figures["rounds"])
    assert re.search(r"Records301\s+Kept300.*unknown role\D*1\s", page.text, re.S)
    assert f"{length:.2f}" in page.text and "vllm serve" in page.text


def test_the_export_has_its_figures_and_nothing_private(folder, target):
    card, measured = (folder / "drafter/README.md").read_text(), json.loads((folder / "result.json").read_text())
    assert f"{measured['acceptance_length']:.3f}" in card and "300 records" in card and "base_model" not in card
    everything = b"".join(path.read_bytes() for path in (folder / "drafter").iterdir())
    assert not [word for word in (target, "secret", "private", "script", "onerror") if word.encode() in everything]
    run = read_run(RunFolder(folder))
    assert 'base_model: "org/model"' in model_card(replace(run, config=replace(run.config, target="org/model")))


def test_it_is_rewritten_at_each_checkpoint_and_may_fail(target, data, tmp_path, monkeypatch, caplog):
    sound, steps = publish.render_page, []

    def watched(run):
        steps.append(run.step)
        if run.step == 4:
            raise OSError("no room")
        return sound(run)

    monkeypatch.setattr(publish, "render_page", watched)
    result = train(TrainConfig(**SMALL_RUN, target=target, data=data, out=tmp_path, steps=5, checkpoint_every=2))
    assert steps == [2, 4, 5, 5] and "no room" in caplog.text and "Step 5 of 5" in result.report.read_text()


@pytest.mark.parametrize("values", [[3.0], [1.0, 1.0], [None, 2.0, 0.001], [1e6 + n for n in range(5000)]])
def test_points_stay_within_a_chart(values):
    (line,) = chart([{"step": step, "v": value} for step, value in enumerate(values, 1)], {"v": "v"}).lines
    assert 0 < len(line.points) <= 300 and all(0 <= x <= 100 and 0 <= y <= 100 for x, y in line.points)
    assert (line.points[0][1] > line.points[-1][1]) == (len(values) == 5000)
