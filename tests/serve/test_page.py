"""The chat page and its status panel, in Chromium."""

import base64
import re

import pytest
from playwright.sync_api import expect

from luce.engine.ipc.messages import Report
from luce.engine.ipc.process import EngineDown
from luce.engine.prefixes.cache import CacheReport
from support.browser import chromium, watched_page
from support.images import BLUE, GREEN, RED, WHITE, colours, image_file, install, seeing_model
from support.scripted import scripted_config, scripted_server
from support.server import eventually

pytestmark = pytest.mark.toolchain

PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
# This stores records as a page of the given version would, without any of the page's own code.
STORE = """([version, records]) => new Promise((resolve) => {
  const request = indexedDB.open("luce", version);
  request.onupgradeneeded = () => {
    const keys = { conversations: "id", messages: ["conversation", "id"] };
    for (const [name, keyPath] of Object.entries(keys)) {
      const store = request.result.createObjectStore(name, { keyPath });
      for (const record of records[name]) store.put(record);
    }
  };
  request.onsuccess = () => resolve(request.result.close());
})"""
COUNT_MESSAGES = """() => new Promise((resolve) => {
  indexedDB.open("luce").onsuccess = ({ target }) => {
    const count = target.result.transaction("messages").objectStore("messages").count();
    count.onsuccess = () => resolve(count.result);
  };
})"""
REPLY = {"conversation": "c", "parent": "q", "role": "assistant", "model": "old", "reasoning": "", "reasoning_ms": 0}
REPLY |= {"finish": "stop", "error": None, "timings": None}
VERSION_1 = {
    "conversations": [{"id": "c", "title": "Stored", "updated": 3, "leaf": "a"}],
    "messages": [
        {"conversation": "c", "id": "q", "parent": None, "created": 1, "role": "user", "content": "Question"},
        REPLY | {"id": "z", "created": 2, "content": "*First*"},
        REPLY | {"id": "a", "created": 3, "content": "Second", "reasoning": "Why", "finish": None},
    ],
}


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(api, browser):
    with watched_page(browser, api.url, permissions=["clipboard-read", "clipboard-write"]) as page:
        yield page


def visit(page, url):
    page.goto(url)
    expect(page.locator("#state")).to_have_text("Ready")


def click(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    click(page, "Send")


def last_reply(page):
    """Waits until the last reply has ended and has been rendered."""
    reply = page.locator(".reply").last
    expect(reply).to_have_attribute("aria-busy", "false")
    expect(reply.locator(".unrendered")).to_have_count(0)
    return reply


def ask(page, text):
    send(page, text)
    return last_reply(page)


def clipboard(page):
    return page.evaluate("(window.realClipboard ?? navigator.clipboard).readText()")


@pytest.mark.parametrize("bypass_csp", [False, True], ids=["with the CSP", "without the CSP"])
def test_html_and_script_in_a_reply_stay_text(api, browser, bypass_csp):
    markup = [
        "<script>window.hit = 1</script>",
        '<img src=leak onerror="window.hit = 1">',
        '<svg onload="window.hit = 1"><iframe src=leak></iframe><style>body { display: none }</style>',
        '<form action=leak><input id=key autofocus onfocus="window.hit = 1"></form>',
        "[link](javascript:window.hit=1)",
    ]
    text = "\n\n".join(markup)
    api.engine.says(f"{text}</think>{text}\n\n![image]({api.url}/leak)\n\n```html\n</code></pre>{markup[0]}\n```")
    api.engine.group, api.engine.pause = 100, 0.1
    with watched_page(browser, api.url, bypass_csp=bypass_csp) as page:
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        visit(page, api.url)
        page.get_by_label("Think first").check()
        send(page, text)
        for _ in ("streamed", "reloaded"):
            reply = last_reply(page)
            expect(reply.locator(".markdown > p")).to_have_text([*markup, "image"])
            expect(reply.locator("pre")).to_have_text(f"</code></pre>{markup[0]}")
            assert reply.locator(".reasoning div").text_content() == page.locator(".bubble").text_content() == text
            expect(page.locator("#conversations a")).to_contain_text(markup[0])
            expect(reply.locator("a")).to_have_attribute("rel", "noopener noreferrer")
            assert not page.locator(":is(#thread, #conversations) :is(script, img, iframe, style, form)").count()
            assert page.evaluate("window.hit") is None and not any("leak" in url for url in urls)
            page.reload()


def test_the_csp_stops_markup_that_is_not_sanitized(api, page):
    html = '<p>Reply<img src="data:," onerror="window.hit = 1"></p>'
    page.route(
        re.compile(r"/markdown(\?|$)"),
        lambda route: route.fulfill(json={"stable": html, "stable_length": 0, "tail": ""}),
    )
    visit(page, api.url)
    page.evaluate(
        "addEventListener('securitypolicyviolation', (event) => (document.body.classList.add(event.violatedDirective)))"
    )
    ask(page, "Hello")
    expect(page.locator("body")).to_contain_class("script-src-attr")
    assert page.evaluate("window.hit") is None


def test_a_reply_has_markdown_folded_reasoning_and_its_statistics(api, page, monkeypatch):
    updates = api.engine._updates
    drafts = {"drafted": 40, "accepted": 30}
    monkeypatch.setattr(api.engine, "_updates", lambda *args: [each._replace(**drafts) for each in updates(*args)])
    answer = "# Title\n\n|a|\n|-|\n|b|\n\n```python\nif x:\n\tpass\n```"
    api.engine.says(f"Let me see.</think>{answer}")
    api.engine.group = 100
    visit(page, api.url)
    page.get_by_label("Think first").check()
    reply = ask(page, "Hello")
    for selector, text in {"h1": "Title", "td": "b", "pre .k": ["if", "pass"]}.items():
        expect(reply.locator(selector)).to_have_text(text)
    expect(reply.get_by_text("Let me see.")).to_be_hidden()
    reply.get_by_text("Thought for").click()
    expect(reply.get_by_text("Let me see.")).to_be_visible()
    tokens = len(api.tokenizer.encode(api.engine.script[0])) + 1
    figures = ["tiny", f"{tokens} tokens", f"decode {(tokens - 1) / 0.02:.1f} tok/s", "acceptance rate 75%"]
    expect(reply.locator(".statistics li")).to_contain_text(figures)
    expect(page.locator("#acceptance")).to_have_text("75%")
    click(page, "Copy the code")
    eventually(lambda: clipboard(page) == "if x:\n\tpass")
    # A page that is served over plain HTTP has no Clipboard API.
    page.evaluate("window.realClipboard = navigator.clipboard; delete Navigator.prototype.clipboard")
    click(page, "Copy")
    eventually(lambda: clipboard(page) == answer)


def test_stop_regenerate_and_edit_keep_every_version(api, page):
    api.engine.says("Endless " * 2000, "Second.", "Third.", "Edited.")
    api.engine.group, api.engine.pause = 8, 0.2
    visit(page, api.url)
    send(page, "Hello")
    expect(page.locator(".markdown p")).to_contain_text("Endless Endless")
    click(page, "Stop")
    expect(last_reply(page)).to_contain_text("Stopped.")
    eventually(lambda: not api.engine.listeners)
    click(page, "Regenerate")
    expect(last_reply(page)).to_contain_text("Second.")
    ask(page, "More")
    assert api.engine.prompts[1] == api.engine.prompts[0]
    assert "Second." in api.engine.prompts[2] and "Endless" not in api.engine.prompts[2]
    click(page, "Edit")
    page.get_by_label("Edited message").fill("Less")
    page.keyboard.press("Enter")
    expect(last_reply(page)).to_contain_text("Edited.")
    page.reload()
    texts = page.locator(".bubble, .markdown")
    expect(texts).to_have_text(["Hello", "Second.", "Less", "Edited."])
    click(page, "Previous version")
    expect(texts).to_have_text(["Hello", "Second.", "More", "Third."])
    page.get_by_title("Previous version").first.click()
    expect(texts).to_have_text(["Hello", re.compile("^Endless")])


def test_conversations_stream_apart_and_are_shared_between_tabs(api, page):
    api.engine.says("Endless " * 2000, "Short.")
    api.engine.group, api.engine.pause = 8, 0.2
    other = page.context.new_page()
    visit(other, api.url)
    visit(page, api.url)
    send(page, "First")
    expect(page.locator(".markdown")).to_contain_text("Endless")
    page.get_by_label("Message").fill("Unsent")
    click(page, "New chat")
    expect(page.get_by_label("Message")).to_be_empty()
    expect(ask(page, "Second").locator(".markdown")).to_have_text("Short.")
    page.once("dialog", lambda dialog: dialog.accept("Renamed"))
    click(page, "Rename")
    expect(other.locator("#conversations a")).to_have_text(["Renamed", "First"])
    with page.expect_download() as download:
        click(page, "Download as Markdown")
    assert download.value.path().read_text() == "# Renamed\n\n## You\n\nSecond\n\n## tiny\n\nShort.\n"
    page.get_by_label("Search titles").fill("fir")
    expect(page.locator("#conversations a")).to_have_text(["First"])
    page.get_by_role("link", name="First").click()
    expect(page.get_by_label("Message")).to_have_value("Unsent")
    assert api.engine.listeners
    page.once("dialog", lambda dialog: dialog.accept())
    click(page, "Delete")
    eventually(lambda: not api.engine.listeners)
    expect(other.locator("#conversations a")).to_have_text(["Renamed"])
    assert other.evaluate(COUNT_MESSAGES) == 2


def test_version_1_of_the_stored_format_opens_whole(api, page):
    page.goto(f"{api.url}/health")
    page.evaluate(STORE, [1, VERSION_1])
    visit(page, api.url)
    page.get_by_role("link", name="Stored").click()
    expect(page.locator(".bubble, .reasoning div, .markdown")).to_have_text(["Question", "Why", "Second"])
    expect(page.locator(".outcome")).to_have_text("This reply is unfinished.")
    click(page, "Previous version")
    expect(page.locator(".markdown em")).to_have_text("First")


def test_a_newer_stored_format_is_left_untouched_and_the_chat_still_works(api, page):
    page.goto(f"{api.url}/health")
    page.evaluate(STORE, [3, VERSION_1])
    visit(page, api.url)
    expect(page.locator("#storage-problem")).to_contain_text("a newer version of luce stored them")
    expect(ask(page, "Hi")).to_contain_text("Hello.")
    assert page.evaluate(COUNT_MESSAGES) == 3


def test_a_reload_in_mid_stream_keeps_the_reply_so_far(api, page):
    api.engine.says("Endless " * 2000)
    api.engine.group, api.engine.pause = 8, 0.05
    visit(page, api.url)
    send(page, "Hello")
    expect(page.locator(".markdown")).to_contain_text("Endless " * 30)
    page.reload()
    expect(last_reply(page).locator(".markdown")).to_contain_text("Endless " * 5)


@pytest.mark.parametrize(
    ("opening", "piece", "bound"),
    [("", "Some words.\n\n", 4), ("```\n", "x = 123 + 45\n", 25)],
)
def test_the_text_sent_for_rendering_is_linear_in_the_length_of_the_reply(api, page, opening, piece, bound):
    """The view is fed piece by piece. With the pause between renders removed, only its budget can limit them."""
    visit(page, api.url)
    stream = """async ([opening, piece, count]) => {
      const { MarkdownView } = await import("./markdown.js");
      const [view, send, later] = [new MarkdownView(), fetch, setTimeout];
      let sent = 0, inFlight = 0;
      window.setTimeout = (callback, ms) => (ms < 1000 ? (inFlight--, callback()) : later(callback, ms));
      window.fetch = (path, options) => {
        if (path.startsWith("markdown")) [sent, inFlight] = [sent + options.body.length, inFlight + 1];
        return send(path, options);
      };
      document.querySelector("#thread").append(view.element);
      for (const text of [opening, ...Array(count).fill(piece)]) {
        view.append(text);
        do await new Promise((resolve) => later(resolve)); while (inFlight);
      }
      return [sent, view.element.textContent];
    }"""
    count = 80  # rendering the whole text for every piece would send 40 times its length
    sent, shown = page.evaluate(stream, [opening, piece, count])
    assert 1 <= sent / len(piece * count) < bound
    assert "".join(shown.split()) == "".join(piece.split()) * count


def test_a_reply_that_cannot_be_rendered_is_shown_as_text(api, page, monkeypatch):
    monkeypatch.setattr("luce.serve.status.rendering.MAX_TEXT_MIB", 0)
    api.engine.says("**Bold** <b>")
    visit(page, api.url)
    send(page, "Hello")
    expect(page.locator(".markdown")).to_contain_text("**Bold** <b>This reply is shown as plain text: the Markdown is")


def test_a_failed_reply_keeps_its_text_and_names_the_cause(api, page):
    api.engine.failure = EngineDown("the engine died")
    visit(page, api.url)
    reply = ask(page, "Hi")
    expect(reply.locator(".markdown, .outcome")).to_have_text(["Hello.", "The reply failed: the engine died."])
    api.engine.why_down = "it is restarting"
    expect(page.locator("#problem")).to_have_text("tiny is not ready: it is restarting.")
    click(page, "Regenerate")
    expect(page.locator(".outcome")).to_contain_text("it is restarting")
    page.context.set_offline(True)
    expect(page.locator("#state")).to_have_text("Offline")


def test_the_settings_reach_the_request(api, page):
    visit(page, api.url)
    click(page, "Settings")
    for label, value in {"System prompt": "Be brief.", "Temperature": "0", "Max tokens": "3"}.items():
        page.get_by_label(label).fill(value)
    click(page, "Save")
    visit(page, api.url)
    page.get_by_label("Message").press_sequentially("a")
    for key in ("Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    expect(last_reply(page)).to_contain_text("reached its max tokens")
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\na\nb<|im_end|>" in api.engine.prompts[0]
    assert (api.engine.requests[0].max_tokens, api.engine.requests[0].sampling.temperature) == (3, 0)


def test_the_status_follows_the_server(api, page, monkeypatch):
    monkeypatch.setattr(api.engine, "report", Report(pages_in_use=100, prefixes=CacheReport({"ram": 5 * 2**20}, 0, {})))
    api.engine.says("Endless " * 2000)
    api.engine.group, api.engine.pause = 8, 0.2
    visit(page, api.url)
    shown = {"build": "0a1b2c", "memory": "3.00 GiB", "prefixes": "ram5.0 MiB", "kv-chart": "6,400 tokens"}
    for element, text in (shown | {"memory-chart": "3.00 GiB"}).items():
        expect(page.locator(f"#{element}")).to_contain_text(text)
    send(page, "Hello")
    expect(page.locator("#speed-chart b")).to_have_text(re.compile(r"^[1-9]"))
    expect(page.locator("#requests")).to_have_text("1 / 0")
    points = page.locator("#speed-chart polyline").get_attribute("points").split()
    first, last = (float(point.split(",")[1]) for point in (points[0], points[-1]))
    assert last < first == 100  # the y axis points down


def test_the_picker_chooses_the_model_and_only_a_message_loads_it(browser):
    further = [("plain", scripted_config("deep")), ("plain", scripted_config("broken"))]
    with scripted_server(further=further) as api, watched_page(browser, api.url) as page:
        api.engines["deep"].says("From deep.")
        api.engines["broken"].load_error = "its file is damaged"
        visit(page, api.url)
        page.get_by_label("Model").select_option("deep")
        page.reload()
        expect(page.locator("#state")).to_have_text("Unloaded")
        expect(page.get_by_label("Think first")).to_be_hidden()
        expect(ask(page, "Hello").locator(".markdown, .statistics li")).to_contain_text(["From deep.", "deep"])
        expect(page.locator("#state")).to_have_text("Ready")
        page.get_by_label("Model").select_option("broken")
        click(page, "Regenerate")
        for selector in (".outcome", "#problem"):
            expect(page.locator(selector)).to_contain_text("its file is damaged")
        assert not api.engine.requests


def test_it_works_with_an_api_key(api, page, monkeypatch):
    def unlock(page, key):
        page.get_by_label("This server needs its API key").fill(key)
        click(page, "Unlock")

    monkeypatch.setattr(api.service.settings, "api_key", "sésame")
    api.engine.says("*Hello*")
    page.goto(api.url)
    unlock(page, "wrong")
    expect(page.get_by_text("That key is wrong.")).to_be_visible()
    unlock(page, " sésame ")
    expect(page.locator("#state")).to_have_text("Ready")
    expect(ask(page, "Hi").locator("em")).to_have_text("Hello")
    page.reload()
    expect(page.locator("#state")).to_have_text("Ready")
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator(".markdown")).to_contain_text("*Hello*This reply is shown as plain text")
    other.get_by_label("Remember it").check()
    unlock(other, "sésame")
    expect(other.locator(".markdown em")).to_have_text("Hello")
    assert other.evaluate("localStorage['luce.api_key']") == "sésame"
    click(other, "Settings")
    click(other, "Forget the API key")
    expect(other.locator("#state")).to_have_text("Locked")


def test_it_fits_a_phone_and_follows_the_reply_until_the_user_scrolls(api, browser):
    wide = "w" * 200
    api.engine.says(f"{wide}\n\n```\n{wide}\n```\n\n|{wide}|\n|-|\n\n" + "Line\n\n" * 3000)
    api.engine.group, api.engine.pause = 150, 0.2
    with watched_page(browser, api.url, **PHONE) as page:
        visit(page, api.url)
        send(page, wide)
        scroller = page.locator("#scroller")
        eventually(lambda: scroller.evaluate("node => node.scrollTop") > 1000)
        scroller.evaluate("node => node.scrollTo(0, 0)")
        click(page, "Stop")
        last_reply(page)
        expect(page.locator(".bubble")).to_be_in_viewport()
        click(page, "Scroll to the end")
        expect(page.locator(".statistics")).to_be_in_viewport()
        for selector in ("html", "#scroller", "main > header"):
            assert page.locator(selector).evaluate("node => node.scrollWidth") == 360
        click(page, "Status")
        expect(page.locator("#speed-chart")).to_be_in_viewport(ratio=1)
        click(page, "Close the status")
        click(page, "Conversations")
        page.locator("#conversations a").click()
        expect(page.locator("#history")).to_be_hidden()


# This pastes or drops files as the browser would. Each is a name and its base64.
TRANSFER = """(node, [type, files]) => {
  const data = new DataTransfer();
  const bytes = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  for (const [name, text] of files) data.items.add(new File([bytes(text)], name));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  node.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""


def transfer(page, event, files):
    encoded = [[name, base64.b64encode(data).decode()] for name, data in files.items()]
    page.locator("#prompt" if event == "paste" else "#scroller").evaluate(TRANSFER, [event, encoded])


def test_images_are_picked_pasted_and_dropped_and_stay_in_the_history(api, page):
    install(api, seeing_model("Qwen3.5-4B", api.config))
    visit(page, api.url)
    with page.expect_file_chooser() as chooser:
        click(page, "Attach images")
    chooser.value.set_files({"name": "<b>red.png", "mimeType": "image/png", "buffer": image_file(RED)})
    expect(attached := page.locator("#attachments img")).to_have_count(1)
    transfer(page, "paste", {"green.gif": image_file(GREEN, "GIF"), "white.png": image_file(WHITE)})
    expect(attached).to_have_count(3)
    click(page, "Remove white.png")
    transfer(page, "drop", {"notes.txt": b"Not an image", "blue.bmp": image_file(BLUE, "BMP")})
    expect(page.locator("#attachment-problem")).to_contain_text("notes.txt was not attached: it is not a PNG")
    click(page, "Send")
    expect(last_reply(page)).to_contain_text("Hello.")
    expect(attached).to_have_count(0)
    expect(page.locator("#conversations a")).to_have_text("<b>red.png")
    page.reload()
    expect(page.get_by_alt_text("blue.bmp")).to_have_js_property("naturalWidth", 64)
    click(page, "Edit")
    page.get_by_label("Edited message").fill("Which colours?")
    click(page, "Resend")
    last_reply(page)
    ask(page, "And then?")
    assert list(map(colours, api.engine.requests)) == [[RED, GREEN, BLUE]] * 3
    assert "<|vision_end|>Which colours?" in api.engine.prompts[2]


def test_a_model_that_reads_only_text_takes_no_attachment(api, page):
    visit(page, api.url)
    transfer(page, "drop", {"red.png": image_file()})
    expect(page.locator("#attachment-problem")).to_have_text("This model takes no images.")
    expect(page.locator("#attach")).to_be_hidden()
    expect(page.locator("#attachments img")).to_have_count(0)
