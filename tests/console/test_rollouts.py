"""Tests what the console shows of rollouts, and of the revision that answers a trial."""

import re

from playwright.sync_api import expect

from tests.console.pages import headline, run, sideways_scroll, summary, visit
from tests.console.pages import pool as pool_card
from tests.monitoring.candidates import CAUSE, add_evidence, rejected, with_candidate
from tests.roles import PASSWORD
from tests.stacks import probe, served


def entry(name, **options):
    return served(probe(name, options, pool="shared"), pinned=True)


def test_a_rollout_shows_its_figures_and_then_its_rejection(page, pool):
    plain, model = entry("plain"), with_candidate(entry("updated"), entry("updated", factor=2).revision)
    pool.control.publish([plain, model])
    pool.start("gateway", "preprocess", "infer", "postprocess")
    visit(page, pool)
    card = page.get_by_role("region", name="Rollout of updated")
    expect(card.get_by_role("definition")).to_have_text(["0 of 100", "\N{EN DASH}", "0"])
    add_evidence(pool.url, model, password=PASSWORD)
    expect(card.get_by_role("definition")).to_have_text(["40 of 100", "97.37%", "3"])
    expect(card.locator("tbody tr")).to_have_text(
        [re.compile(r"^Candidate5%(201\sms){2}$"), re.compile(r"^Serving2%(20\sms){2}$")]
    )
    expect(card).to_contain_text(f"shadow · {model.revision_name} → {model.candidate.name}")
    expect(pool_card(page, "shared").get_by_text("update of updated")).to_have_count(3)
    expect(headline(page)).to_have_text("An update is waiting")
    page.set_viewport_size({"width": 360, "height": 700})
    assert sideways_scroll(page) == 0

    pool.control.publish([plain, rejected(entry("updated"))])
    expect(headline(page)).to_have_text("An update was rejected")
    expect(summary(page)).to_contain_text(CAUSE)
    expect(card).to_contain_text(CAUSE)

    pool.control.publish([plain, entry("updated")])
    expect(page.get_by_role("heading", name="Rollouts")).to_be_hidden()
    run(page, "plain", "Text", "Text", "hello")
    expect(page.locator("#timing")).to_contain_text(f"Answered by revision {plain.revision_name}")
