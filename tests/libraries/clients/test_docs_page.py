"""/docs in Chromium, behind a proxy that adds a path prefix, on a server with an API key."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def root(typed):
    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            url = typed.url + self.path.removeprefix("/team")
            answer = client.request(self.command, url, headers=dict(self.headers), content=body)
            self.send_response_only(answer.status_code)
            for name, value in answer.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST = forward

    with (
        httpx.Client(trust_env=False) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}/team/"
        proxy.shutdown()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or pytest.fail("Install Chromium.")
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def page(browser, root):
    """A page that must ask for nothing outside the server, and break none of its own policy."""
    page, urls, messages = browser.new_page(), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", lambda error: messages.append(f"Uncaught {error}"))
    yield page
    page.close()
    assert [url for url in urls if not url.startswith((root, "blob:", "data:"))] == []
    assert [each for each in messages if "Security Policy" in each or "Uncaught" in each] == []


def enter(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Show the models").click()


def opened(page, path):
    operation = page.locator(".opblock", has=page.locator(f'[data-path="{path}"]'))
    operation.locator(".opblock-summary-control").click()
    return operation


def execute(operation):
    operation.get_by_role("button", name="Execute").click()
    return operation.locator(".live-responses-table .response")


def test_the_page_shows_no_model_until_it_has_the_key(page, root, typed):
    page.goto(root + "docs/")
    enter(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("the API key is wrong")
    assert "words" not in page.content()
    enter(page, typed.key)
    expect(page.locator(".opblock-tag").first).to_contain_text("badges")
    expect(page.locator(".opblock-tag").last).to_contain_text("Any model")
    description = page.locator('.opblock-tag[data-tag="words"]')
    expect(description).to_contain_text('<img src="/picture.png"> **Not bold**, and [no link]')


def test_a_person_tries_a_text_an_upload_and_an_image(page, root, typed):
    page.goto(root + "docs")
    enter(page, typed.key)
    words = opened(page, "/predictions/words")
    expect(words.locator("textarea")).to_have_value("<b>Good</b> morning")
    words.locator("textarea").fill("one two thrée")
    expect(execute(words)).to_contain_text('"thrée"')

    page.get_by_text("Headers to send").click()
    page.get_by_label("One on each line").fill("\nX-Request-Id : from-the-page\nX-User")
    expect(page.get_by_role("alert")).to_contain_text('"X-User" is not sent')
    expect(execute(words)).to_contain_text("x-request-id: from-the-page")

    sizes = opened(page, "/predictions/sizes")
    file = {"name": "a.bin", "mimeType": "application/octet-stream", "buffer": b"\xff\x00\x01"}
    sizes.locator("input[type=file]").set_input_files(file)
    expect(execute(sizes)).to_contain_text('"3 long"')
    sizes.locator('[data-property-name="in_bits"] select').select_option("true")
    sizes.locator('[data-property-name="marks"] input[type=text]').fill('["!"]')
    sizes.locator('[data-property-name="unit"] input[type=text]').fill("bits")
    sizes.locator("input[type=file]").focus()  # Swagger UI takes in a field's text as it is left.
    expect(execute(sizes)).to_contain_text('"24 bits!"')

    image = execute(opened(page, "/predictions/badges")).locator("img")
    expect(image).to_have_js_property("naturalHeight", 20)
    expect(execute(opened(page, "/v2/models/orders/infer"))).to_contain_text("3.5")
