// Each update holds only the new lines. The view follows them unless it was scrolled away.
const MOST_CHARACTERS = 4_000_000;
const log = document.getElementById("log");
let added = 0;

log.scrollTop = log.scrollHeight;

document.querySelector("main").addEventListener("fetched", ({ detail: page }) => {
  const lines = page.getElementById("log");
  const isAtTheEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
  const isFollowing = isAtTheEnd && getSelection().isCollapsed;
  added += lines.textContent.length;
  log.append(...lines.childNodes);
  if (isFollowing) log.scrollTop = log.scrollHeight;
  if (isFollowing && added > MOST_CHARACTERS) location.reload();
});
