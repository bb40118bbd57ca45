"""The operator's page in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP_NAME = "<img src=x onerror=alert(1)>"
TOKEN = "0123456789abcdef"
TIMEOUT = 60_000  # milliseconds


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH")
    expect.set_options(timeout=TIMEOUT)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable) as chromium:
        yield chromium


@pytest.fixture
def page(browser):
    """A tablet's page. It must raise no error, and request nothing but its own server."""
    with browser.new_context(viewport={"width": 820, "height": 1180}, reduced_motion="reduce") as context:
        page, errors, urls = context.new_page(), [], []
        page.set_default_timeout(TIMEOUT)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        assert errors == []
        assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in urls)


def assert_layout_and_text_are_intact(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("img[src=x]").count() == 0


def read_labels(client):
    return sorted(row["given_label"] for row in client.get_json("/labels"))


def test_sign_in_try_image_and_lost_connection(page, open_server, digit_files, tmp_path):
    content, name = digit_files[1]
    with open_server(tmp_path, token=TOKEN) as client:
        page.goto(client.url)
        for token, expected_text in (("wrong", "That token is not right."), (TOKEN, "No images yet")):
            page.get_by_label("Access token").fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_text(expected_text)).to_be_visible()
        expect(page.get_by_role("heading", level=1)).to_contain_text("healthy")
        upload = {"name": f"{MARKUP_NAME}.png", "mimeType": "image/png"}
        page.locator("input[type=file]").set_input_files(upload | {"buffer": b"text"})
        expect(page.locator(".drop-area")).to_contain_text(f"cannot read {MARKUP_NAME}.png: not an image")
        page.locator("input[type=file]").set_input_files(upload | {"buffer": content})
        expect(page.locator("dialog .answer")).to_contain_text(name)
        expect(page.locator("dialog img").last).to_have_js_property("naturalWidth", 224)
        assert_layout_and_text_are_intact(page)
        page.locator("dialog").get_by_role("button", name="nine").click()
        expect(page.locator(".tile")).to_contain_text("Labelled nine")
    expect(page.get_by_text("No connection to the server.")).to_be_visible()


def test_review_by_keyboard_and_undo(page, create_server, digit_files):
    client = create_server()
    page.goto(f"{client.url}/#review")
    expect(page.get_by_text("Nothing to review")).to_be_visible()
    client.predict_files([digit_files[1][0]] * 3)
    images, name = page.get_by_role("checkbox"), digit_files[1][1]
    expect(page.get_by_role("heading", level=1)).to_contain_text(name)
    expect(page.locator(".examples img")).to_have_count(4)

    def press_keys(*keys, remaining_count):
        for key in keys:
            page.keyboard.press(key)
        expect(images).to_have_count(remaining_count)
        return read_labels(client)

    assert press_keys("Space", "Enter", remaining_count=1) == [name, name]
    assert press_keys("z", remaining_count=3) == []
    first_class = client.get_json("/status")["classes"][0]
    assert press_keys("o", "1", remaining_count=2) == [first_class]
    page.keyboard.press("n")
    page.keyboard.type(MARKUP_NAME)
    assert press_keys("Enter", remaining_count=1) == [MARKUP_NAME, first_class]
    expect(page.get_by_role("log")).to_have_text(f"“{MARKUP_NAME}” needs 4 more images to become a class.")
    expect(page.locator(".strip strong").first).to_have_text(MARKUP_NAME)
    assert_layout_and_text_are_intact(page)
    page.locator(".strip").get_by_role("button", name="Undo").last.click()
    expect(page.locator(".strip strong")).to_have_count(1)
    assert read_labels(client) == [MARKUP_NAME]


def test_refused_label_stays_in_review(page, create_server, digit_files):
    client = create_server()
    client.predict_files([digit_files[1][0]])
    page.goto(f"{client.url}/#review")
    client.server.role.database.budget_bytes = 0
    page.get_by_role("button", name="Yes,").click()
    expect(page.get_by_role("status")).to_contain_text("Not saved: labeled images fill")
    expect(page.get_by_role("checkbox")).to_have_count(1)


def test_attack_warning_is_shown_and_dismissed(page, create_server):
    client = create_server()
    client.server.role.runtime.declare_attack()
    page.goto(client.url)
    expect(page.get_by_role("heading", level=1)).to_contain_text("manipulated")
    assert_layout_and_text_are_intact(page)
    page.get_by_role("button", name="Dismiss").click()
    page.get_by_role("button", name="Dismiss it").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("healthy")


def test_approve_download_and_return_to_version(page, create_server, swapped_files):
    client = create_server(watch_only=True)
    client.label_files(swapped_files)
    page.goto(client.url)
    page.get_by_role("link", name="See the update").click()
    expect(page.locator(".proposal tbody tr")).to_have_count(10)
    assert_layout_and_text_are_intact(page)
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("heading", name="Version 1")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download model").click()
    assert download.value.path().read_bytes() == client.get("/model").content
    page.get_by_role("button", name="Return").click()
    page.get_by_role("button", name="Return to it").click()
    expect(page.get_by_text("Update undone")).to_be_visible()
    assert client.get_json("/status")["version"] == 2
