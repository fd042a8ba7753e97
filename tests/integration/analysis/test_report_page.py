"""Complete reports: the page in a browser, its size limit and the exported figures."""

import asyncio
from itertools import product

import pytest

from tests.conftest import REAL_RUN
from tests.support.browser import launch_browser, open_page
from tests.support.injection import INJECTION_TEXT
from tests.support.synthetic import write_run
from ttme.analysis.ideas.combination import label_programs
from ttme.analysis.report.page import write_report
from ttme.analysis.summary import summarize_run
from ttme.store import open_store
from ttme.utils.units import format_duration


def write_injection_report(directory):
    """Write a report on three runs, one of them unfinished, with INJECTION_TEXT in every name and text."""
    task = {"name": "../" + INJECTION_TEXT, "maximize": False, "sha256": "f" * 64}
    options = {"text_suffix": INJECTION_TEXT, "model": INJECTION_TEXT, "metadata": {"task": task}}
    write_run(directory / "a", arm="none", settings={"note": "$\\bad{$"}, **options)
    write_run(directory / "b", arm="none", completed_steps=5, **options)

    async def query_model(prompt):
        return f"idea {len(prompt) % 3}; idea {len(prompt) % 5}"

    with open_store(write_run(directory / "c", **options)) as store:
        asyncio.run(label_programs(store, query_model, INJECTION_TEXT, lambda prompt: True, lambda *_: None))
    write_report([directory], directory / "report.html", directory / "figures", None)


@pytest.fixture
def report_directory(build_once):
    return build_once("injection-report", write_injection_report)


@pytest.fixture
def browser():
    """Function-scoped, because Playwright's running event loop makes `asyncio.run` fail in other tests."""
    with launch_browser() as chromium:
        yield chromium


def test_injected_markup_renders_as_text(report_directory, browser):  # the report is built before Playwright starts
    with open_page(browser, report_directory / "report.html") as page:
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for selector in ("h2", ".answer", ".life .text", ".entry .prose", ".case .prose", "pre ins", ".best pre"):
            assert INJECTION_TEXT.replace("\x1b", "\\x1b") in "".join(page.locator(selector).all_inner_texts())
        main_text = page.inner_text("main")
        assert "Model-labelled by" in main_text
        assert page.locator(".tag.unfinished").count() == 1 and "final mean" not in main_text


def test_figures_are_exported_as_pdf_and_png(report_directory):
    paths = sorted((report_directory / "figures").iterdir())
    assert [path.read_bytes()[:4] for path in paths] == [b"%PDF", b"\x89PNG"] * 6


def test_real_run_renders_results_and_copies_best_program(browser, tmp_path):
    write_report([REAL_RUN], tmp_path / "report.html", None, None)
    with open_page(browser, tmp_path / "report.html") as page, open_store(REAL_RUN) as store:
        conclusion, main_text = page.locator(".answer").first.inner_text(), page.inner_text("main")
        assert "ttme reached 1.6581." in conclusion
        assert format_duration(summarize_run(store).seconds) in conclusion
        assert page.locator(".failure > summary").first.inner_text().startswith("5 NameError")
        assert "[user]" in page.locator(".failure").first.inner_text()
        assert page.locator(".item", has=page.locator(".win")).first.inner_text().startswith("s1 Simulated")
        assert "Cut here" not in main_text and "def solve" in page.inner_text(".seed")
        page.locator(".best .copy").click()
        best_program = store.blobs.get_text(store.candidates.find_candidate("5-0").code)
        assert page.evaluate("navigator.clipboard.readText()") == best_program


def test_study_renders_conclusion_and_link_for_each_task(browser, tmp_path):
    for task, arm, seed in product(("ac1", "erdos", "ac2"), ("ttme", "none"), range(4)):
        write_run(tmp_path / f"{task}-{arm}-{seed}", task=task, arm=arm, seed=seed, effect=0.6 * (arm == "ttme"))
    write_report([tmp_path], tmp_path / "report.html", None, None)
    with open_page(browser, tmp_path / "report.html") as page:
        conclusions = page.locator("header .answer").all_inner_texts()
        assert len(conclusions) == 3
        assert all(" leads " in text and " chance" in text and "PFLOP" in text for text in conclusions)
        assert "ttme leads none by" in conclusions[0] and "unlikely to be chance (p = 0.029)" in conclusions[0]
        page.locator("nav a", has_text="erdos").click()
        assert 0 <= page.locator("#experiment-3 h2").bounding_box()["y"] < 200


def test_large_run_is_truncated_to_size_limit_with_notice(tmp_path, monkeypatch):
    monkeypatch.setattr("ttme.analysis.report.page.MAX_DETAIL_BYTES", 150_000)
    run_directory = write_run(tmp_path / "run", task="hadamard", steps=14, parents=4, line_count=250)
    write_report([run_directory], tmp_path / "report.html", None, None)
    html = (tmp_path / "report.html").read_text()
    assert (
        50_000
        < len(html[html.index('<details class="card run"') : html.index('<section id="terms">')].encode())
        < 150_100
    )
    assert "notes, those with the largest gain" in html
    assert "Dark is +1" in html
