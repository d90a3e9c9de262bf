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


COMPLETIONS = "**/v1/chat/completions"


def attach(page, folder, *colours):
    for colour in colours:
        PIL.Image.new("RGB", (8, 8), colour).save(folder / f"{colour}.png")
    page.get_by_label("Images").set_input_files([folder / f"{colour}.png" for colour in colours])
    expect(page.get_by_alt_text(f"{colours[-1]}.png")).to_be_visible()


def held(page):
    """Keeps each request back. Returns the list that they arrive in."""
    routes = []
    page.route(COMPLETIONS, lambda route: routes.append(route))
    return routes


def first(page, routes):
    while not routes:
        page.wait_for_timeout(10)
    return routes[0]


def test_nothing_is_lost_when_the_server_is_gone(page, open_server, tmp_path):
    with open_server() as leaving:
        page.goto(leaving.url)
        expect(page.get_by_role("heading")).to_have_text("k3 parrot")
    attach(page, tmp_path, "white")
    say(page, "shade")
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
    expect(page.get_by_label("Message")).to_have_value("shade")
    expect(page.get_by_alt_text("white.png")).to_be_visible()


def test_a_failure_is_explained_and_joins_the_message_to_what_came_since(page, tmp_path):
    routes = held(page)
    attach(page, tmp_path, "white")
    say(page, "shade")
    first(page, routes)
    page.get_by_label("Message").fill("more")
    attach(page, tmp_path, "black")
    failures = {
        "not answering behind its proxy": {"status": 502, "body": "<h1>Bad Gateway</h1>"},
        "The server is busy": {"status": 429, "body": ""},
        "answered with the error 418": {"status": 418, "body": "null"},
        "ended before the reply did": {"body": 'data: {"choices": []}\n\n'},
    }
    for words, response in failures.items():
        first(page, routes)
        routes.pop().fulfill(**response)
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_label("Message")).to_have_value("shade\nmore")
        expect(page.locator("#attached img")).to_have_count(2)
        expect(page.locator("article")).to_have_count(0)
        page.get_by_role("button", name="Send").click()
    first(page, routes).abort()


def test_a_double_click_sends_once_and_an_image_chosen_meanwhile_waits(page, tmp_path):
    routes = held(page)
    page.get_by_label("Message").fill("hi")
    page.get_by_role("button", name="Send").dblclick(delay=50)
    attach(page, tmp_path, "black", "white")
    first(page, routes).continue_()
    expect(page.locator(".usage")).to_contain_text("written")
    assert len(routes) == 1
    page.unroute(COMPLETIONS)

    page.get_by_role("button", name="New chat").click()
    page.get_by_role("button", name="Remove black.png").click()
    say(page, "shade")
    expect(page.locator(".answer")).to_have_text("light")
    expect(page.get_by_alt_text("Your image")).to_have_count(1)
    expect(page.locator("#attached img")).to_have_count(0)


def test_a_reload_keeps_the_conversation_the_form_and_a_message_on_its_way(page, tmp_path):
    say(page, "hi")
    expect(page.locator(".usage")).to_have_count(1)
    routes = held(page)
    attach(page, tmp_path, "white")
    say(page, "bye")
    first(page, routes)
    page.get_by_label("Temperature").fill("0.1")
    page.reload()
    page.unroute(COMPLETIONS)
    expect(page.locator(".answer")).to_have_text("Hello there, 世界! How are you?")
    expect(page.get_by_label("Message")).to_have_value("bye")
    expect(page.get_by_label("Temperature")).to_have_value("0.1")
    page.screenshot(path=tmp_path / "page.png")
    page.get_by_role("button", name="Remove white.png").click()
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".answer").last).to_have_text("Farewell.")
