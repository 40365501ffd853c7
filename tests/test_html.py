"""The HTML report in a real, headless Chromium."""

import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright
from torch import nn

from fewbits import analyze, diff
from support import TINY_LLAMA, gaussian


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])
        yield browser
        browser.close()


@pytest.fixture
def opened(browser, tmp_path):
    @contextmanager
    def open_report(report):
        path, page, complaints, requests = tmp_path / "report.html", browser.new_page(offline=True), [], []
        report.save(path)
        page.on("console", lambda message: message.type in ("error", "warning") and complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("#depth .main-svg")
        yield page
        page.close()
        assert complaints == []
        assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [path.as_uri()]

    return open_report


def column(page, heading):
    index = page.locator("#rows th").all_inner_texts().index(heading) + 1
    return page.locator(f"#rows td:nth-child({index})").all_text_contents()


def test_it_draws_sorts_and_filters(opened):
    report = analyze(TINY_LLAMA, ["mxfp4", "nvfp4", "mxfp8"])
    ranked = sorted(report.rows, key=lambda row: row["sqnr"])
    with opened(report) as page:
        findings = page.inner_text("#findings")
        assert "nvfp4 is the best for its size" in findings and ranked[0]["name"] in findings
        assert [page.locator(f"#{chart} .point").count() for chart in ("bits", "depth")] == [3, len(ranked)]
        assert page.locator("#heat image").count() == 1
        page.select_option("#scheme", "nvfp4")
        heat = page.evaluate("document.getElementById('heat').data[0].z")
        wanted = next(row for row in report.rows if "2.mlp.down" in row["name"] and row["scheme"] == "nvfp4")
        assert np.shape(heat) == (7, 3) and heat[0][2] == pytest.approx(wanted["sqnr"])

        assert column(page, "name") == [row["name"] for row in ranked]
        page.click("th:has-text('SQNR')")
        assert column(page, "name") == [row["name"] for row in reversed(ranked)]
        page.click("th:has-text('MSE')")
        assert column(page, "name") == [row["name"] for row in sorted(ranked, key=lambda row: row["mse"])]
        page.fill("#filter", "Q_PROJ nvfp4")
        page.click("th:has-text('name')")
        assert column(page, "name") == [f"model.layers.{layer}.self_attn.q_proj.weight" for layer in range(3)]
        assert all(word in page.inner_text("dl") for word in ("SQNR", "MPEIR", "TAE", "cosine", "zeroed"))


def test_names_stay_text(opened, tmp_path):
    names = ["</script><script>window.ran=1</script>", 'l.0.<img src=x onerror="window.ran=1">', "l.1.<b>&amp;<!--"]
    tensors = {name: gaussian(2, 32) for name in names} | {"<i>vector": gaussian(2), "l.2.nan": np.full((2, 2), np.nan)}
    with opened(replace(analyze(tensors, "mxfp4"), source="<u>source", notes=["<s>note"])) as page:
        assert column(page, "name")[0] == "l.2.nan" and set(column(page, "name")[1:]) == set(names)
        assert "<b>&amp;<!--" in page.locator("#heat .ytick").all_text_contents()
        assert (page.evaluate("window.ran"), page.locator("img, b, i, u, s").count()) == (None, 0)
        assert "4 non-finite values" in page.inner_text("#findings")
    text = (tmp_path / "report.html").read_text()
    assert not any(raw in text for raw in (*names, "<i>vector", "<u>source", "<s>note"))


def test_a_live_report_switches_between_kinds(opened):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(3)))
    with opened(analyze(model, ["mxfp4", "int8"], inputs=[torch.ones(2, 32)])) as page:
        assert page.locator("#depth .point").count() == 6
        page.select_option("#kind", "accumulated")
        assert page.locator("#depth .point").count() == 8


def test_a_diff_with_no_error(opened):
    with opened(diff(np.ones(3), np.ones(3))) as page:
        assert "No error" in page.inner_text("#findings") and column(page, "SQNR dB") == ["exact"]
        assert not page.is_visible("#bits-section")


def test_twenty_thousand_rows_keep_the_page_small(opened):
    report = analyze({"w": gaussian(2, 32)}, ["mxfp4", "nvfp4"])
    rows = [
        row | {"name": f"layers.{index // 125}.experts.{index % 125}.weight", "sqnr": 10 + index / 1000}
        for index in range(10_000)
        for row in report.rows
    ]
    with opened(replace(report, rows=rows)) as page:
        assert page.inner_text("#count") == "100 of 20000 rows"
        assert page.locator("*").count() < 4000
        page.click("#more")
        assert len(column(page, "name")) == 600
        page.fill("#filter", "layers.79.experts.124.")
        assert column(page, "SQNR dB") == ["20.00"] * 2


def test_predicted_kl_leads(opened, text):
    report = analyze(TINY_LLAMA, ["mxfp4", "int8"], text=text, samples=2, seq_len=32)
    worst = max(report.rows, key=lambda row: row.get("kl", 0))
    with opened(report) as page:
        assert f"{worst['name']} (KL" in page.inner_text("#findings") and column(page, "name")[0] == worst["name"]
        mixes = page.evaluate("document.getElementById('kl').data[0]")
        assert page.locator("#kl .point").count() == 2
        assert [mixes["x"][0], mixes["x"][-1]] == pytest.approx([4.25, 8.5])
        assert [mixes["y"][0], mixes["y"][-1]] == pytest.approx([total["kl"] for total in report.totals])
