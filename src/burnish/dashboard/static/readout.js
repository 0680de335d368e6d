// Shows each line's value at the step under the pointer.
const box = Object.assign(document.createElement("div"), { className: "readout", hidden: true });
const rule = Object.assign(document.createElement("div"), { className: "rule", hidden: true });
document.body.append(rule, box);

function nearest(line, share) {
  const gaps = [...line.points].map((point) => Math.abs(point.x - 100 * share));
  const index = gaps.indexOf(Math.min(...gaps));
  const [step, value] = line.dataset.readings.split(" ")[index].split(":").map(Number);
  return { line, step, value, gap: gaps[index], x: line.points[index].x / 100 };
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function show({ target, clientX }) {
  const chart = target.closest?.("figure")?.querySelector(".chart");
  box.hidden = rule.hidden = !chart;
  if (!chart) return;
  const frame = chart.getBoundingClientRect();
  const lines = [...chart.querySelectorAll("[data-readings]")];
  const points = lines.map((line) => nearest(line, (clientX - frame.left) / frame.width));
  const closest = points.reduce((one, other) => (other.gap < one.gap ? other : one));
  box.replaceChildren(element("small", `step ${closest.step.toLocaleString("en")}`));
  for (const { line, step, value } of points.sort((one, other) => other.value - one.value)) {
    const when = step === closest.step ? "" : ` (step ${step.toLocaleString("en")})`;
    const name = element("bdi", line.textContent + when);
    box.append(element("i", "", line.classList[1]), name, element("b", value));
  }
  const x = frame.left + closest.x * frame.width;
  const fits = x + 12 + box.offsetWidth < document.documentElement.clientWidth;
  const left = fits ? x + 12 : Math.max(x - 12 - box.offsetWidth, 4);
  const top = Math.min(frame.top, innerHeight - box.offsetHeight - 4);
  Object.assign(box.style, { left: `${left}px`, top: `${top}px` });
  Object.assign(rule.style, { left: `${x}px`, top: `${frame.top}px`, height: `${frame.height}px` });
}

document.addEventListener("pointermove", show);
document.addEventListener("pointerdown", show);
document.addEventListener("scroll", show);
