// All that a model or a user wrote enters the page as text, never as markup.
const $ = (id) => document.getElementById(id);
let messages = [];
let running = null;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function complain(message) {
  Object.assign($("error"), { textContent: message, hidden: !message });
}

async function api(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("key").value}` };
  const response = await fetch(`v1/${path}`, { headers, ...options });
  if (response.status === 401) $("settings").open = true;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const whole = (rest + read.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the reply did.");
}

function body() {
  let tools;
  try {
    tools = JSON.parse($("tools").value.trim() || "[]");
  } catch (error) {
    $("settings").open = true;
    throw new Error(`The tools are not JSON: ${error.message}`);
  }
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  return JSON.stringify({
    messages: [...system, ...messages],
    tools,
    reasoning_effort: $("effort").value,
    temperature: Number($("temperature").value),
    stream: true,
    stream_options: { include_usage: true },
  });
}

// The model goes on once each of its calls has a result.
function showCalls(parent, calls) {
  const forms = calls.map((call) => {
    const card = add(parent, "div", { className: "call" });
    add(card, "strong", { textContent: call.function.name });
    add(card, "pre", { textContent: call.function.arguments });
    const form = add(card, "form");
    add(form, "input", { placeholder: "The tool's result", ariaLabel: `Result of ${call.function.name}` });
    add(form, "button", { textContent: "Return" });
    return form;
  });
  const lock = (form, disabled) => [...form.elements].forEach((field) => (field.disabled = disabled));
  for (const form of forms) {
    form.onsubmit = async (event) => {
      event.preventDefault();
      lock(form, true);
      if (!forms.every((each) => each.elements[0].disabled)) return;
      const result = (call, i) => ({ role: "tool", tool_call_id: call.id, content: forms[i].elements[0].value });
      if (!(await reply(calls.map(result)))) forms.forEach((each) => lock(each, false));
    };
  }
}

// Returns whether the new messages stand. If they do not, the conversation is as it was.
async function reply(news) {
  const conversation = messages;
  const before = conversation.length;
  conversation.push(...news);
  const message = { role: "assistant", content: "", reasoning_content: "", tool_calls: [] };
  const article = add($("log"), "article", { className: "assistant", ariaLabel: "Assistant" });
  const thinking = add(article, "details", { className: "thinking", open: true, hidden: true });
  add(thinking, "summary", { textContent: "Thinking" });
  const thought = add(thinking, "p");
  const answer = add(article, "p", { className: "answer" });
  const notes = [];
  running = new AbortController();
  complain("");
  [$("send").hidden, $("stop").hidden] = [true, false];
  try {
    const response = await api("chat/completions", { method: "POST", body: body(), signal: running.signal });
    for await (const { choices: [choice], usage } of events(response)) {
      const following = $("log").scrollHeight - $("log").scrollTop - $("log").clientHeight < 80;
      thought.textContent = message.reasoning_content += choice?.delta.reasoning_content ?? "";
      answer.textContent = message.content += choice?.delta.content ?? "";
      thinking.hidden = !message.reasoning_content.trim();
      message.tool_calls.push(...(choice?.delta.tool_calls ?? []));
      if (choice?.finish_reason === "length") notes.push("cut off at the limit");
      if (usage) {
        notes.push(`${usage.prompt_tokens} tokens read, ${usage.prompt_tokens_details.cached_tokens} of them cached`);
        notes.push(`${usage.completion_tokens} written`);
      }
      if (following) article.scrollIntoView(false);
    }
  } catch (error) {
    if (error.name !== "AbortError") {
      complain(error.message);
      conversation.length = before;
      article.remove();
      return false;
    }
    notes.push("stopped");
  } finally {
    running = null;
    [$("send").hidden, $("stop").hidden] = [false, true];
  }
  conversation.push(message);
  for (const field of $("log").querySelectorAll(".call input, .call button")) field.disabled = true;
  showCalls(article, message.tool_calls);
  add(article, "p", { className: "usage", textContent: notes.join(" · ") });
  article.scrollIntoView(false);
  return true;
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

$("compose").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("text").value;
  const urls = await Promise.all([...$("images").files].map(dataUrl));
  if (running || !(text.trim() || urls.length)) return;
  const article = add($("log"), "article", { className: "user", ariaLabel: "You" });
  for (const src of urls) add(article, "img", { src, alt: "Your image" });
  add(article, "p", { textContent: text });
  article.scrollIntoView(false);
  $("text").value = "";
  const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  if (await reply([{ role: "user", content: parts }])) {
    $("images").value = "";
  } else {
    article.remove();
    $("text").value ||= text;
  }
};

$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("compose").requestSubmit();
};

$("stop").onclick = () => running?.abort();

$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren();
  complain("");
};

async function showModel() {
  try {
    $("model").textContent = (await (await api("models")).json()).data[0].id;
    complain("");
  } catch (error) {
    complain(error.message);
  }
}

$("key").onchange = showModel;
showModel();
