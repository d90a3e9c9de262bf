"""The chat page, in Chromium."""

import json
import shutil

import PIL.Image
import pytest

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

QUIET = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium")
    expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(browser, server):
    with browser.new_page(viewport={"width": 900, "height": 800}) as tab:
        faults = []
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("dialog", lambda dialog: faults.append(dialog.message))
        tab.goto(server.url)
        yield tab
    assert faults == []


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_shows_thinking_images_and_markup_as_text(page, tmp_path):
    expect(page.get_by_role("heading")).to_have_text("k3 parrot")
    say(page, "hi")
    expect(page.locator(".usage")).to_have_count(1)
    say(page, "bye")
    expect(page.locator(".answer")).to_have_text(["Hello there, 世界! How are you?", "Farewell."])
    expect(page.locator(".thinking p")).to_have_text(["I should greet back.", "Leave."])

    page.get_by_role("button", name="New chat").click()
    say(page, "html")
    expect(page.locator(".answer")).to_have_text("<img src=x onerror=alert(1)>")
    expect(page.locator(".thinking p")).to_have_text("<b>bold</b>")
    expect(page.locator("#log img, #log b")).to_have_count(0)

    page.get_by_role("button", name="New chat").click()
    PIL.Image.new("RGB", (8, 8), "white").save(tmp_path / "white.png")
    page.get_by_label("Images").set_input_files(tmp_path / "white.png")
    say(page, "shade")
    expect(page.locator(".answer")).to_have_text("light")
    expect(page.get_by_alt_text("Your image")).to_have_js_property("naturalWidth", 8)


def test_a_tool_call_is_shown_and_takes_its_result(page, tools, tmp_path):
    page.get_by_text("Settings").click()
    page.get_by_label("Tools").fill(json.dumps(tools))
    say(page, "twice 21")
    expect(page.locator(".call strong")).to_have_text("double")
    expect(page.locator(".call pre")).to_have_text('{"a": 21}')
    page.get_by_label("Result of double").fill("42")
    page.get_by_role("button", name="Return").click()
    expect(page.locator(".answer").last).to_have_text("It is 42.")
    page.screenshot(path=tmp_path / "page.png")


def test_a_refusal_is_shown_and_the_message_is_kept(page, start):
    page.goto(start(key="sesame").url)
    say(page, "hi")
    expect(page.get_by_role("alert")).to_have_text("the API key is missing or wrong")
    expect(page.get_by_label("Message")).to_have_value("hi")
    page.get_by_label("API key").fill("sesame")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".answer")).to_contain_text("Hello there")
    expect(page.locator(".user")).to_have_count(1)
