// The chat. Whatever a model or a user wrote enters the page as text, never as HTML.

import { add, renderMarkdown } from "./markdown.js";
import { status } from "./panel.js";
import { $, call, chunks } from "./server.js";

const DOUBLE_TAP_MS = 500;
// Each is a question, its images as data: URLs, and the reply's reasoning, answer and note.
let turns = JSON.parse(sessionStorage.getItem("turns") ?? "[]");
let replying = null; // the AbortController of the reply under way
let pressedAt = -Infinity;

function addButton(parent, text, onclick) {
  return Object.assign(add(parent, "button", "", text), { type: "button", onclick });
}

function report(message, action, onclick) {
  $("problem").replaceChildren();
  if (message) add($("problem"), "span", "fault", message);
  if (action) addButton($("problem"), action, onclick);
}

function addThumbnail(alt) {
  const button = addButton($("attached"), "", () => (button.remove(), $("message").focus()));
  button.title = "Remove";
  return Object.assign(add(button, "img"), { alt });
}

function attach(files) {
  report("");
  for (const file of files) {
    if (!status?.takes_images) return report("This model takes no images.");
    if (!/^image\/(png|jpeg|webp|gif)$/.test(file.type)) {
      report(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
      continue;
    }
    const image = addThumbnail(file.name);
    Object.assign(new FileReader(), { onload: (event) => (image.src = event.target.result) }).readAsDataURL(file);
  }
}

// Adds a turn to the chat, and returns the function that brings its reply up to date.
function showTurn(turn) {
  const chat = $("chat");
  const images = turn.images.map((src) => Object.assign(new Image(), { src, alt: "An image that was sent" }));
  add(chat, "div", "turn user", turn.question).prepend(...images);
  const box = add(chat, "div", "turn assistant");
  const [reasoning, answer, note] = [add(box, "div", "reasoning"), add(box, "div", "answer"), add(box, "small")];
  const draw = () => {
    const following = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
    reasoning.textContent = turn.reasoning;
    renderMarkdown(answer, turn.answer);
    Object.assign(note, { textContent: turn.note, className: turn.cut ? "fault" : "" });
    if (turn.full) addButton(note, "Start a new chat", newChat);
    if (following) chat.scrollTop = chat.scrollHeight;
  };
  draw();
  chat.scrollTop = chat.scrollHeight;
  return draw;
}

function showChat() {
  $("chat").replaceChildren();
  turns.forEach(showTurn);
}

function messagesOf({ question, images, answer }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = parts.length ? [...parts, { type: "text", text: question }] : question;
  return [{ role: "user", content }, ...(answer ? [{ role: "assistant", content: answer }] : [])];
}

// Fills in the turn's reply, which is drawn once a frame at most.
async function stream(turn, draw, signal) {
  const messages = turns.filter((each) => each.answer || each === turn).flatMap(messagesOf);
  const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } });
  const began = performance.now();
  let frame = 0;
  for await (const { choices, usage } of chunks(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    turn.reasoning += choices[0]?.delta.reasoning ?? "";
    turn.answer += choices[0]?.delta.content ?? "";
    turn.cut ||= choices[0]?.finish_reason === "length";
    if (usage) {
      turn.full = turn.cut && !(usage.total_tokens < status?.max_model_len);
      turn.note = `${usage.completion_tokens} tokens in ${((performance.now() - began) / 1000).toFixed(1)} s`;
      const reason = turn.full ? "the chat has filled the model's context" : "it reached the server's limit";
      if (turn.cut) turn.note += `. This reply was cut: ${reason}.`;
    }
    frame ||= requestAnimationFrame(() => ((frame = 0), draw()));
  }
}

async function ask(question, images) {
  const turn = { question, images, reasoning: "", answer: "", note: "", cut: false, full: false };
  turns.push(turn);
  report("");
  const draw = showTurn(turn);
  replying = new AbortController();
  $("send").textContent = "Stop";
  $("chat").ariaBusy = "true";
  try {
    await stream(turn, draw, replying.signal);
  } catch (error) {
    if (turns.includes(turn)) interrupt(turn, error); // unless New chat has dropped it
  }
  draw();
  replying = null;
  $("send").textContent = "Send";
  $("chat").ariaBusy = "false";
}

// A question that got no reply at all goes back into the box.
function interrupt(turn, error) {
  const stopped = error.name === "AbortError";
  let retry = () => $("ask").requestSubmit();
  if (turn.answer || turn.reasoning) {
    Object.assign(turn, { note: stopped ? "Stopped" : "This reply was cut by a failure.", cut: !stopped });
    retry = () => (turns.pop(), showChat(), ask(turn.question, turn.images));
  } else {
    turns.pop();
    showChat();
    $("message").value = [turn.question, $("message").value].filter(Boolean).join("\n");
    for (const src of turn.images) addThumbnail("An image to send").src = src;
  }
  if (stopped) return;
  if (error.code !== "context_length_exceeded") {
    // fetch reports every failure of the network as a TypeError.
    const message = error instanceof TypeError ? "The server cannot be reached." : error.message;
    report(message, "Retry", () => (retry(), $("message").focus()));
  } else if (turns.some((each) => each.answer)) {
    report("This chat has no room for your message.", "Start a new chat", newChat);
  } else {
    report(error.message);
  }
}

function newChat() {
  turns = [];
  replying?.abort();
  showChat();
  report("");
  $("message").focus();
}

$("clear").onclick = newChat;
$("send").onclick = (event) => {
  // The second half of a double click or tap would stop what the first half sent.
  if (event.detail > 1 || event.timeStamp - pressedAt < DOUBLE_TAP_MS) event.preventDefault();
  pressedAt = event.timeStamp;
};
$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (replying) return replying.abort();
  const question = $("message").value;
  const images = [...$("attached").querySelectorAll("img")].map((image) => image.src);
  if (images.includes("") || !(question.trim() || images.length)) return; // "" is a file still being read
  $("message").value = "";
  $("attached").replaceChildren();
  ask(question, images);
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) $("ask").requestSubmit();
};
document.onpaste = (event) => {
  // Text that is copied from a spreadsheet comes with a picture of itself.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  attach(event.clipboardData.files);
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
};
window.onpagehide = () => {
  if (replying) {
    replying.abort();
    turns = [...turns.slice(0, -1), { ...turns.at(-1) }]; // a copy, which the abort then leaves alone
    interrupt(turns.at(-1), { name: "AbortError" });
  }
  sessionStorage.setItem("draft", $("message").value);
  try {
    sessionStorage.setItem("turns", JSON.stringify(turns));
  } catch {
    // The browser keeps about 5 MB, which images soon fill.
    const lighten = (turn) => ({ ...turn, images: [], note: `${turn.note} (Its images were too large to keep.)` });
    sessionStorage.setItem("turns", JSON.stringify(turns.map((turn) => (turn.images.length ? lighten(turn) : turn))));
  }
};
$("message").value = sessionStorage.getItem("draft") ?? "";
showChat();
