"""The report, in a real browser and in its files."""

import csv
import json
import os
import re
import shutil
from itertools import combinations

import matplotlib
import pytest
from builders import require_tool
from selenium import webdriver
from selenium.webdriver.common.by import By

from synthtrial.core.results import Results
from synthtrial.core.tables import Tables
from synthtrial.report.blocks import Table
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import format_number
from synthtrial.report.page import drop_constant_columns
from synthtrial.report.plots import PALETTE, STYLE, Mark, add_legend, create_row_panels, draw_marks
from synthtrial.report.privacy import build_path_redactor
from synthtrial.report.sections import STUDY_SECTIONS
from synthtrial.report.table_files import format_latex, format_markdown
from synthtrial.report.verdicts import WITHHELD_LABELS

CHROMIUM_FLAGS = (
    "headless",
    "disable-gpu",
    "disable-quic",
    "no-first-run",
    "disable-background-networking",
    "disable-component-update",
    "disable-sync",
)
PHONE_WIDTH = 375


@pytest.fixture(scope="module")
def results_directory(scored_study):
    return scored_study[0] / "results" / "trial"


@pytest.fixture(scope="module")
def report_data(results_directory):
    results = Results(results_directory)
    return ReportData(results, Tables.from_results(results))


@pytest.fixture(scope="module")
def page(results_directory):
    """A browser of a phone's width that shows the report, with every collapsed block expanded."""
    require_tool(shutil.which("chromium") and shutil.which("chromedriver"), "needs Chromium and its driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in CHROMIUM_FLAGS:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    options.add_experimental_option("mobileEmulation", {"deviceMetrics": {"width": PHONE_WIDTH, "height": 700}})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get_log("performance")
        browser.get((results_directory / "report.html").as_uri())
        browser.execute_script("document.querySelectorAll('details').forEach(element => element.open = true)")
        yield browser


def test_the_page_logs_no_error_and_makes_no_request(page):
    assert page.get_log("browser") == []
    events = (json.loads(entry["message"])["message"] for entry in page.get_log("performance"))
    urls = [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]
    assert [url for url in urls if not url.startswith(("data:", "chrome:"))] == [page.current_url]
    assert page.execute_script("return [...document.images].every(image => image.naturalWidth > 0)")


def test_the_page_is_readable_on_a_phone(page):
    assert page.execute_script("return [innerWidth, document.documentElement.scrollWidth]") == [PHONE_WIDTH] * 2
    font_sizes = page.execute_script(
        "return [...document.querySelectorAll('p, td, li')].map(node => parseFloat(getComputedStyle(node).fontSize))"
    )
    assert min(font_sizes) >= 14


def test_the_page_has_the_sections_in_order_and_omits_empty_ones(page):
    headings = [element.get_attribute("textContent") for element in page.find_elements(By.TAG_NAME, "h2")]
    empty_sections = {"Sim-to-real domain gap", "Training fit", "Edge export", "Training curves"}
    assert empty_sections <= STUDY_SECTIONS.keys()
    assert headings == [heading for heading in STUDY_SECTIONS if heading not in empty_sections]


def test_every_contrast_has_a_statement_with_the_verdict(page):
    statements = page.find_elements(By.CSS_SELECTOR, "#section-2 .statement")
    tones = [statement.get_attribute("class").removeprefix("statement ") for statement in statements]
    assert tones == ["positive", "caution", "caution", "caution"]
    tags = [statement.find_element(By.TAG_NAME, "b").text for statement in statements]
    assert tags[0] == "Helps."
    assert tags[2] == f"Inconclusive ({WITHHELD_LABELS['one_seed']})."


def test_a_higher_score_with_invalid_labels_is_not_called_a_benefit(page):
    statement = page.find_elements(By.CSS_SELECTOR, "#section-2 .statement")[3].text
    assert "“boxed”" in statement
    assert "no evidence for invalid labels" in statement
    assert not re.search("help|outperforms|better", statement, re.IGNORECASE)


def test_names_are_escaped_on_the_page(page):
    text = page.find_element(By.TAG_NAME, "body").text
    for name in ("<b>&_$%", "=SUM(A1)", r"$\frac{", "site: <u>yard"):
        assert name in text
    assert not page.find_elements(By.CSS_SELECTOR, "i, u, td b, li b, script")


def test_names_are_escaped_in_the_table_files(results_directory):
    table_directory = results_directory / "tables"
    latex = (table_directory / "classes.tex").read_text()
    assert r"\textless{}b\textgreater{}\&\_\$\%" in latex
    assert r"\$\textbackslash{}frac\{" in latex
    assert r"\<b\>\&\_\$%" in (table_directory / "classes.md").read_text()
    with (table_directory / "classes.csv").open() as stream:
        assert {row["class"] for row in csv.DictReader(stream)} == {"<b>&_$%", "'=SUM(A1)", r"$\frac{"}


@pytest.mark.parametrize(
    ("name", "expected_columns"),
    [
        ("datasets", ["Dataset", "Images", "Originals", "Units", "Boxes", "Role"]),
        ("errors-net", ["Regime", "Wrong class", "Poor localisation", "Duplicates", "Background alarms", "Misses"]),
    ],
)
def test_csv_files_keep_the_columns_of_release_0_2(results_directory, name, expected_columns):
    with (results_directory / "tables" / f"{name}.csv").open() as stream:
        assert next(csv.reader(stream))[: len(expected_columns)] == expected_columns


def test_a_cell_cannot_break_a_table_row():
    table = Table("name", "50% of", ["a|b"], [["x\n[y]"]])
    assert r"| a\|b |" in format_markdown(table)
    assert r"x {[}y{]} \\" in format_latex(table)


def test_a_constant_column_is_dropped_but_not_another_with_the_same_title():
    table = Table("name", "", ["Detector", "Regime", "Detector"], [["net", "real", "0.5"], ["net", "mixed", "0.6"]])
    reduced = drop_constant_columns({"Detector": "net"}, table)
    assert reduced.header == ["Regime", "Detector"]
    assert reduced.rows == [["real", "0.5"], ["mixed", "0.6"]]


def test_twenty_long_names_are_neither_clipped_nor_overlapping():
    names = [f"{index} $a$ " + "W" * 30 + "_very_long_name" * 2 for index in range(20)]
    with matplotlib.rc_context(STYLE):
        figure, (panel,) = create_row_panels(names, ["held_out"])
        draw_marks(panel, [Mark(color, [0.1, 0.2]) for color in PALETTE], "mAP50")
        add_legend(figure, dict(zip(names, PALETTE, strict=True)))
        figure.draw_without_rendering()
        boxes = [label.get_window_extent() for label in (*panel.get_yticklabels(), *figure.legends[0].get_texts())]
    assert all(figure.bbox.contains(*box.p0) and figure.bbox.contains(*box.p1) for box in boxes)
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert len(set(PALETTE)) == 20


def test_the_first_screen_shows_the_stored_summary_beside_a_figure(page, results_directory):
    summary = json.loads((results_directory / "summary.json").read_text())
    answers = page.find_elements(By.CSS_SELECTOR, "#section-1 .answer")
    assert len(answers) == 5
    assert answers[0].get_attribute("class") == "answer positive"
    assert "“many”" in answers[0].text
    for key in ("gain", "gain_low", "gain_high"):
        assert format_number(summary[key], signed=True) in answers[0].text
    assert f"“{summary['recipe']}”" in answers[-1].text
    assert page.execute_script("return document.images[0].getBoundingClientRect().top") < 500


def test_no_note_is_repeated(page):
    notes = [element.text for element in page.find_elements(By.CSS_SELECTOR, "#section-2 li")]
    assert len(notes) > 3
    assert len(set(notes)) == len(notes)


def test_paths_are_redacted_up_to_their_dataset(results_directory, report_data):
    redact_paths = build_path_redactor(report_data)
    root = results_directory.parents[1]
    text = f"See {root}/test/a b.png:3 and ({root}/few/c.png). 1/2"
    assert redact_paths(text) == "See test/a b.png:3 and (few/c.png). 1/2"
    assert redact_paths(f"{root}/few and {root}/few/images/c.png") == "few and few/images/c.png"
    for name in ("report.html", "audit/report.html", "summary.json"):
        assert str(root) not in (results_directory / name).read_text()
