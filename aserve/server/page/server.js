// Requests to the server, and the form that asks for its key.

export const $ = (id) => document.getElementById(id);

// Throws an error whose message is fit to show, and whose `code` is the API's.
export async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  // A header takes bytes, and fetch refuses a character past Latin-1.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${bytes}` } : {} });
  if (key === sessionStorage.getItem("key")) askForKey(response.status === 401, key);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({})); // a proxy may answer in HTML
  const message = response.status === 401 ? "Enter the API key first." : error?.message;
  throw Object.assign(new Error(message ?? `The server answered ${response.status}.`), { code: error?.code });
}

function askForKey(refused, key) {
  $("key-problem").textContent = refused && key ? "That key was not accepted." : "";
  if ($("login").hidden !== refused) return;
  $("login").hidden = !refused;
  $(refused ? "key" : "message").focus();
}

export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read; !(read = await reader.read()).done; ) {
    const events = (unread + read.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the reply did.");
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  $("key-problem").textContent = "";
};
