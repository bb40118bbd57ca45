import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from rcmodel.assessment.measurements.forecasts import fit_forecasts
from rcmodel.assessment.measurements.reliability_study import FailureRecord
from rcmodel.assessment.report import formatting, render_html
from rcmodel.assessment.scenarios.summary import Recovery

# Headless Chromium has no window as narrow as a phone, so the report goes in frames, which this page measures.
HARNESS = """<!doctype html><iframe width="1280" height="800" src="report.html"></iframe>
<iframe width="360" height="700" src="report.html"></iframe><pre id="output"></pre><script>
onload = () => output.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument, all = query => [...page.querySelectorAll(query)];
  all("details").forEach(details => details.open = true);
  return {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    columns: new Set(all(".scenario").map(card => card.offsetLeft)).size,
    headline: page.querySelector("h1").innerText,
    headlineBottom: page.querySelector("h1").getBoundingClientRect().bottom,
    charts: all(".chart").map(chart => chart.width),
    pictures: all("figure img").length,
    broken: all("img").filter(image => !image.naturalWidth).length,
    external: all("[src]:not([src^='data:']), [href]:not([href^='#'])").length,
    deadLinks: all("a").filter(link => !page.getElementById(link.hash.slice(1))).length,
    scripts: all("script, [onerror]").length,
    classes: page.querySelector("#classes").innerText,
  };
}));
</script>"""


@pytest.fixture(scope="module")
def rendered_pages(full_report, tmp_path_factory):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("no chromium on PATH")
    directory = tmp_path_factory.mktemp("browser")
    shutil.copy(full_report[0] / "report.html", directory)
    (directory / "harness.html").write_text(HARNESS)
    flags = ["headless", "no-first-run", "allow-file-access-from-files", f"user-data-dir={directory / 'profile'}"]
    flags += [f"disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags), "--dump-dom", (directory / "harness.html").as_uri()]
    page = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r'<pre id="output">(.*?)</pre>', page, re.DOTALL)[1]))


def test_layout_fits_desktop_and_phone_widths(rendered_pages, full_report):
    results = full_report[1]
    assert [page["columns"] for page in rendered_pages] == [3, 1]
    for page in rendered_pages:
        assert page["overflow"] == 0 and page["headlineBottom"] < 250
        assert page["headline"] == formatting.create_verdict(results).sentences[0]
        assert (
            len(page["charts"]) == len(results.scenarios) + len(results.corruptions) + 2 and min(page["charts"]) > 280
        )


def test_page_is_self_contained(rendered_pages):
    page = rendered_pages[0]
    assert page["pictures"] and page["broken"] == page["external"] == page["deadLinks"] == 0


def test_class_names_stay_text_in_a_browser(rendered_pages, markup_class_names):
    assert rendered_pages[0]["scripts"] == 0 and all(
        name in rendered_pages[0]["classes"] for name in markup_class_names
    )


def test_class_names_are_escaped(full_report):
    page = (full_report[0] / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "<img src=x" not in page and "&lt;script&gt;" in page


def test_page_has_no_criterion_and_no_interval_of_zero_width(full_report):
    page = re.sub(r'src="[^"]*"', "", (full_report[0] / "report.html").read_text(encoding="utf-8"))
    intervals = re.findall(r'class="soft">(\S+) to (\S+)</span>', page)
    assert len(intervals) > 50 and all(low != high for low, high in intervals)
    assert not re.search(r"\bJ\b", page) and "no claim of conformity" in page


@pytest.mark.parametrize(("image_count", "is_shown"), [(15, False), (1000, True)])
def test_forecast_follows_the_attacked_rate_and_needs_enough_images(full_report, image_count, is_shown):
    """Three clean intervals fail at 2%, and ten attacked ones at a constant 40%."""
    rng = np.random.default_rng(0)
    is_failure = rng.random((13, image_count)) < np.array([0.02] * 3 + [0.4] * 10)[:, None]
    ends, times = (image_count * np.arange(1, 14)).tolist(), (1 + np.flatnonzero(is_failure)).tolist()
    record = FailureRecord(ends, times, (1 - is_failure.mean(1)).tolist(), [0] * 3 + [3] * 10, rng.random(13).tolist())
    forecasts = fit_forecasts(record)
    assert forecasts.forecast["expected"][-1] == pytest.approx(is_failure[3:].sum(), rel=0.1)
    page = render_html(
        replace(full_report[1], failure_record=record, forecasts=forecasts, corruptions=[], scenarios=[])
    )
    assert ("too small for a forecast" in page, "too noisy for a regression" in page) == (not is_shown, not is_shown)
    assert ("Of the next" in page, "Held-out error" in page) == (is_shown, is_shown)


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [(5, 2, "faster the last"), (None, 9, "faster the last"), (2, None, "more slowly"), (None, None, "neither")],
)
def test_repeated_disturbances_are_compared(first, last, expected):
    recovery = Recovery(1, 1, 0.1, first, first)
    assert expected in formatting.describe_repeats([recovery, replace(recovery, iterations=last)])


def test_percentages_near_the_ends_are_not_rounded_to_them():
    actual = list(map(formatting.format_percent, (0, 0.0002, 0.5, 0.9996, 1)))
    assert actual == ["0.0%", "0.020%", "50.0%", "99.960%", "100.0%"]
