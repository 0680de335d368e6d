// Sends each message to both models, and shows their replies as they come. All of it is text.
import { problemOf } from "./live.js";

const main = document.querySelector("main");
let histories = { base: [], tuned: [] };
let asking = null; // an AbortController, while replies are coming

function add(parent, tag, className = "", text = "") {
  const node = Object.assign(document.createElement(tag), { className, textContent: text });
  return parent.appendChild(node);
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The reply broke off.");
}

// One side of a turn.
class Reply {
  constructor(turn, label) {
    this.box = add(turn, "div", "reply");
    this.box.ariaBusy = "true";
    const heading = add(this.box, "dt");
    add(heading, "span", "", label);
    this.marks = add(heading, "span", "marks");
    this.body = add(this.box, "dd");
    this.answer = add(this.body, "div", "words");
    this.answer.dir = "auto";
  }

  take({ delta = {}, finish_reason }) {
    if (delta.reasoning_content) (this.thinking ??= this.#fold()).append(delta.reasoning_content);
    if (delta.content) this.answer.append(delta.content);
    if (finish_reason === "length") add(this.marks, "span", "badge warning", "cut off");
  }

  #fold() {
    const fold = Object.assign(document.createElement("details"), { open: true });
    fold.className = "thinking";
    this.body.prepend(fold);
    add(fold, "summary", "", "Thinking");
    return add(fold, "div", "words");
  }
}

async function ask(form, side, reply, text) {
  const { system, step, temperature, max_tokens } = form.elements;
  const said = [...histories[side], { role: "user", content: text }];
  const question = {
    // Even an empty one, or else the tuned side alone would get the run's own.
    messages: [{ role: "system", content: system.value }, ...said],
    base: side === "base",
    step: Number(step.value) || null,
    temperature: temperature.valueAsNumber,
    max_tokens: max_tokens.valueAsNumber,
  };
  try {
    const headers = { "Content-Type": "application/json" };
    const request = { method: "POST", headers, body: JSON.stringify(question) };
    const response = await fetch(form.action, { ...request, signal: asking.signal });
    if (!response.ok) throw new Error(await problemOf(response));
    for await (const event of eventsOf(response)) {
      if (event.error) throw new Error(event.error.message);
      const wasAtTheEnd = isAtTheEnd();
      event.choices.forEach((choice) => reply.take(choice));
      if (wasAtTheEnd) scrollToTheEnd();
    }
  } catch (error) {
    if (error.name === "AbortError") add(reply.marks, "span", "badge neutral", "stopped");
    else add(reply.body, "pre", "failure", error.message);
    if (!reply.answer.textContent) return; // this side has not heard the message
  } finally {
    reply.box.ariaBusy = "false";
  }
  histories[side] = [...said, { role: "assistant", content: reply.answer.textContent }];
}

async function sendToBoth(form) {
  const { say, step, restart, stop, send } = form.elements;
  const showBusy = (isBusy) => {
    [restart.disabled, send.hidden, stop.hidden] = [isBusy, isBusy, !isBusy];
  };
  const text = say.value;
  const turn = add(document.getElementById("turns"), "dl", "pair");
  const asked = add(turn, "div", "asked");
  add(asked, "dt", "", "You");
  add(add(asked, "dd"), "div", "words", text).dir = "auto";
  const base = new Reply(turn, "Base");
  const tuned = new Reply(turn, step.value ? `Tuned, step ${step.value}` : "Tuned");
  [say.value, asking] = ["", new AbortController()];
  showBusy(true);
  say.focus();
  scrollToTheEnd();
  await Promise.all([ask(form, "base", base, text), ask(form, "tuned", tuned, text)]);
  asking = null;
  showBusy(false);
}

const isAtTheEnd = () => document.documentElement.scrollHeight - scrollY - innerHeight < 40;
const scrollToTheEnd = () => scrollTo(0, document.documentElement.scrollHeight);

// The form may appear only later, when a going run has saved a checkpoint.
main.addEventListener("submit", (event) => {
  if (event.target.id !== "chat") return;
  event.preventDefault();
  if (!asking) sendToBoth(event.target);
});
main.addEventListener("keydown", (event) => {
  if (event.target.name !== "say" || event.key !== "Enter") return;
  if (event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
});
main.addEventListener("click", ({ target }) => {
  if (target.name === "stop") asking?.abort();
  if (target.name !== "restart") return;
  histories = { base: [], tuned: [] };
  document.getElementById("turns").replaceChildren();
  target.disabled = true;
  target.form.elements.say.focus();
});
