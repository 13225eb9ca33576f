"""The page, in Chromium."""

import asyncio
import base64
import io
from shutil import which

import pytest
from PIL import Image

from tests.llm.scripted import until

playwright = pytest.importorskip("playwright.async_api")
expect = playwright.expect
pytestmark = pytest.mark.skipif(not which("chromium"), reason="needs chromium")
PHONE = dict(viewport={"width": 360, "height": 640}, is_mobile=True, has_touch=True)
CODE = "if a < b:\n    print('<b>')"
MARKDOWN = f"""# Title
1. **one** and `two`
   - inner

2. 2 * 3 * 4 in snake_case_name
```python
{CODE}
```
| a | b |
|---|---|
| 1 | 2 |

<img src=x onerror="document.title='run'"> [bad](javascript:x) [good](https://example.com/)"""


@pytest.fixture
async def visit():
    """`await visit(server)` is its page. No test may leave an uncaught error on one."""
    errors = []
    async with playwright.async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=which("chromium"))

        async def visit(server, **device):
            page = await browser.new_page(permissions=["clipboard-read"], **device)
            page.on("pageerror", errors.append)
            expect.set_options(timeout=30_000)
            await page.goto(f"http://127.0.0.1:{server.port}/")
            return page

        yield visit
        await browser.close()
    assert not errors


async def send(page, text):
    await page.fill("#message", text)
    await page.press("#message", "Enter")


async def finished(page, replies):
    await expect(page.locator(".assistant small", has_text="tokens in")).to_have_count(replies)
    await expect(page.locator("#send")).to_have_text("Send")


async def test_a_chat_is_sent_once_and_as_typed_rendered_safely_and_kept(start, visit):
    server = await start()
    server.ranks.say(MARKDOWN)
    page = await visit(server)
    await page.fill("#message", "    x = 1\n    y = 2")
    server.ranks.paused = True
    await page.dblclick("#send")
    await until(lambda: server.ranks.submits)
    server.ranks.paused = False
    await finished(page, 1)
    assert len(server.ranks.submits) == 1 and "\n    x = 1\n    y = 2" in server.ranks.last_prompt()
    await page.fill("#message", "A draft")
    await page.reload()
    await expect(page.locator("#message")).to_have_value("A draft")
    for selector, texts in {
        "h3": ["Title"],
        "ol > li > p": ["one and two", "2 * 3 * 4 in snake_case_name"],
        "ol ul li": ["inner"],
        "strong, em": ["one"],
        "td": ["1", "2"],
        "a": ["good"],
        "img, b": [],
    }.items():
        assert await page.locator(".answer").locator(selector).all_inner_texts() == texts
    await page.get_by_role("button", name="Copy").click()
    assert await page.evaluate("navigator.clipboard.readText()") == CODE
    server.ranks.say("Yes")
    await page.press("#message", "Enter")
    await finished(page, 2)
    assert MARKDOWN in server.ranks.last_prompt()
    await page.focus("#clear")
    await page.keyboard.press("Enter")
    await expect(page.locator("#message")).to_be_focused()
    await page.reload()
    await expect(page.locator(".turn")).to_have_count(0)


async def test_on_a_phone_keys_and_failures_are_in_view_and_lose_no_text(start, visit):
    server = await start(api_key="a-key", window=64)
    page = await visit(server, **PHONE)
    for key in "wrong", "a\u2013key":
        await page.fill("#key", key)
        await page.press("#key", "Enter")
        await page.reload()
        await expect(page.get_by_text("That key was not accepted")).to_be_in_viewport()
    await expect(page.get_by_role("button", name="Use key")).to_be_in_viewport(ratio=1)
    for button in await page.locator("button:visible").all():
        assert (await button.bounding_box())["height"] >= 44
    await page.fill("#key", "a-key")
    await page.press("#key", "Enter")
    await expect(page.locator("#message")).to_be_focused()

    async def refused(text, words):
        await send(page, text)
        await expect(page.locator("#problem")).to_contain_text(words)
        await expect(page.locator("#problem")).to_be_in_viewport(ratio=1)
        await expect(page.locator("#message")).to_have_value(text)

    await refused("long " * 40, "Shorten it")
    await page.context.set_offline(True)
    await refused("Hi", "cannot be reached")
    await page.context.set_offline(False)
    server.ranks.say("more " * 40)
    await page.get_by_role("button", name="Retry").click()
    await expect(page.locator(".assistant")).to_contain_text("This reply was cut")
    await refused("Hi", "This chat has no room")
    await page.locator("#problem").get_by_text("Start a new chat").click()
    await expect(page.locator(".turn")).to_have_count(0)
    await expect(page.locator("#message")).to_have_value("Hi")


async def test_the_panel_shows_the_true_state(server, visit):
    page = await visit(server)
    state, ranks = page.locator("#state"), page.locator("#ranks")
    await expect(state).to_have_text("ready")
    server.ranks.paused = True
    await send(page, "Hi")
    await until(lambda: server.engine.open)
    server.ranks.current.busy_seconds[0] += 100  # by a heartbeat, with no step finished
    await expect(ranks).to_contain_text("100% busy")
    server.ranks.may_start.clear()
    server.ranks.current.kill()
    await expect(state).to_have_text("restarting")
    await expect(page.locator("#cache-note")).to_be_empty()
    server.ranks.may_start.set()
    await until(lambda: server.engine.state == "ready")
    await page.route("**/status", lambda route: None)  # which never answers
    await expect(state).to_have_text("not responding")
    await expect(ranks).to_be_empty()
    await page.unroute_all(behavior="ignoreErrors")
    server.stopping.set_result(None)
    await expect(state).to_have_text("draining")
    await page.click("#send")  # Stop
    await asyncio.wait_for(server.task, 30)
    await expect(state).to_have_text("unreachable")
    await expect(page.locator("#running")).to_have_text("\u2013")


async def test_pasted_and_dropped_images_are_sent_and_kept_if_refused(server, visit, monkeypatch):
    status = server.engine.status
    monkeypatch.setattr(server.engine, "status", lambda: status() | {"takes_images": True})
    page = await visit(server)
    await expect(page.locator("#state")).to_have_text("ready")
    Image.new("RGB", (4, 4)).save(png := io.BytesIO(), "PNG")
    paste_and_drop = """bytes => {
        const files = new DataTransfer();
        files.items.add(new File([new Uint8Array(bytes)], "a.png", {type: "image/png"}));
        document.dispatchEvent(new ClipboardEvent("paste", {clipboardData: files}));
        document.dispatchEvent(new DragEvent("drop", {dataTransfer: files}));
    }"""
    await page.evaluate(paste_and_drop, [*png.getvalue()])
    await expect(page.locator("#attached img[src]")).to_have_count(2)
    async with page.expect_request("**/completions") as sent:
        await send(page, "What is it?")
    assert (await sent.value).post_data.count(base64.b64encode(png.getvalue()).decode()) == 2
    await expect(page.locator("#problem")).to_contain_text("image")
    await expect(page.locator("#attached img[src]")).to_have_count(2)
