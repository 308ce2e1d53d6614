"""report.html in a real browser."""

import shutil

import pytest
from made_up import make_run
from playwright.sync_api import expect, sync_playwright

from mtpsim import write_report

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
SCRIPT = '</script><img src=x onerror="document.title=1"><!--'
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs chromium")


def test_the_page_works_offline_and_shows_each_rejected_draft():
    run = make_run("run", category=SCRIPT, prompt=SCRIPT, rejected=SCRIPT, pieces=[" a", "<b>", "\n", "é"])
    address, requests, errors = (write_report(run, formats="svg") / "report.html").absolute().as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(address)
        expect(page).to_have_title("Speculative decoding on tiny")
        expect(page.locator("#findings")).to_contain_text("The fastest is mtp at depth 3")
        expect(page.locator("#drafters")).to_contain_text("has no training")
        expect(page.locator("#details")).to_contain_text("the best for mtp is 3: an estimated")
        expect(page.locator("#table-categories")).to_contain_text("document.title=1")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 10

        page.get_by_label("Method").select_option(label="lookup, depth 2, greedy")
        outputs = [one for one in run.outputs if (one.drafter, one.depth, one.temperature) == ("lookup", 2, 0)]
        assert page.locator(".answer").all_text_contents() == [one.text for one in outputs]
        answer = page.locator(".answer").first
        expect(answer.locator(".accepted")).to_have_count(sum(one.accepted for one in outputs[0].rounds))
        expect(answer.locator(".corrected")).to_have_count(sum(map(bool, outputs[0].rejected)))
        expect(page.get_by_role("tooltip")).to_be_hidden()
        answer.locator(".corrected", has_text="<b>").first.hover()
        expect(page.get_by_role("tooltip")).to_contain_text('Rejected draft: "</script><img src=x')

        for count, latest in enumerate(outputs[0].rounds[:3], start=1):
            page.get_by_label("Next round").first.click()
            expect(page.locator(".stepper").first).to_contain_text(f"Round {count} of 15: {latest.accepted} accepted")
            shown = answer.locator(".now").all_text_contents()
            assert shown == [outputs[0].pieces[token] for token in latest.tokens]
            expect(answer.locator(".later")).to_have_count(len(outputs[0].pieces) - 1 - latest.tokens[-1])

        page.get_by_label("Order").select_option(label="lowest acceptance first")
        assert page.locator(".answer").first.text_content() == min(outputs, key=lambda one: one.acceptance_length).text
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert (errors, [url for url in requests if not url.startswith("data:")]) == ([], [address])


def test_a_figures_type_is_as_large_as_the_pages_at_either_size():
    run = make_run("run", prompts=2)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(offline=True)
        for size, (inches, points) in {"column": (3.3, 8), "slide": (10, 15)}.items():
            folder = write_report(run, size, figures="speedup", formats="svg", size=size)
            page.goto((folder / "report.html").absolute().as_uri())
            assert page.locator("img").bounding_box()["width"] * points / (72 * inches) == pytest.approx(15, abs=1)
