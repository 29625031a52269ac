"""Finds the parts of the console as a reader would, by their roles and names."""

from playwright.sync_api import expect


def visit(page, server, path="/"):
    return page.goto(str(server.base_url.join(path)))


def headline(page):
    return page.get_by_role("region", name="Summary").get_by_role("heading")


def pool(page, name):
    return page.get_by_role("region", name=f"Pool {name}", exact=True)


def model(page, name):
    return page.get_by_role("rowgroup").filter(has=button(page, f"Try {name}"))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def expect_slowest(part, stage):
    expect(part.locator("[data-stage]", has_text="Slowest")).to_have_attribute("data-stage", stage)


def sideways_scroll(page):
    return page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth")
