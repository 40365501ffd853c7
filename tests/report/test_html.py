"""The HTML report in a real, headless Chromium."""

import io
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright
from torch import nn

from fewbits import Comparison, Report, analyze, diff
from tests.support import ROOT, TINY_LLAMA, gaussian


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
    def open_report(report, **device):
        path, page, complaints, requests = tmp_path / "report.html", browser.new_page(offline=True, **device), [], []
        report.save(path)
        page.on("console", lambda message: message.type in ("error", "warning") and complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("#depth .main-svg, #sizes .main-svg")
        yield page
        page.close()
        assert complaints == []
        assert {url for url in requests if not url.startswith(("data:", "blob:"))} == {path.as_uri()}

    return open_report


def column(page, heading):
    index = page.locator("#rows th").all_inner_texts().index(heading) + 1
    return page.locator(f"#rows td:nth-child({index})").all_text_contents()


def trace(page, chart, key):
    return page.evaluate(f"document.getElementById('{chart}').data.map(trace => trace.{key})")


def test_a_comparison_draws_kl_against_size(opened):
    comparison = Comparison.load(ROOT / "tests" / "stored" / "comparison-1.json")
    hostile = replace(comparison.reports[0], actual="</script><b>.gguf")
    comparison = replace(comparison, reports=[hostile, *comparison.reports[1:]])
    drawn = sorted((each.actual_bytes / 1e6, each.kl) for each in comparison.reports if each.kl)
    with opened(comparison) as page:
        assert list(zip(trace(page, "sizes", "x")[1], trace(page, "sizes", "y")[1], strict=True)) == drawn
        assert page.locator("#files tbody tr").count() == 3 and "</script><b>.gguf" in page.inner_text("#files")
        assert "Not drawn, for lack of an error or a figure: f16.gguf" in page.inner_text("main")
    with opened(comparison.reports[1]) as page:
        page.fill("#filter", "q4_0")
        assert set(column(page, "type")) == {"Q4_0"}


def with_experts(layers, experts, schemes):
    """Figures that differ in every digit, as real ones do."""
    report, rng = analyze({"w": gaussian(2, 32)}, schemes), np.random.default_rng(0)
    names = [
        f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"
        for layer in range(layers)
        for expert in range(experts)
        for part in ("down", "gate", "up")
    ]
    keys = "sqnr", "mse", "max_error", "mpeir", "tae", "zeroed"
    factors = iter(rng.uniform(0.8, 1.2, (len(names) * len(report.rows), len(keys))).tolist())
    rows = [
        row | {"name": name} | {key: row[key] * factor for key, factor in zip(keys, next(factors), strict=True)}
        for name in names
        for row in report.rows
    ]
    return replace(report, rows=[row | {"cosine": 1 - 10 ** (-row["sqnr"] / 10) / 2} for row in rows])


def test_it_draws_sorts_and_filters(opened):
    report = analyze(TINY_LLAMA, ["mxfp4", "nvfp4", "mxfp8"])
    ranked = sorted(report.rows, key=lambda row: row["sqnr"])
    with opened(report) as page:
        findings = page.inner_text("#findings")
        assert "nvfp4 is the best for its size" in findings and ranked[0]["name"] in findings
        assert [page.locator(f"#{chart} .point").count() for chart in ("bits", "depth")] == [3, len(ranked) / 3]
        assert page.locator("#heat image").count() == 1
        page.select_option("#scheme", "nvfp4")
        heat = page.evaluate("document.getElementById('heat').data[0].z")
        wanted = next(row for row in report.rows if "2.mlp.down" in row["name"] and row["scheme"] == "nvfp4")
        assert np.shape(heat) == (7, 3) and heat[0][2] == pytest.approx(wanted["sqnr"])

        assert column(page, "name") == [row["name"] for row in ranked]
        for heading, key, sign in (
            ("MSE", "mse", -1),
            ("SQNR", "sqnr", 1),
            ("cosine", "cosine", 1),
            ("TAE", "tae", -1),
        ):
            worst_first = [row["name"] for row in sorted(ranked, key=lambda row: sign * row[key])]
            for expected in (worst_first, worst_first[::-1]):
                page.click(f"#rows th:has-text('{heading}')")
                assert column(page, "name") == expected
        page.fill("#filter", "Q_PROJ nvfp4")
        page.click("#rows th:has-text('name')")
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


@pytest.mark.slow
def test_a_live_report_switches_between_kinds(opened):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(3)))
    with opened(analyze(model, ["mxfp4", "int8"], inputs=[torch.ones(2, 32)])) as page:
        assert page.locator("#depth .point").count() == 3
        page.select_option("#kind", "accumulated")
        assert page.locator("#depth .point").count() == 4


@pytest.mark.slow
def test_a_diff_with_no_error(opened):
    with opened(diff(np.ones(3), np.ones(3))) as page:
        assert "No error" in page.inner_text("#findings") and column(page, "SQNR dB") == ["exact"]
        assert not page.is_visible("#bits-section")


@pytest.mark.slow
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
        assert trace(page, "kl", "y") == [[total["kl"]] for total in report.totals]
        for scheme, metric in (("mxfp4", "kl"), ("int8", "kl"), ("int8", "mse")):
            page.select_option("#scheme", scheme)
            page.select_option("#metric", metric)
            rows = [row for row in report.rows if row["scheme"] == scheme and row.get(metric)]
            assert sorted(y for part in trace(page, "depth", "y") for y in part if y) == sorted(r[metric] for r in rows)
            assert sorted(np.ravel(trace(page, "heat", "z"))) == sorted(
                r[metric] for r in rows if "layers" in r["name"]
            )
        assert [page.locator(f"#{chart} g.xtick").all_text_contents() for chart in ("heat", "depth")] == [
            ["0", "1", "2"]
        ] * 2


@pytest.mark.slow
def test_it_marks_what_cannot_be_exported_and_what_falls_back(opened):
    with opened(analyze(TINY_LLAMA, ["mxfp4", "nf4", "mxfp6_e2m3", "q4_k"])) as page:
        assert page.inner_text("#unheld") == "Cannot be exported: nf4, mxfp6_e2m3."
        findings = page.inner_text("#findings")
        assert "mxfp4 is the best" in findings and "No GGUF has these figures for q4_k: in 22 tensors" in findings
        assert {"nf4 (no export)", "q4_k (falls back in a GGUF)"} <= set(trace(page, "bits", "name"))


@pytest.mark.quick_cases("error")
@pytest.mark.parametrize("figure", ["error", "kl"])
def test_the_advice_comes_first_and_its_chart_has_the_tables_figures(opened, figure):
    report = Report.load(ROOT / "tests" / "stored" / "advice-1.json")
    ladders = report.advice["ladders"]
    rounding = {"abs": 0.05} if figure == "error" else {"rel": 0.005}
    if figure == "kl":
        for rung in (rung for ladder in ladders for rung in ladder["rungs"]):
            rung.update(kl=rung["error"] * 2, error=None)
    with opened(report) as page:
        assert page.locator("h2").first.inner_text() == "What to ship"
        lines = page.evaluate("document.getElementById('ladders').data")
        for ladder, line, shown in zip(ladders, lines, page.locator(".verdict code").all_inner_texts(), strict=True):
            assert shown == next(each["command"] for each in ladder["rungs"] if each["name"] == ladder["recommended"])
            cells = [
                row.locator("td").all_inner_texts() for row in page.locator(f"#for-{ladder['target']} tbody tr").all()
            ]
            table = {name.split()[0]: (size, loss) for name, size, _, loss in cells}
            assert sorted(table) == sorted(line["text"]) == sorted(rung["name"] for rung in ladder["rungs"])
            for name, megabytes, loss in zip(line["text"], line["x"], line["y"], strict=True):
                assert table[name][0] == f"{1000 * megabytes:.0f} kB"
                assert float(table[name][1].rstrip("%")) == pytest.approx(loss, **rounding)
            worst = page.locator(f"#worst-for-{ladder['target']} td:first-child").all_inner_texts()
            assert worst == [tensor["name"] for tensor in ladder["worst"]]


@pytest.mark.slow
@pytest.mark.parametrize("refused", [["gguf"], ["gguf", "compressed-tensors"]])
def test_a_runtime_that_refuses_the_source_gets_its_reason_and_nothing_to_copy(opened, refused):
    report = Report.load(ROOT / "tests" / "stored" / "advice-1.json")
    for ladder in report.advice["ladders"]:
        if ladder["target"] in refused:
            ladder.update(recommended=None, reason="it has no tokenizer.", rungs=[], worst=[], notes=[])
    with opened(report) as page:
        assert page.inner_text("#advice").count("nothing is recommended: it has no tokenizer.") == len(refused)
        assert page.locator(".verdict button").count() == 2 - len(refused)
        assert page.locator("#ladders .scatterlayer .trace").count() == 2 - len(refused)
        assert ".gguf" not in page.text_content("#advice")


@pytest.mark.quick_cases("True")
@pytest.mark.parametrize("has_clipboard", [True, False])
def test_the_keyboard_copies_a_command_and_it_stays_text(opened, has_clipboard):
    report = Report.load(ROOT / "tests" / "stored" / "advice-1.json")
    ladder = report.advice["ladders"][0]
    rung = next(rung for rung in ladder["rungs"] if rung["name"] == ladder["recommended"])
    rung["command"] = command = "fewbits quantize '<b>&amp;</script>' -f Q4_K_M -o out.gguf"
    ladder.update(runtime="<i>runtime", notes=["<u>note"])
    ladder["worst"][0].update(name="<s>name", type="<s>type")
    with opened(report) as page:
        if not has_clipboard:
            page.evaluate("Object.defineProperty(navigator, 'clipboard', { value: undefined }) && null")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        page.wait_for_selector("#copied:has-text('Copied')", state="attached")
        page.locator("#filter").press("ControlOrMeta+v")
        assert page.input_value("#filter") == command
        assert page.locator("b, i, u, s").count() == 0


@pytest.mark.slow
def test_a_diff_that_lacks_a_tensor_says_so_first(opened):
    report = diff({"a.weight": gaussian(2, 32), "b.weight": gaussian(2, 32)}, {"a.weight": gaussian(2, 32)})
    with opened(report) as page:
        assert page.inner_text("h1").startswith("Incomplete") and "No error" not in page.inner_text("body")
    for shown in (str(report), report._repr_html_()):
        assert "Incomplete: 1 tensor missing from the actual." in shown and "No error" not in shown


@pytest.mark.slow
def test_a_tenth_of_a_decibel_looks_small_and_no_projection_is_dropped(opened):
    [row] = (report := analyze({"w": gaussian(2, 32)}, "mxfp4")).rows
    names = [f"layers.{layer}.part_{chr(97 + n // 8)}{chr(97 + n % 8)}.weight" for layer in range(2) for n in range(60)]
    with opened(replace(report, rows=[row | {"name": n, "sqnr": 20 + i / 1200} for i, n in enumerate(names)])) as page:
        assert trace(page, "heat", "zmax")[0] - trace(page, "heat", "zmin")[0] > 6
        assert page.locator("#heat g.ytick").count() == 60


@pytest.mark.slow
def test_experts_fold_into_their_layer_and_open_on_demand(opened):
    report = with_experts(3, 50, "mxfp4")
    by_place = np.reshape([row["sqnr"] for row in report.rows], (3, 50, 3))
    with opened(report) as page:
        assert trace(page, "heat", "z") == [by_place.min(1).T.tolist()] and not page.is_visible("#experts")
        page.select_option("#layer", "2")
        assert trace(page, "experts", "z") == [by_place[2].T.tolist()]
        page.locator("#heat .nsewdrag").click(position={"x": 5, "y": 5}, force=True)
        page.wait_for_function("document.getElementById('layer').value === '0'")
        assert trace(page, "experts", "z") == [by_place[0].T.tolist()]


@pytest.mark.slow
def test_the_filter_takes_globs_and_tells_schemes_apart(opened):
    with opened(analyze(TINY_LLAMA, ["mxfp4", "mxfp4:scale=search", "nvfp4"])) as page:
        for words, count, schemes in (
            ("*.[01].mlp.*", 18, 3),
            ("*.[!01].mlp.?p_proj.weight MXFP4", 1, 1),
            ("embed mxfp4*", 2, 2),
            ("embed mxfp4:scale=search nvfp4", 2, 2),
            ("layers.*", 0, 0),
            ("[z-a] (", 0, 0),
            ("*." * 40 + "x", 0, 0),
        ):
            page.fill("#filter", words)
            assert (len(found := column(page, "scheme")), len(set(found))) == (count, schemes), words


@pytest.mark.slow
def test_controls_and_content_agree_after_a_reload_and_back(opened):
    def seen():
        page.wait_for_selector("#depth .main-svg")
        controls = [page.input_value(f"#{name}") for name in ("scheme", "metric", "filter")]
        return (
            controls,
            trace(page, "heat", "z"),
            column(page, "name"),
            page.locator("[aria-sort=descending]").inner_text(),
        )

    with opened(analyze(TINY_LLAMA, ["mxfp4", "nvfp4"])) as page:
        page.select_option("#scheme", "mxfp4")
        page.select_option("#metric", "tae")
        page.fill("#filter", "*.mlp.* nvfp4")
        page.click("#rows th:has-text('MSE')")
        before = seen()
        page.reload()
        assert seen() == before
        page.goto("about:blank")
        page.go_back()
        assert seen() == before and before[0] == ["mxfp4", "tae", "*.mlp.* nvfp4"]


@pytest.mark.slow
def test_on_a_phone_in_the_dark_nothing_overflows_and_a_swipe_scrolls(opened):
    phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True, "color_scheme": "dark"}
    with opened(analyze(TINY_LLAMA), **phone) as page:
        assert page.evaluate("[document.documentElement.scrollWidth, innerWidth]") == [390, 390]
        for selector, property in (("body", "backgroundColor"), ("#depth .main-svg", "backgroundColor")):
            assert (
                page.evaluate(f"getComputedStyle(document.querySelector('{selector}')).{property}") == "rgb(20, 24, 31)"
            )
        page.locator("#heat").scroll_into_view_if_needed()
        box, state = (
            page.locator("#heat .nsewdrag").bounding_box(),
            "[scrollY, document.getElementById('heat').layout.xaxis.range]",
        )
        top, axis = page.evaluate(state)
        x, y, session = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, page.context.new_cdp_session(page)
        for step, kind in enumerate(["touchStart", *["touchMove"] * 8, "touchEnd"]):
            points = [{"x": x + step, "y": y - 15 * step}] * (kind != "touchEnd")
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        page.wait_for_function(f"scrollY > {top + 50}")
        assert page.evaluate(state)[1] == axis


@pytest.mark.slow
def test_on_a_phone_the_ranking_figure_stands_beside_the_name(opened):
    report = analyze(TINY_LLAMA, ["mxfp4:scale=search", "nvfp4"])
    with opened(report, viewport={"width": 390, "height": 800}) as page:
        figure = page.locator("#rows td").get_by_text(f"{min(row['sqnr'] for row in report.rows):.2f}").first
        box = figure.bounding_box()
        assert box["x"] + box["width"] < 390


@pytest.mark.slow
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_worst_cell_stands_out_and_an_exact_one_is_not_a_missing_one(opened, theme):
    [row] = (report := analyze({"w": gaussian(2, 32)}, "mxfp4")).rows
    figures = {"0.a": {"sqnr": 10}, "1.a": {"sqnr": 40}, "0.b": {"sqnr": None, "exact": True}}
    rows = [row | own | {"name": f"layers.{name}.weight"} for name, own in figures.items()]
    with opened(replace(report, rows=rows), color_scheme=theme) as page:
        picture = Image.open(io.BytesIO(page.locator("#heat .nsewdrag").screenshot())).convert("RGB")
    worst, best, exact, missing = (
        np.array(picture.getpixel((picture.width * x // 4, picture.height * y // 4))) for y in (1, 3) for x in (1, 3)
    )
    assert (worst.sum() > best.sum()) == (theme == "dark")
    assert all(abs(exact - other).max() > 60 for other in (worst, best, missing))


@pytest.mark.slow
def test_a_keyboard_reaches_every_control_and_each_has_a_name(opened):
    with opened(with_experts(2, 20, ["mxfp4", "nvfp4"])) as page:
        for role in ("combobox", "searchbox", "button", "img", "table", "region"):
            assert page.get_by_role(role).count() == page.get_by_role(role, name=re.compile(r"\w")).count() > 0, role
        controls, reached = page.locator("select:visible, input, button").count(), 0
        for _ in range(controls + 1):
            page.keyboard.press("Tab")
            reached += page.evaluate("document.activeElement.matches('select, input, button')")
        assert reached == controls
        page.get_by_role("button", name="MSE").press("Enter")
        assert page.locator("[aria-sort=descending]").inner_text() == "MSE"


@pytest.mark.slow
def test_sixty_thousand_tensors_fit_in_fifteen_megabytes(opened, tmp_path):
    report = with_experts(80, 250, None)
    worst = min(report.rows, key=lambda row: row["sqnr"])
    with opened(report) as page:
        assert (tmp_path / "report.html").stat().st_size < 15e6 and page.inner_text("#count") == "100 of 360000 rows"
        page.fill("#filter", f"{worst['name']} {worst['scheme']}")
        assert [float(column(page, heading)[0]) for heading in ("SQNR dB", "MSE")] == pytest.approx(
            [worst["sqnr"], worst["mse"]], rel=1e-3
        )


@pytest.mark.slow
def test_metrics_that_do_not_fit_are_named(opened, monkeypatch):
    monkeypatch.setattr("fewbits._report.page.columns._ROOM", 0)
    with opened(analyze(TINY_LLAMA, "mxfp4")) as page:
        assert "it leaves out cosine, MSE" in page.inner_text("main") and len(column(page, "SQNR dB")) == 22


def test_a_graphs_rows_are_ranked_by_effect_and_found_by_layer(opened):
    with opened(Report.load(ROOT / "tests" / "stored" / "graphs-1.json")) as page:
        assert "Most to blame: Conv+Relu in left" in page.inner_text("#findings")
        assert [column(page, heading)[0] for heading in ("layer", "operator", "cause")] == [
            "left",
            "Conv+Relu",
            "range",
        ]
        effects = [float(text.removesuffix("%")) for text in column(page, "effect")]
        assert effects == sorted(effects, reverse=True)
        page.fill("#filter", "gemm")
        assert set(column(page, "layer")) == {"hidden", "head"}
