"""What a report states, and its layout on a phone, in a browser."""

import re
from base64 import b64decode
from itertools import product

import pytest

import ttme
from tests.conftest import REAL_RUN
from tests.support.browser import launch_browser, open_page
from tests.support.synthetic import CHAT_START, EXAMPLE_EFFECTS, write_run
from ttme.store import open_store

PHONE_WIDTH = 390


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as chromium:
        yield chromium


@pytest.fixture
def real_report(build_once):
    directory = build_once("real-report", lambda directory: ttme.report(REAL_RUN, out=directory / "report.html"))
    return directory / "report.html"


def write_report(directory):
    return ttme.report(directory, out=directory / "report.html")


def list_chart_texts(page, title):
    """Return the labels and ticks inside a chart's image, which Matplotlib writes as comments."""
    source = page.get_by_alt_text(title, exact=True).get_attribute("src")
    return re.findall(r"<!-- (.*?) -->", b64decode(source.partition(",")[2]).decode())


def read_table(page, title):
    card = page.locator(".card", has=page.locator("h3", has_text=re.compile(f"^{title}"))).first
    columns = card.locator("th").all_inner_texts()
    rows = [row.locator("td").all_inner_texts() for row in card.locator("tbody tr").all()]
    return {row[0]: dict(zip(columns, row, strict=True)) for row in rows}


def test_real_run_shows_what_the_model_got_and_spent(browser, real_report):
    with open_store(REAL_RUN) as store:
        calls = list(store.calls.iterate_calls())
        prompts = [store.blobs.get_text(call.prompt) for call in calls if call.candidate]
    uncached_tokens = sum(call.prompt_tokens + call.reply_tokens - (call.cached_tokens or 0) for call in calls)
    with open_page(browser, real_report) as page:
        assert "Uncontrolled" not in page.inner_text("body") and not page.locator(".alarm").count()
        assert "Left to the chat server, and not recorded: the weights" in page.inner_text("main")

        shown = page.locator(".life", has_text="in the prompts of").locator("> div > .text").all_inner_texts()
        assert len(shown) == 4 and all(any(f"\n- {text}\n" in f"{prompt}\n" for prompt in prompts) for text in shown)
        stored = page.locator(".stored .text").all_inner_texts()
        assert len(stored) == 3 and not any(text in prompt for text, prompt in product(stored, prompts))

        assert f"{uncached_tokens:,} uncached tokens (93,320 in all)" in page.inner_text("header")
        assert "Compute (thousand uncached tokens)" in list_chart_texts(page, "Best score against compute")
        assert read_table(page, "Mean cost")["ttme"]["Uncached tokens"] == f"{uncached_tokens:,}"

        terms = set(page.locator("#terms dt").all_inner_texts())
        assert {"Arm", "Arm ttme", "Direct", "Guided", "Compute", "Tokens"} <= terms and "Arm none" not in terms


def test_strategy_link_opens_its_diff_on_the_first_screen(browser, real_report):
    options = {"fragment": "#run-demo-ttme-0/s1", "width": PHONE_WIDTH, "should_expand": False}
    with open_page(browser, real_report, **options) as page:
        strategy = page.locator(".strategy").first
        assert 0 <= strategy.bounding_box()["y"] < strategy.locator(".diff").first.bounding_box()["y"] < 500
        strategy.locator(".entry > summary").click()
        assert "Mechanism:" in strategy.locator(".entry strong").all_inner_texts()
        assert not re.search(r"^(#|\*\*)", strategy.locator(".entry").inner_text(), re.MULTILINE)

        ids = page.eval_on_selector_all("[id]", "elements => elements.map(element => element.id)")
        targets = page.eval_on_selector_all("a", "links => links.map(link => link.hash.slice(1))")
        assert len(ids) == len(set(ids)) and set(targets) <= set(ids)
        linkable = page.locator(".run, .strategy, .case, .failure, .best")
        assert set(linkable.evaluate_all("elements => elements.map(element => element.id)")) <= set(targets)
        page.goto(f"{real_report.as_uri()}#run-demo-ttme-0/ancestor/5-0")
        page.locator("[id='run-demo-ttme-0/ancestor/5-0'] .diff").wait_for(state="visible", timeout=5000)


def test_phone_hides_no_error_link_or_diff(browser, real_report):
    with open_page(browser, real_report, width=PHONE_WIDTH) as page:
        assert page.locator("nav a", has_text="its 1 run").is_visible()
        assert "NameError: name 'time' is not defined" in page.locator(".error pre").first.inner_text()
        gaps = page.eval_on_selector_all(
            ".copy",
            "buttons => buttons.map(button => button.nextElementSibling.getBoundingClientRect().top"
            " - button.getBoundingClientRect().bottom)",
        )
        assert gaps and min(gaps) >= 0
        heights = page.eval_on_selector_all("pre", "blocks => blocks.map(pre => [pre.clientHeight, pre.scrollHeight])")
        assert max(heights)[0] > 800 and all(total <= visible + 1 for visible, total in heights)


def test_significant_win_on_one_chat_server_with_a_holdout(browser, tmp_path):
    for arm, seed in product(("ttme", "none"), range(4)):
        options = {"steps": 4, "effect": 2 * (arm == "ttme"), "metadata": {"starts": [CHAT_START]}}
        write_run(tmp_path / f"{arm}-{seed}", arm=arm, seed=seed, holdout=lambda score: 10 - score, **options)
    with open_page(browser, write_report(tmp_path)) as page:
        candidates, holdout, compute, _ = page.locator("header .answer > p").all_inner_texts()
        assert candidates.startswith("At equal candidates, ttme leads none by")
        assert holdout.startswith("On the holdout, none leads ttme by")
        assert all("unlikely to be chance (p = 0.029)" in text for text in (candidates, holdout))
        assert re.match(r"At equal compute \([\d.]+ PFLOP a run\), ttme leads none by", compute)
        assert "Uncontrolled" not in page.inner_text("body")
        scores = read_table(page, "Scores at equal candidates")["ttme"]
        assert float(scores["Held-out of best"]) == pytest.approx(10 - float(scores["Best"]))
        assert "Paper's (25,600 candidates)" in scores

        assert not any("aper" in column for column in read_table(page, "Mean cost of a run of 64 candidates")["ttme"])
        assert read_table(page, "The paper's cost of a run of 25,600 candidates")["ttme"]["Compute"] == "4.53 EFLOP"
        assert "have 64 candidates, so the totals are not comparable" in page.inner_text("main")
        labels = {"none", "ttme", "Line: mean of seeds", "Band: worst to best seed", "none's final mean"}
        assert labels <= set(list_chart_texts(page, "Best score by step"))


def test_unfinished_run_and_real_mismatch_are_stated(browser, tmp_path):
    write_run(tmp_path / "a", arm="none", task="own", steps=4, settings={"temperature": 0.7})
    write_run(tmp_path / "b", arm="ttme-adaptive", task="own", steps=4, completed_steps=3, effects=EXAMPLE_EFFECTS)
    with open_page(browser, write_report(tmp_path)) as page:
        header = page.inner_text("header")
        assert "Some runs are unfinished" in header and "differ in more than their arm" in header
        assert "could be chance" in header and "unlikely" not in header
        assert list(read_table(page, "Uncontrolled")) == ["temperature"]
        assert "3 of 4 steps" in page.locator(".run > summary", has=page.locator(".unfinished")).inner_text()
        assert "final mean" not in page.inner_text("main")

        assert "in a random subset of the prompts of step 2" in page.locator(".life").first.inner_text()
        assert "in the prompts of" not in page.inner_text("main")
        assert page.locator(".effects tbody tr").first.locator("td").all_inner_texts() == [
            "Guideline: Check the shape",
            "+0.80 (+0.20 to +1.40), helpful",
            "+0.30 (-0.10 to +0.70), inconclusive",
            "30",
            "10",
            "90.0%",
        ]


def test_sweep_is_plotted_and_is_not_uncontrolled(browser, tmp_path):
    for seed in range(2):
        write_run(tmp_path / f"none-{seed}", arm="none", task="own", steps=2, seed=seed)
        for depth in (10, 2):
            settings = {"method": {"depth": depth, "shape": [1, depth]}}
            write_run(tmp_path / f"{depth}-{seed}", arm="mine", task="own", steps=2, seed=seed, settings=settings)
    with open_page(browser, write_report(tmp_path)) as page:
        assert list(read_table(page, "Scores at equal candidates")) == [
            "none",
            "mine (method.depth=2, method.shape=[1, 2])",
            "mine (method.depth=10, method.shape=[1, 10])",
        ]
        assert "Uncontrolled" not in page.inner_text("body")
        texts = list_chart_texts(page, "Best score against method.depth")
        assert texts[:3] == ["2", "10", "method.depth"]
        assert {"none (unaffected)", "One seed", "Band: worst to best seed"} <= set(texts)
