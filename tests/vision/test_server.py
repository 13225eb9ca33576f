"""Images through a real server and the official clients. URLs lead only to the test's own host."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import anthropic
import openai
import psutil
import pytest

from aserve.core.errors import RequestError
from aserve.llm import image_fetch
from tests.cli.processes import serving
from tests.vision.checkpoints import asking, claiming, picture, saved
from tests.vision.oracle import Oracle

PNG = saved(picture(1), "PNG")
SAMPLING = dict(model="any", temperature=0, extra_body=dict(ignore_eos=True))


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def ask(server, *parts, **fields):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]
    return server.openai.chat.completions.create(
        messages=messages, max_tokens=8, **SAMPLING | fields
    )


@pytest.fixture(scope="module")
def host():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            route, _, target = self.path[1:].partition("?")
            self.send_response({"to": 302, "loop": 307, "absent": 404}.get(route, 200))
            self.send_header("Location", target or self.path)
            self.end_headers()
            try:
                while route in ("endless", "slow"):
                    self.wfile.write(bytes(1 << 20 if route == "endless" else 1))
                    time.sleep(0.001)
                self.wfile.write(PNG)
            except OSError:
                pass

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        port = server.server_port
        yield SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}", asked=asked)
        server.shutdown()


@pytest.fixture(scope="module")
def server(seeing, host):
    flags = "--device", "cpu", "--limit-mm-per-prompt", '{"image": 30}'
    allowed = "--allowed-media-domains", "unused.invalid", f"127.0.0.1:{host.port}"
    with serving(seeing("idefics3"), *flags, *allowed) as server:
        client = dict(api_key="-", max_retries=0)
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", **client)
        server.anthropic = anthropic.Anthropic(base_url=server.url, **client)
        with server.openai, server.anthropic:
            yield server


def test_every_api_gives_transformers_reply_and_the_image_is_encoded_once(server, seeing):
    def encoded():
        return server.openai.get(f"{server.url}/status", cast_to=object)["encoded_images"]

    before, data = encoded(), saved(picture(7), "PNG")
    extra = dict(extra_body=dict(ignore_eos=True, return_token_ids=True), logprobs=True)
    chat = ask(server, image_part(data_url(data)), **extra)
    (choice,), count = chat.choices, chat.usage.prompt_tokens
    logprobs = [each.logprob for each in choice.logprobs.content]
    reply = SimpleNamespace(token_ids=choice.token_ids, logprobs=logprobs, usage=chat.usage)
    Oracle(seeing("idefics3")).check_greedy(asking(picture(7), "What?"), reply, 262)

    parts = [
        {"type": "input_image", "image_url": data_url(data)},
        {"type": "input_text", "text": "What?"},
    ]
    create = server.openai.responses.create
    response = create(input=[{"role": "user", "content": parts}], max_output_tokens=8, **SAMPLING)
    assert (response.output_text, response.usage.input_tokens) == (choice.message.content, count)
    later = create(input="And?", previous_response_id=response.id, max_output_tokens=1, **SAMPLING)
    assert later.usage.input_tokens_details.cached_tokens > count - 16

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    block = {"type": "image", "source": source}
    messages = [{"role": "user", "content": [block, {"type": "text", "text": "What?"}]}]
    greedy = dict(model="any", max_tokens=8, extra_body=dict(ignore_eos=True, temperature=0))
    message = server.anthropic.messages.create(messages=messages, **greedy)
    assert message.content[0].text == choice.message.content
    assert (
        server.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens == count
    )

    def after_a_call(*result):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        answer = {"type": "tool_result", "tool_use_id": "a", "content": [*result]}
        turns = [("user", "Look."), ("assistant", [call]), ("user", [answer])]
        messages = [{"role": role, "content": content} for role, content in turns]
        usage = server.anthropic.messages.create(messages=messages, **greedy).usage
        return usage.input_tokens + usage.cache_read_input_tokens

    assert after_a_call(block) - after_a_call() == count - ask(server).usage.prompt_tokens
    assert encoded() == before + 1


def test_a_calls_output_a_url_source_and_tokenize_take_an_image_too(server, host):
    def after_a_call(*output):
        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        answer = {"type": "function_call_output", "call_id": "a", "output": [*output]}
        items = [{"role": "user", "content": "Look."}, call, answer]
        response = server.openai.responses.create(input=items, max_output_tokens=1, **SAMPLING)
        return response.usage.input_tokens

    def by_messages(*blocks):
        messages = [{"role": "user", "content": [*blocks, {"type": "text", "text": "What?"}]}]
        return server.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens

    url, part = f"{host.url}/image", image_part(data_url(PNG))
    count = ask(server, part).usage.prompt_tokens
    added = after_a_call({"type": "input_image", "image_url": url}) - after_a_call()
    assert added == count - ask(server).usage.prompt_tokens
    assert by_messages({"type": "image", "source": {"type": "url", "url": url}}) == count
    body = {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]}
    assert server.openai.post(f"{server.url}/tokenize", body=body, cast_to=object)["count"] == count
    for source, why in [
        ({"type": "file", "file_id": "a"}, "base64 or url"),
        ({"type": "url", "url": "file:///a.png"}, "Image 1 .* must be an http"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=why):
            by_messages({"type": "image", "source": source})
    for refused, why in [
        ({"type": "input_image", "file_id": "a"}, "Files and uploads"),
        ({"type": "input_audio", "input_audio": {}}, "input_audio"),
    ]:
        with pytest.raises(openai.BadRequestError, match=why):
            server.openai.responses.create(input=[{"role": "user", "content": [refused]}], model="")


def test_bad_input_is_a_400_that_names_the_image(server, tmp_path):
    (path := tmp_path / "secret.png").write_bytes(PNG)
    good = image_part(data_url(PNG))
    for part, why in [
        (image_part(data_url(PNG[:900])), "Image 2 of the request is cut off or corrupt"),
        (image_part(data_url(claiming(90_000, 90_000))), "Image 2 .* 90000 x 90000"),
        (image_part("data:image/png;base64,A"), "Image 2 .* not valid base64"),
        (image_part("data:image/svg+xml,<svg/>"), "Image 2 .* or begin like"),
        (image_part(base64.b64encode(PNG).decode()), "Image 2 .* must be an http"),
        (image_part(str(path)), "Image 2 .* must be an http"),
        (image_part(path.as_uri()), "Image 2 .* must be an http"),
        ({"type": "image", "image": str(path), "path": str(path)}, "Image 2 .* has no image_url"),
        ({"type": "input_audio", "input_audio": {}}, "input_audio.* only text and images"),
        ({"type": "video_url", "video_url": {}}, "video_url.* only text and images"),
    ]:
        with pytest.raises(openai.BadRequestError, match=why):
            ask(server, good, part)
    with pytest.raises(
        openai.BadRequestError, match="31 images, and limit_mm_per_prompt allows 30"
    ):
        ask(server, *[good] * 31)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024"):
        ask(server, *[good] * 30)
    with pytest.raises(openai.BadRequestError, match="cannot be cut"):
        ask(server, good, extra_body=dict(truncate_prompt_tokens=9))
    assert ask(server, {"type": "text", "text": "An <image> tag."}, good).choices


def test_urls_are_fetched_only_from_allowed_hosts(server, host, tmp_path):
    (path := tmp_path / "secret.png").write_bytes(PNG)
    wanted = ask(server, image_part(data_url(PNG))).choices[0].message.content
    for url in f"{host.url}/image", f"{host.url}/to?/to?{host.url}/image":
        assert ask(server, image_part(url)).choices[0].message.content == wanted
    other = f"localhost:{host.port}/forbidden"  # the same server, under a name that is not allowed
    for url, why in [
        (f"http://{other}", "localhost.* is not in allowed_media_domains"),
        (f"http://127.0.0.1:{host.port}@{other}", "not in allowed_media_domains"),
        (f"{host.url}/to?http://{other}", "not in allowed_media_domains"),
        (f"{host.url}/to?//{other}", "not in allowed_media_domains"),
        (f"{host.url}/to?{path.as_uri()}", "neither http nor https"),
        (f"{host.url}/loop", "redirects more than 5 times"),
        (f"{host.url}/absent", "answers 404"),
        (f"{host.url}/endless", "larger than the limit of 20 MiB"),
    ]:
        with pytest.raises(openai.BadRequestError, match=f"Image 1 .* cannot be fetched: .*{why}"):
            ask(server, image_part(url))
    assert "/forbidden" not in host.asked


def test_no_host_is_allowed_by_default_and_a_slow_one_meets_the_deadline(host, monkeypatch):
    for allowed in [], ["127.0.0.1:1"]:
        with pytest.raises(RequestError, match="not in allowed_media_domains"):
            image_fetch.fetch_all({0: f"{host.url}/forbidden"}, allowed)
    assert "/forbidden" not in host.asked
    monkeypatch.setattr(image_fetch, "FETCH_SECONDS", 0.2)
    with pytest.raises(RequestError, match=r"Image 3 .* did not arrive within 0\.2 s"):
        image_fetch.fetch_all({2: f"{host.url}/slow"}, ["127.0.0.1"])


def test_the_frontend_has_no_torch_and_outlives_the_forks_that_decode(server):
    frontend = psutil.Process(server.pid)
    assert ask(server, image_part(data_url(saved(picture(8), "PNG")))).choices
    assert not [each for each in frontend.memory_maps() if "libtorch" in each.path]
    (helper,) = [each for each in frontend.children() if "aserve.vision.worker" in each.cmdline()]
    forks = helper.children()
    assert forks
    for fork in forks:
        fork.kill()
    large = saved(picture(9, 1500, 1000), "PNG", compress_level=0)  # a body of several megabytes
    assert ask(server, image_part(data_url(large))).choices


def test_mmmu_scores_the_server(server, tmp_path):
    from tests.bench.test_mmmu import write_subject
    from tests.cli.processes import run

    write_subject(tmp_path, "Art")
    flags = "--data", tmp_path, "--max-tokens", 2, "--json", "-"
    result = run("eval", "mmmu", server.url, *flags)
    assert json.loads(result.stdout)["questions"] == 3, result.stderr
