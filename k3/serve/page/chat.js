// All that a model or a user wrote enters the page as text, never as markup.
const $ = (id) => document.getElementById(id);
const FIELDS = ["text", "effort", "temperature", "key", "system", "tools"];
const KEPT_DAYS = 7;

let messages = [];
let notes = {}; // Under a reply, by its place in `messages`.
let results = {}; // Typed for a call, by its id.
let attached = [];
let sending = { text: "", images: [] }; // It goes back into the form unless a reply comes.
let running = null;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function complain(message) {
  Object.assign($("error"), { textContent: message, hidden: !message });
}

// What survives a reload. Text goes to sessionStorage, which writes at once and ends with the tab.
// Images are too large for that, so they and the conversation go to IndexedDB.

const VERSION = 1;
let database, tab;

function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

const chats = () => database.transaction("chats", "readwrite").objectStore("chats");
const withUnsent = (text) => [sending.text, text].filter(Boolean).join("\n");

function unsaved(error) {
  complain(`This browser cannot store the chat, so a reload would lose it (${error.message}).`);
}

function saveTyped() {
  const fields = Object.fromEntries(FIELDS.map((id) => [id, $(id).value]));
  try {
    sessionStorage[`typed ${VERSION}`] = JSON.stringify({ ...fields, text: withUnsent(fields.text), results });
  } catch (error) {
    unsaved(error);
  }
}

async function save() {
  const chat = { messages, notes, attached: [...sending.images, ...attached], saved: Date.now() };
  if (database) await settled(chats().put(chat, tab)).catch(unsaved);
  saveTyped();
}

async function restore() {
  const typed = JSON.parse(sessionStorage[`typed ${VERSION}`] ?? "{}");
  for (const id of FIELDS) if (id in typed) $(id).value = typed[id];
  results = typed.results ?? {};
  tab = sessionStorage.tab ??= crypto.getRandomValues(new Uint32Array(2)).join("-");
  const opening = indexedDB.open("k3", VERSION);
  opening.onupgradeneeded = () => opening.result.createObjectStore("chats").createIndex("saved", "saved");
  database = await settled(opening);
  ({ messages, notes, attached } = (await settled(chats().get(tab))) ?? { messages, notes, attached });
  messages.forEach(show);
  showAttached();
  const old = IDBKeyRange.upperBound(Date.now() - KEPT_DAYS * 86_400_000);
  for (const key of await settled(chats().index("saved").getAllKeys(old))) if (key !== tab) chats().delete(key);
}

// The server.

const GONE = "The server cannot be reached. Check that it is running, and send again.";
const BROKEN = "The connection ended before the reply did. Send again.";
const FAILURES = {
  413: "The message is too large for the server. Remove an image, or start a new chat.",
  429: "The server is busy. Wait a moment, and send again.",
  502: "The server is not answering behind its proxy. It may be restarting; send again in a moment.",
  503: "The server is not ready. Send again in a moment.",
  504: "The server took too long to answer its proxy. Send again.",
};

async function api(path, options = {}) {
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("The API key has a character that no key can have.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`v1/${path}`, { headers, ...options }).catch(() => {
    throw new Error(GONE);
  });
  if (response.ok) return response;
  if (response.status === 401) $("settings").open = true;
  const said = (await response.json().catch(() => null))?.error?.message;
  throw new Error(FAILURES[response.status] ?? said ?? `The server answered with the error ${response.status}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read().catch(() => ({ done: true }))).done; ) {
    const whole = (rest + read.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error(BROKEN);
}

function body(news) {
  let tools;
  try {
    tools = JSON.parse($("tools").value.trim() || "[]");
  } catch (error) {
    $("settings").open = true;
    throw new Error(`The tools are not JSON: ${error.message}`);
  }
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  return JSON.stringify({
    messages: [...system, ...messages, ...news],
    tools,
    reasoning_effort: $("effort").value || null,
    temperature: Number($("temperature").value),
    stream: true,
    stream_options: { include_usage: true },
  });
}

// The conversation.

function show(message, place) {
  if (message.role === "tool") return null; // The card of its call holds it.
  const mine = message.role === "user";
  const article = add($("log"), "article", { className: message.role, ariaLabel: mine ? "You" : "Assistant" });
  if (mine) {
    for (const part of message.content) {
      if (part.image_url) add(article, "img", { src: part.image_url.url, alt: "Your image" });
      else add(article, "p", { textContent: part.text });
    }
  } else {
    const thinking = add(article, "details", { className: "thinking", open: true });
    add(thinking, "summary", { textContent: "Thinking" });
    add(thinking, "p");
    add(article, "p", { className: "answer" });
    showWritten(article, message);
    if (place in notes) showEnd(article, message, place);
  }
  article.scrollIntoView(false);
  return article;
}

function showWritten(article, message) {
  article.querySelector(".thinking").hidden = !message.reasoning_content.trim();
  article.querySelector(".thinking p").textContent = message.reasoning_content;
  article.querySelector(".answer").textContent = message.content;
}

// The model goes on once each of its calls has a result.
function showEnd(article, { tool_calls: calls }, place) {
  const lock = (form, disabled) => [...form.elements].forEach((field) => (field.disabled = disabled));
  const forms = calls.map(({ id, function: called }) => {
    const card = add(article, "div", { className: "call" });
    add(card, "strong", { textContent: called.name });
    add(card, "pre", { textContent: called.arguments });
    const form = add(card, "form");
    const input = add(form, "input", { placeholder: "The tool's result", ariaLabel: `Result of ${called.name}` });
    input.value = results[id] ?? "";
    input.oninput = () => (results[id] = input.value);
    add(form, "button", { textContent: "Return" });
    lock(form, place < messages.length - 1);
    form.onsubmit = async (event) => {
      event.preventDefault();
      if (running) return;
      lock(form, true);
      if (!forms.every((each) => each.elements[0].disabled)) return;
      const answers = calls.map(({ id }) => ({ role: "tool", tool_call_id: id, content: results[id] ?? "" }));
      if (!(await reply(answers))) forms.forEach((each) => lock(each, false));
    };
    return form;
  });
  add(article, "p", { className: "usage", textContent: notes[place] });
}

// Returns whether the new messages stand. If they do not, the conversation is as it was.
async function reply(news) {
  const conversation = messages;
  const message = { role: "assistant", content: "", reasoning_content: "", tool_calls: [] };
  const articles = [...news, message].map((each) => show(each));
  const article = articles.at(-1);
  const remarks = [];
  const { signal } = (running = new AbortController());
  let stands = true;
  complain("");
  [$("send").disabled, $("stop").hidden] = [true, false];
  try {
    const response = await api("chat/completions", { method: "POST", body: body(news), signal });
    for await (const { choices: [choice], usage } of events(response)) {
      const following = $("log").scrollHeight - $("log").scrollTop - $("log").clientHeight < 80;
      message.reasoning_content += choice?.delta.reasoning_content ?? "";
      message.content += choice?.delta.content ?? "";
      message.tool_calls.push(...(choice?.delta.tool_calls ?? []));
      showWritten(article, message);
      if (choice?.finish_reason === "length") remarks.push("cut off at the limit");
      if (usage) {
        remarks.push(`${usage.prompt_tokens} tokens read, ${usage.prompt_tokens_details.cached_tokens} of them cached`);
        remarks.push(`${usage.completion_tokens} written`);
      }
      if (following) article.scrollIntoView(false);
    }
  } catch (error) {
    stands = signal.aborted;
    if (stands) remarks.push("stopped");
    else complain(error.message);
  }
  if (!stands) {
    for (const each of articles) each?.remove();
    $("text").value = withUnsent($("text").value);
    attached.unshift(...sending.images);
    showAttached();
  } else if (conversation === messages) {
    const place = messages.push(...news, message) - 1;
    notes[place] = remarks.join(" · ");
    for (const field of $("log").querySelectorAll(".call input, .call button")) field.disabled = true;
    showEnd(article, message, place);
    article.scrollIntoView(false);
  }
  [running, sending] = [null, { text: "", images: [] }];
  [$("send").disabled, $("stop").hidden] = [false, true];
  await save();
  return stands;
}

// The form.

function showAttached() {
  $("attached").replaceChildren();
  for (const image of attached) {
    const item = add($("attached"), "li");
    add(item, "img", { src: image.url, alt: image.name });
    add(item, "button", { type: "button", textContent: "×", ariaLabel: `Remove ${image.name}` }).onclick = () => {
      attached = attached.filter((other) => other !== image);
      showAttached();
      save();
    };
  }
}

async function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(file));
    if (reader.error) complain(`${file.name} cannot be read.`);
    else attached.push({ name: file.name, url: reader.result });
  }
  await save();
  showAttached();
}

let ready = restore().catch(unsaved);

$("images").onchange = () => {
  const files = [...$("images").files];
  $("images").value = "";
  ready = ready.then(() => attach(files));
};

$("compose").onsubmit = async (event) => {
  event.preventDefault();
  await ready;
  const text = $("text").value;
  if (running || !(text.trim() || attached.length)) return;
  [sending, attached, $("text").value] = [{ text, images: attached }, [], ""];
  showAttached();
  const images = sending.images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  reply([{ role: "user", content: [...images, { type: "text", text }] }]);
};

$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("compose").requestSubmit();
};

$("stop").onclick = () => running?.abort();

$("clear").onclick = () => {
  running?.abort();
  [messages, notes, results] = [[], {}, {}];
  $("log").replaceChildren();
  complain("");
  save();
};

async function showModel() {
  try {
    $("model").textContent = (await (await api("models")).json()).data[0].id;
  } catch (error) {
    complain(error.message);
  }
}

document.oninput = saveTyped;
$("key").onchange = () => {
  complain("");
  showModel();
};
showModel();
