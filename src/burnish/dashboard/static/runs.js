// Ticks outlast paging, searching and updates, so that any runs can be overlaid.
const ticked = new Set(JSON.parse(sessionStorage.getItem("ticked")) ?? []);
const main = document.querySelector("main");

function show() {
  sessionStorage.setItem("ticked", JSON.stringify([...ticked]));
  const bar = document.getElementById("ticked");
  if (!bar) return;
  const isFull = ticked.size >= Number(bar.dataset.most);
  for (const box of main.querySelectorAll("[name=run]")) {
    box.checked = ticked.has(box.value);
    box.disabled = isFull && !box.checked;
  }
  const count = ticked.size === 1 ? "1 run" : `${ticked.size} runs`;
  const label = bar.querySelector("span");
  const text = isFull ? `${count} ticked, which is the most` : `${count} ticked`;
  if (label.textContent !== text) label.textContent = text;
  label.title = [...ticked].join(", ");
  bar.hidden = !ticked.size;
}

main.addEventListener("change", ({ target }) => {
  if (target.name !== "run") return;
  ticked[target.checked ? "add" : "delete"](target.value);
  show();
});
main.addEventListener("reset", () => {
  ticked.clear();
  show();
});
main.addEventListener("submit", (event) => {
  if (event.target.id !== "ticking") return;
  event.preventDefault();
  location.assign(`/compare?${new URLSearchParams([...ticked].map((name) => ["run", name]))}`);
});
main.addEventListener("updated", show);
addEventListener("pageshow", show);
show();
