// The rollout browser's keys, groups that expand in place, and searches that go on by themselves.
import { fetchPage } from "./live.js";

const byId = (id) => document.getElementById(id);
const groups = (page = document) => [...page.querySelectorAll(".group")];

// Each request searches for a moment, from where the last one stopped.
async function searchOn() {
  while (byId("findings")?.hasAttribute("data-searching")) {
    const page = await fetchPage(location.href, { Prefer: "wait=1" });
    if (!page.getElementById("findings")) return location.reload(); // the steps have gone
    const ids = (among) => among.map((group) => group.id).join();
    const changed = ids(groups()) === ids(groups(page)) ? [] : ["groups"];
    for (const id of ["findings", "ending", ...changed]) byId(id).replaceWith(page.getElementById(id));
  }
}

async function expand(group) {
  const [whole] = groups(await fetchPage(group.querySelector(".open").href));
  byId("connection").textContent = "";
  group.replaceWith(whole);
  whole.focus({ preventScroll: true });
}

function complain(error) {
  byId("connection").textContent = `Not all is shown. ${error.message}`;
}

// The one with the focus, or else the first on the screen.
function current() {
  const isInSight = (group) => {
    const { top, bottom } = group.getBoundingClientRect();
    return bottom > 40 && top < innerHeight;
  };
  const focused = document.activeElement.closest(".group");
  return focused && isInSight(focused) ? focused : (groups().find(isInSight) ?? groups()[0]);
}

function move(by) {
  const from = current();
  const to = from?.contains(document.activeElement) ? groups()[groups().indexOf(from) + by] : from;
  to?.focus({ preventScroll: true });
  to?.scrollIntoView();
}

const KEYS = {
  j: () => move(1),
  k: () => move(-1),
  e: () => current() && expand(current()).catch(complain),
  o: () => current()?.querySelector(".open").click(),
  t: () => current()?.querySelector(".same-task").click(),
  n: () => document.querySelector("[rel=next]")?.click(),
  p: () => document.querySelector("[rel=prev]")?.click(),
  "/": () => byId("sieve")?.q.select(),
};

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.closest("input, select, textarea, dialog");
  if (isTyping && event.key === "Escape") event.target.blur();
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !KEYS[event.key]) return;
  event.preventDefault();
  KEYS[event.key]();
});

document.addEventListener("click", (event) => {
  if (!event.target.matches("a.gap") || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  expand(event.target.closest(".group")).catch(complain);
});

// An address is for sharing, so it leaves out the empty fields.
byId("sieve")?.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (value === "") formData.delete(name);
});

searchOn().catch(complain);
