// While <main> has data-live, fetches the page again and changes only what differs. Nodes that
// stay keep their scroll position, focus and selection. Those with data-keep are left to others.
const INTERVAL_MS = 2000;

export async function keepUpToDate() {
  const main = document.querySelector("main");
  const notice = document.getElementById("connection");
  let took = 0;
  while (main.hasAttribute("data-live")) {
    await new Promise((resolve) => setTimeout(resolve, Math.max(INTERVAL_MS, 4 * took)));
    if (document.hidden) continue;
    const started = performance.now();
    try {
      await update(main);
      notice.textContent = "";
    } catch (error) {
      notice.textContent = `Not up to date. ${error.message}`;
    }
    took = Math.min(performance.now() - started, 5000);
  }
}

export async function problemOf(response) {
  if (response.status === 401) return "Your login has ended. Reload the page to log in again.";
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? `The server answered with status ${response.status}.`;
}

export async function fetchPage(address, headers = {}) {
  try {
    const response = await fetch(address, { headers });
    if (!response.ok) throw new Error(await problemOf(response));
    if (response.redirected) throw new Error("Log in again.");
    return new DOMParser().parseFromString(await response.text(), "text/html");
  } catch (error) {
    throw error instanceof TypeError ? new Error("The server does not answer.") : error;
  }
}

async function update(main) {
  const page = await fetchPage(main.dataset.live || location.href);
  main.dispatchEvent(new CustomEvent("fetched", { detail: page }));
  morph(main, page.querySelector("main"));
  main.dispatchEvent(new Event("updated"));
}

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue; // the reader opens things
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const chosen = old.selectedOptions?.[0];
  morphChildren(old, fresh);
  if (old.contains(chosen)) chosen.selected = true; // a new first option would take its place
}

// Children are matched by id, or else by their order among those of their kind.
function morphChildren(old, fresh) {
  const kindOf = (node) => (node.id ? `#${node.id}` : node.nodeName);
  const spare = new Map();
  for (const node of old.childNodes) {
    if (!spare.has(kindOf(node))) spare.set(kindOf(node), []);
    spare.get(kindOf(node)).push(node);
  }
  const pairs = [...fresh.childNodes].map((node) => [spare.get(kindOf(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) node.remove();
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) morph(kept, node);
    // Moving an element would lose its state, so the white space before it gives way instead.
    while (kept?.nodeType === Node.ELEMENT_NODE && isBlank(next)) next = next.nextSibling;
    if (kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
  }
}

function isBlank(node) {
  return node?.nodeType === Node.TEXT_NODE && !node.data.trim();
}
