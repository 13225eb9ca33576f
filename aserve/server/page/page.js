"use strict";
// Whatever a model or a user wrote enters the page through textContent or append, never as HTML.

const $ = (id) => document.getElementById(id);
const rates = Array(60).fill(0);
let messages = [];
let replying = null; // the AbortController of the reply under way
let previous = null; // the last status, and when it came

function add(parent, tag, className = "", text = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent: text });
  return parent.appendChild(element);
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers });
  $("login").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read; !(read = await reader.read()).done; ) {
    const events = (unread + read.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
  throw new Error("The connection ended before the reply did.");
}

async function reply(question) {
  const chat = $("chat");
  const history = messages; // "New chat" replaces the list, and this reply stays with the old one
  add(chat, "div", "turn user", question);
  const turn = add(chat, "div", "turn assistant");
  const [reasoning, answer] = [add(turn, "div", "reasoning"), add(turn, "div", "answer")];
  const note = add(turn, "small");
  chat.scrollTop = chat.scrollHeight;
  const asked = { role: "user", content: question };
  const request = { messages: [...history, asked], stream: true, stream_options: { include_usage: true } };
  const began = performance.now();
  replying = new AbortController();
  $("send").textContent = "Stop";
  try {
    const options = { method: "POST", body: JSON.stringify(request), signal: replying.signal };
    for await (const chunk of chunks(await call("v1/chat/completions", options))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const following = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
      const delta = chunk.choices[0]?.delta ?? {};
      if (delta.reasoning) reasoning.append(delta.reasoning);
      if (delta.content) answer.append(delta.content);
      if (chunk.usage) {
        const seconds = (performance.now() - began) / 1000;
        note.textContent = `${chunk.usage.completion_tokens} tokens in ${seconds.toFixed(1)} s`;
      }
      if (following) chat.scrollTop = chat.scrollHeight;
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    Object.assign(note, { textContent: stopped ? "Stopped" : error.message, className: stopped ? "" : "fault" });
  }
  if (answer.textContent) history.push(asked, { role: "assistant", content: answer.textContent });
  replying = null;
  $("send").textContent = "Send";
}

function show(status) {
  const now = performance.now() / 1000;
  const before = previous ?? { status, at: now - 1 };
  const perSecond = (value, earlier) => Math.max(0, value - (earlier ?? value)) / (now - before.at);
  previous = { status, at: now };

  rates.push(perSecond(status.generated_tokens, before.status.generated_tokens));
  rates.shift();
  const peak = Math.max(1, ...rates);
  $("history").setAttribute("points", rates.map((rate, x) => `${x},${20 - (20 * rate) / peak}`).join(" "));
  $("rate").textContent = Math.round(rates.at(-1)).toLocaleString();
  for (const name of ["model", "state", "running", "waiting", "restarts"]) $(name).textContent = status[name];
  $("state").className = status.state;

  const used = status.cache_tokens - status.free_cache_tokens;
  const hits = Math.round((100 * status.cached_tokens) / (status.prompt_tokens || 1));
  $("cache").value = used / (status.cache_tokens || 1);
  $("cache-note").textContent =
    `${used.toLocaleString()} of ${status.cache_tokens.toLocaleString()} tokens in use, ${hits}% of prompts reused`;

  $("ranks").replaceChildren();
  for (const rank of status.ranks) {
    const busy = Math.min(1, perSecond(rank.busy_seconds, before.status.ranks[rank.rank]?.busy_seconds));
    const box = add($("ranks"), "div", "rank");
    add(box, "div", "", `Rank ${rank.rank}: layers ${rank.layers[0]} to ${rank.layers[1] - 1}`);
    add(box, "progress").value = busy;
    add(box, "small", "", `${Math.round(100 * busy)}% busy, ${rank.path.device} on ${rank.host}, pid ${rank.pid}`);
  }
}

async function watch() {
  try {
    show(await (await call("status")).json());
  } catch {
    Object.assign($("state"), { textContent: $("login").hidden ? "unreachable" : "locked", className: "" });
  }
  setTimeout(watch, 1000);
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (replying) return replying.abort();
  const question = $("message").value.trim();
  $("message").value = "";
  if (question) reply(question);
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) $("ask").requestSubmit();
};
$("clear").onclick = () => {
  replying?.abort();
  messages = [];
  $("chat").replaceChildren();
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
};
watch();
