// Pointing, selecting and zooming. It follows timeline.js.

const WAITS = ["input", "data", "resource"]; // in the order of a bar's `waits`

let dragStart = null;

function timeAt(clientX) {
  const box = element("axis").getBoundingClientRect();
  return view.start + Math.min(Math.max((clientX - box.left) / box.width, 0), 1) * view.seconds;
}

function barAt(lane, event) {
  const row = Math.floor((event.clientY - lane.canvas.getBoundingClientRect().top) / lane.rowHeight);
  const time = timeAt(event.clientX);
  const inRow = lane.bars.filter((bar) => bar.row === row);
  const within = (slack) => (bar) => bar.start - slack <= time && time <= bar.start + bar.seconds + slack;
  return inRow.find(within(0)) ?? inRow.find(within((2 * view.seconds) / lane.canvas.clientWidth)) ?? null;
}

function showTooltip(bar, event) {
  const tooltip = element("tooltip");
  tooltip.hidden = !bar;
  if (!bar) return;
  const figures = bar.lane.isLink ? [`for: ${bar.madeFor}`, `real: ${duration(bar.seconds)}`] : [
    `real: ${duration(bar.seconds)}${bar.transfer ? ` + ${duration(bar.transfer)} of transfer` : ""}`,
    `predicted: ${bar.predicted === null ? "none" : duration(bar.predicted)}`,
    `queued: ${duration(bar.queued)}`,
  ];
  const outcome = bar.outcome !== "completed" && bar.outcome;
  tooltip.textContent = [bar.task, bar.shapes, outcome, ...figures].filter(Boolean).join("\n");
  tooltip.style.left = `${Math.min(event.clientX + 12, innerWidth - tooltip.offsetWidth - 20)}px`;
  tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 4)}px`;
}

// The marks keep a right-to-left name from mirroring the words around it.
const isolated = (name) => `\u2068${name}\u2069`;

function title({ task, shapes, lane }) {
  return lane.isLink ? `${task} of ${shapes} (${isolated(lane.name)})` : `${isolated(task)} on ${isolated(lane.name)}`;
}

// Lists what the bar waited for, latest first. Following the top entry walks back along the critical path.
function select(bar) {
  selected = bar;
  const details = element("details");
  details.hidden = !bar;
  if (bar) {
    const awaited = bar.waits
      .flatMap((ids, kind) => ids.map((id) => ({ kind: WAITS[kind], source: barWithId.get(id) })))
      .sort((first, second) => lead(first.source, bar) - lead(second.source, bar));
    const heading = document.createElement("b");
    const verb = bar.lane.isLink ? `for ${isolated(bar.madeFor)} came after` : "waited for";
    heading.textContent = `${title(bar)} ${verb}${awaited.length ? "" : " nothing that was recorded"}`;
    details.replaceChildren(heading);
    for (const { kind, source } of awaited) {
      const seconds = lead(source, bar);
      const ended = seconds > 1e-7 ? `${duration(seconds)} before it started` : "as it started";
      const button = details.appendChild(document.createElement("button"));
      button.textContent = `${kind}: ${title(source)}, ended ${ended}`;
      button.onclick = () => select(source);
    }
  }
  draw();
}

for (const lane of lanes) {
  lane.canvas.onmousemove = (event) => showTooltip(barAt(lane, event), event);
  lane.canvas.onmouseleave = () => (element("tooltip").hidden = true);
  lane.canvas.onmousedown = (event) => {
    event.preventDefault();
    dragStart = event.clientX;
  };
  lane.canvas.ondblclick = () => {
    view = whole;
    draw();
  };
}

addEventListener("mousemove", (event) => {
  if (dragStart === null) return;
  const zoom = element("zoom");
  zoom.hidden = false;
  zoom.style.left = `${Math.min(dragStart, event.clientX)}px`;
  zoom.style.width = `${Math.abs(event.clientX - dragStart)}px`;
});

addEventListener("mouseup", (event) => {
  if (dragStart !== null && Math.abs(event.clientX - dragStart) > 4) {
    const [from, to] = [timeAt(dragStart), timeAt(event.clientX)];
    view = { start: Math.min(from, to), seconds: Math.max(Math.abs(to - from), 1e-6) };
    draw();
  } else if (dragStart !== null) {
    const lane = lanes.find((each) => each.canvas === event.target);
    select(lane ? barAt(lane, event) : null);
  }
  dragStart = null;
  element("zoom").hidden = true;
});

addEventListener("keydown", (event) => event.key === "Escape" && select(null));
