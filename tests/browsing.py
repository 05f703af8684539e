"""Opening a report in Chromium, and reading it as a user sees it."""

import contextlib
import os
import shutil

import pytest

QUIET = ("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking")
QUIET += ("--disable-component-update", "--disable-sync")
DESKTOP = {"viewport": {"width": 1360, "height": 900}}
PHONE = {"viewport": {"width": 375, "height": 667}, "has_touch": True, "is_mobile": True}


@contextlib.contextmanager
def desktop_and_phone():
    from playwright.sync_api import sync_playwright

    if (path := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The browser tests need chromium on PATH.")
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=path, args=QUIET)) as browser,
    ):
        given = {"offline": True, "permissions": ["clipboard-read", "clipboard-write"]}
        yield [browser.new_context(**given, **screen) for screen in (DESKTOP, PHONE)]


class Report:
    def __init__(self, context, file):
        self.page, self.problems = context.new_page(), []
        self.page.on("pageerror", self.problems.append)
        self.page.on("console", lambda message: message.type == "error" and self.problems.append(message.text))
        self.page.on("request", lambda request: request.url == file.as_uri() or self.problems.append(request.url))
        self.page.goto(file.as_uri())

    def resize(self, width):
        """The page draws itself again one frame after it has seen the new width."""
        self.page.set_viewport_size(self.page.viewport_size | {"width": width})
        for _ in range(3):
            self.page.evaluate("new Promise(requestAnimationFrame)")

    def numbers(self):
        """Of the table's visible rows, from the top."""
        return list(map(int, self.page.locator("#trials tbody tr:visible .number").all_text_contents()))

    def show_all(self, section="#trials"):
        if (button := self.page.locator(section).get_by_role("button", name="Show all")).count():
            button.click()

    def sort_by(self, heading):
        self.page.locator("#trials th button", has_text=heading).click()

    def choose(self, **filters):
        for name, value in filters.items():
            self.page.locator(f"select[name={name}]").select_option(label=value)

    def drawn(self, chart):
        """The numbers of the trials that have a visible point or bar."""
        traces = self.page.locator(f"#{chart} .plot").evaluate(
            "plot => plot.data.filter(trace => trace.visible && trace.mode !== 'lines').map(trace => trace.customdata)"
        )
        return {number for points in traces for numbers in points for number in numbers}

    def boxes(self, selector):
        return self.page.locator(selector).evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")

    def swipe_up(self, selector):
        """Returns how far the page scrolled."""
        target, session = self.page.locator(selector), self.page.context.new_cdp_session(self.page)
        target.evaluate("each => each.scrollIntoView({block: 'center'})")
        box, start = target.bounding_box(), self.page.evaluate("scrollY")
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for kind, rise in [("touchStart", 0), *(("touchMove", rise) for rise in (20, 50, 80, 100, 100))]:
            session.send(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x - rise / 4, "y": y - rise}]}
            )
            self.page.evaluate("new Promise(requestAnimationFrame)")
        moved = self.page.evaluate("scrollY") - start
        session.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})
        return moved


def overlap(one, other):
    across = min(one["right"], other["right"]) - max(one["left"], other["left"])
    return across > 1 and min(one["bottom"], other["bottom"]) - max(one["top"], other["top"]) > 1
