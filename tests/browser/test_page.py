"""The chat page in headless Chromium. With SCREENSHOTS set to a folder, pictures of it are saved there."""

import os
import shutil
import threading

import pytest
import towers
from library import use_library
from playwright.sync_api import expect, sync_playwright
from scripting import script
from serving import hosted, serving, wait_for
from tool_calls import END, FAMILIES, family

import bitmill
from bitmill.server import create_app

CODE = 'print("<b>mill</b>")\n'
ANSWER = (
    f"<think>They want code.</think>Here is **one** way, with `print`:\n\n```python\n{CODE}```\n\n|a|b|\n|-|-|\n|1|2|"
)
HOSTILE = (
    "<script>window.ran=1</script><img src=/seen onerror='window.ran=1'>\n\n![a](/seen) ![b](http://127.0.0.1:9/seen) "
    '[c](javascript:window.ran=1) [d](data:text/html,x)\n\n```"><img src=/seen>\nx\n```'
)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    context = browser.new_context(permissions=["clipboard-read"])
    page = context.new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.set_default_timeout(20_000)
    expect.set_options(timeout=20_000)
    yield page
    context.close()
    assert not errors


@pytest.fixture
def model(tmp_path):
    return family(tmp_path, *FAMILIES["qwen3"][:2])


def will_say(model, *texts):
    return script(model, [id for text in texts for id in (*model.encode(text), END)])


def send(page, text):
    expect(page.locator("#send")).to_be_enabled()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def picture(page, name):
    for scheme in ("light", "dark") if "SCREENSHOTS" in os.environ else ():
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=f"{os.environ['SCREENSHOTS']}/{name}-{page.viewport_size['width']}-{scheme}.png")


@pytest.mark.parametrize("width", [1100, 380])
def test_an_answer_is_shown_and_kept(page, model, width):
    will_say(model, ANSWER)
    page.set_viewport_size({"width": width, "height": 680})
    with serving({"tiny": model}) as clients:
        page.goto(clients.url)
        picture(page, "empty")
        send(page, "Print a word.")
        for _ in range(2):
            expect(page.locator(".speed")).to_contain_text("a second")
            expect(page.locator("td").last).to_have_text("2")
            expect(page.locator(".assistant strong")).to_have_text("one")
            expect(page.get_by_text("They want code.")).to_be_hidden()
            picture(page, "answer")
            page.reload()
        page.get_by_text("Thoughts").click()
        expect(page.get_by_text("They want code.")).to_be_visible()
        page.locator(".code").get_by_text("Copy").click()
        assert page.evaluate("navigator.clipboard.readText()") == CODE
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.get_by_role("button", name="Settings").click()
        picture(page, "settings")


def test_a_models_text_stays_text(page, model):
    will_say(model, f"<think><img src=/seen></think>{HOSTILE}")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with serving({"<img src=/seen>": model}) as clients:
        page.goto(clients.url)
        send(page, "<img src=/seen>")
        expect(page.locator(".code pre")).to_have_text("x")
        expect(page.locator(".assistant .text")).to_contain_text("<script>window.ran=1</script>")
        assert page.locator("main img, main script, #chats img, a:not([href^='http'])").count() == 0
        assert page.evaluate("window.ran") is None
        assert all(url.startswith(clients.url) and "seen" not in url for url in asked)


def test_settings_retry_edit_and_other_chats(page, model):
    prompts = will_say(model, "First.", "Second.", "Third.", "Fourth.")
    with serving({"tiny": model}) as clients:
        page.goto(clients.url)
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("System message").fill("Be brief.")
        page.get_by_role("button", name="Done").click()
        send(page, "One")
        page.get_by_role("button", name="Retry").click()
        expect(page.locator(".assistant .text")).to_have_text(["Second."])
        page.get_by_role("button", name="Edit").click()
        page.get_by_label("Edited message").fill("Two")
        page.locator(".user").get_by_role("button", name="Send").click()
        expect(page.locator(".speed")).to_contain_text("6 tokens")
        prompt = model.decode(prompts[-1])
        assert "Be brief." in prompt and "Two" in prompt and "One" not in prompt and "Second" not in prompt
        page.get_by_role("button", name="New chat").click()
        send(page, "Three")
        expect(page.locator(".assistant .text")).to_have_text(["Fourth."])
        page.get_by_role("button", name="Two", exact=True).click()
        expect(page.locator(".text")).to_have_text(["Two", "Third."])
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_label("Delete: Two").click()
        expect(page.locator("#chats .title")).to_have_text(["Three"])


def test_progress_and_stop(page, model, monkeypatch):
    monkeypatch.setattr("bitmill.engine.scheduler.MAX_BATCHED_TOKENS", 4)
    will_say(model, "Never.")
    forward, is_over = model._decoder.forward, threading.Event()
    model._decoder.forward = lambda chunks: (is_over.wait(0.2), forward(chunks))[1]
    with serving({"tiny": model}) as clients:
        page.goto(clients.url)
        send(page, "word " * 80)
        expect(page.get_by_role("status")).to_contain_text("Reading the prompt")
        picture(page, "progress")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".speed")).to_have_text("Stopped")
        wait_for(lambda: clients.metric('bitmill_responses_total{endpoint="/v1/chat/completions",status="499"'))
        is_over.set()


def test_the_key_an_empty_library_and_a_lost_connection(page, tmp_path, monkeypatch):
    use_library(tmp_path, monkeypatch)
    with hosted(create_app(api_key="secret")) as clients:
        page.goto(clients.url)
        for key, words in (("wrong", "was started with"), ("secret", "was refused")):
            expect(page.locator("#key")).to_contain_text(words)
            page.get_by_role("textbox", name="API key").fill(key)
            page.keyboard.press("Enter")
        expect(page.get_by_text("There is no model to chat with yet")).to_be_visible()
        picture(page, "no-models")
    expect(page.locator("#notice")).to_contain_text("connection to bitmill is lost")


GIVE_FILE = """([kind, url]) => {
  const bytes = Uint8Array.from(atob(url.split(",")[1]), (letter) => letter.charCodeAt(0));
  const data = new DataTransfer();
  data.items.add(new File([bytes], "given.png", { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  document.getElementById("prompt").dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


def test_images_are_pasted_dropped_sent_and_kept(page, tmp_path):
    model = bitmill.load(towers.write_seeing_model(tmp_path))
    will_say(model, "Fog.")
    small, large = towers.url_of(towers.picture(60, 40)), towers.url_of(towers.picture(3000, 2000))
    with serving({"seeing": model}) as clients:
        page.goto(clients.url)
        expect(page.get_by_label("Add an image")).to_be_visible()
        for count, (kind, url) in enumerate([("paste", small), ("drop", small), ("drop", large)], 1):
            page.evaluate(GIVE_FILE, [kind, url])
            expect(page.locator("#attachments img")).to_have_count(count)
        page.evaluate(GIVE_FILE, ["drop", towers.url_of(b"No image")])
        expect(page.locator("#notice")).to_contain_text("given.png is not an image")
        page.get_by_label("Remove this image").first.click()
        picture(page, "attached")
        with page.expect_request("**/chat/completions") as sent:
            send(page, "What are these?")
        first, second, text = sent.value.post_data_json["messages"][0]["content"]
        assert first["image_url"]["url"] == small and text["text"] == "What are these?"
        assert second["image_url"]["url"].startswith("data:image/jpeg") and len(second["image_url"]["url"]) < 1e6
        expect(page.locator(".assistant .text")).to_contain_text("Fog.")
        expect(page.locator("#stop")).to_be_hidden()
        page.reload()
        expect(page.locator(".user img")).to_have_count(2)
        picture(page, "images")
