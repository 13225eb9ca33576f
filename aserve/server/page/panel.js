// The server's state and figures, from /status. No figure outlives the answer that gave it.

import { add } from "./markdown.js";
import { $, call } from "./server.js";

const PATIENCE_MS = 4000;
const rates = Array(60).fill(0);
let polls = []; // the last few, oldest first. Ranks report twice a second, so one poll is too coarse
export let status = null; // the last that came

function show(latest) {
  polls = [...polls.slice(-3), { ...latest, at: performance.now() / 1000 }];
  const perSecond = (read, since) => {
    const now = polls.at(-1);
    return Math.max(0, read(now) - (read(since) ?? read(now))) / (now.at - since.at || 1);
  };
  plot(perSecond((poll) => poll.generated_tokens, polls.at(-2) ?? polls[0]));
  $("rate").textContent = Math.round(rates.at(-1)).toLocaleString();
  for (const name of ["model", "running", "waiting", "restarts"]) $(name).textContent = latest[name];
  if (!["ready", "draining"].includes(latest.state)) return; // there is no cache, and no rank at work

  const used = latest.cache_tokens - latest.free_cache_tokens;
  const hits = Math.round((100 * latest.cached_tokens) / (latest.prompt_tokens || 1));
  $("cache").value = used / (latest.cache_tokens || 1);
  $("cache-note").textContent =
    `${used.toLocaleString()} of ${latest.cache_tokens.toLocaleString()} tokens in use, ${hits}% of prompts reused`;
  for (const rank of latest.ranks) {
    const box = add($("ranks"), "div", "rank");
    add(box, "div", "", `Rank ${rank.rank}: layers ${rank.layers[0]} to ${rank.layers[1] - 1}`);
    const { state } = latest.groups[rank.group];
    if (state !== "ready") {
      add(box, "small", "fault", state);
      continue;
    }
    const busy = Math.min(1, perSecond((poll) => poll.ranks[rank.rank]?.busy_seconds, polls[0]));
    Object.assign(add(box, "progress"), { value: busy, ariaLabel: "Busy" });
    add(box, "small", "", `${Math.round(100 * busy)}% busy, ${rank.path.device} on ${rank.host}, pid ${rank.pid}`);
  }
}

function plot(rate) {
  rates.push(rate);
  rates.shift();
  const peak = Math.max(1, ...rates);
  $("history").setAttribute("points", rates.map((each, x) => `${x},${20 - (20 * each) / peak}`).join(" "));
}

function clear(state) {
  Object.assign($("state"), { textContent: state, className: state === "ready" ? state : "" });
  for (const name of ["rate", "running", "waiting", "restarts"]) $(name).textContent = "\u2013";
  for (const name of ["cache-note", "ranks"]) $(name).replaceChildren();
  $("cache").value = 0;
}

async function watch() {
  try {
    status = await (await call("status", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
    clear(status.state);
    show(status);
  } catch (error) {
    const locked = error.code === "invalid_api_key";
    clear(locked ? "locked" : error.name === "TimeoutError" ? "not responding" : "unreachable");
    polls = [];
    plot(0);
  }
  setTimeout(watch, 1000);
}

watch();
