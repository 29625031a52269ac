"""Tests that the console builds the form for question answering from its descriptor, and marks the answer."""

import re

from playwright.sync_api import expect

from tests.console.pages import button, sideways_scroll, visit
from tests.published import SQUAD, pinned
from tests.stacks import resource, save, serving


def test_a_question_is_asked_and_its_answer_is_marked_in_the_context(page, tmp_path):
    model = resource("squad", source=pinned(SQUAD), engine="torch")
    with serving(save(tmp_path / "models.yaml", model), preload_torch=True) as stack:
        stack.wait_until_loaded("squad")
        visit(page, stack)
        expect(page.get_by_role("radio", name="Question and context")).to_be_checked()
        expect(page.get_by_role("radio")).to_have_count(2)  # The other one is JSON.
        page.get_by_label("Question", exact=True).fill("Where did Ada live?")
        button(page, "Run").click()
        expect(page.get_by_role("alert")).to_have_text("422: the context is empty")

        page.get_by_label("Context", exact=True).fill("🙂 Ada lived in London, by the river.")
        button(page, "Run").click()
        expect(page.locator("#answer mark")).to_have_text(re.compile(r"^London0\.\d{3}$"))
        expect(page.locator("#answer .text")).to_contain_text("🙂 Ada lived in London")

        page.get_by_text("Parameters", exact=True).click()
        page.get_by_label("Parameters, as JSON").fill('{"top_k": 2}')
        button(page, "Run").click()
        expect(page.locator("#answer pre")).to_have_text(re.compile(r'^\[.*"answer".*"answer"', re.DOTALL))
        expect(page.locator("#answer mark")).to_have_text(re.compile(r"^London0\.\d{3}$"))
        page.set_viewport_size({"width": 360, "height": 700})
        assert sideways_scroll(page) == 0
