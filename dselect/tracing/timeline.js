// Draws the bars. Names go only into textContent and fillText, so none is ever read as markup.
"use strict";

const ROW_HEIGHT = 32;
const BAR_HEIGHT = 21;
const AXIS_HEIGHT = 18;
// Red and its neighbours are kept for failures.
const PALETTE = ["#3b74b0", "#2f8a68", "#8660b0", "#a87712", "#1f8794", "#687a22", "#8a6650", "#66707f"];
const FAILED = "#d1352b";

const element = (id) => document.getElementById(id);
const themeColour = (name) => getComputedStyle(document.body).getPropertyValue(name);

const data = JSON.parse(element("data").textContent);
const canvases = document.querySelectorAll(".lane canvas");
const lanes = data.lanes.map(({ rows, bars }, index) => ({
  rows,
  canvas: canvases[index],
  bars: bars.map(([task, shapes, outcome, row, start, seconds, predicted, queued, transfer]) => (
    { task, shapes, outcome, row, start, seconds, predicted, queued, transfer }
  )),
}));
const allBars = lanes.flatMap((lane) => lane.bars);
const colours = new Map(
  [...new Set(allBars.map((bar) => bar.task))].map((task, index) => [task, PALETTE[index % PALETTE.length]]),
);

const whole = { start: 0, seconds: data.seconds || 1 };
let view = whole;
let dragStart = null;

function duration(seconds, digits = 3) {
  const [unit, size] = seconds >= 1 ? ["s", 1] : seconds >= 1e-3 ? ["ms", 1e-3] : ["\u00b5s", 1e-6];
  return seconds ? `${Number((seconds / size).toPrecision(digits))} ${unit}` : "0";
}

// Round times, about a hundred pixels apart.
function ticks(width) {
  const least = (view.seconds * 100) / Math.max(width, 100);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= least) * power;
  const first = Math.ceil(view.start / step);
  return Array.from({ length: Math.floor(view.seconds / step) + 1 }, (_, index) => (first + index) * step);
}

function prepare(canvas, height) {
  canvas.style.height = `${height}px`;
  const width = canvas.clientWidth;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  return { pen, width, x: (time) => ((time - view.start) / view.seconds) * width };
}

function drawAxis() {
  const { pen, width, x } = prepare(element("axis"), AXIS_HEIGHT);
  pen.fillStyle = themeColour("--faint");
  for (const time of ticks(width)) {
    const label = duration(time, 9);
    pen.fillRect(x(time), 4, 1, AXIS_HEIGHT);
    if (x(time) + pen.measureText(label).width + 4 < width) pen.fillText(label, x(time) + 4, 13);
  }
}

function drawLane({ canvas, rows, bars }) {
  const { pen, width, x } = prepare(canvas, rows * ROW_HEIGHT);
  const ink = themeColour("--ink");
  pen.fillStyle = themeColour("--grid");
  for (const time of ticks(width)) pen.fillRect(x(time), 0, 1, rows * ROW_HEIGHT);

  // Wide shapes leave a pixel between neighbours; narrow ones must stay visible.
  const length = (left, time) => {
    const pixels = Math.min(x(time), width + 1) - left;
    return Math.max(pixels - 1, pixels * 0.8, 0.75);
  };
  for (const [index, bar] of bars.entries()) {
    if (x(bar.start + bar.seconds) < 0 || x(bar.start) > width) continue;
    const left = Math.max(x(bar.start), 0);
    const top = bar.row * ROW_HEIGHT + 3;
    const barWidth = length(left, bar.start + bar.seconds);
    pen.fillStyle = bar.outcome.startsWith("failed") ? FAILED : colours.get(bar.task);
    pen.fillRect(left, top, barWidth, BAR_HEIGHT);
    if (barWidth > 30) {
      const fits = (text) => pen.measureText(text).width < barWidth - 8;
      pen.fillStyle = "#fff";
      pen.fillText([`${bar.task} ${bar.shapes}`, bar.task].find(fits) ?? "", left + 4, top + 14);
    }
    // A prediction covers the transfer too, which the bar does not.
    const predictedEnd = bar.start + bar.predicted - bar.transfer;
    if (bar.predicted !== null && x(predictedEnd) > 0) {
      // Alternate heights, so that a prediction that runs on under the next bar can be told from its own.
      pen.fillStyle = ink;
      pen.fillRect(left, top + BAR_HEIGHT + 1 + (index % 2) * 3, length(left, predictedEnd), 2);
    }
  }
}

function draw() {
  lanes.forEach(drawLane);
  drawAxis();
}

function addLegend(text, colour, className = "") {
  const entry = element("legend").appendChild(document.createElement("span"));
  const swatch = Object.assign(document.createElement("i"), { className });
  swatch.style.background = colour;
  entry.append(swatch, text);
}

function timeAt(clientX) {
  const box = element("axis").getBoundingClientRect();
  return view.start + Math.min(Math.max((clientX - box.left) / box.width, 0), 1) * view.seconds;
}

function showTooltip(lane, event) {
  const row = Math.floor((event.clientY - lane.canvas.getBoundingClientRect().top) / ROW_HEIGHT);
  const time = timeAt(event.clientX);
  const inRow = lane.bars.filter((bar) => bar.row === row);
  const within = (slack) => (bar) => bar.start - slack <= time && time <= bar.start + bar.seconds + slack;
  const bar = inRow.find(within(0)) ?? inRow.find(within((2 * view.seconds) / lane.canvas.clientWidth));
  const tooltip = element("tooltip");
  tooltip.hidden = !bar;
  if (!bar) return;
  tooltip.textContent = [
    bar.task,
    bar.shapes,
    bar.outcome !== "completed" && bar.outcome,
    `real: ${duration(bar.seconds)}${bar.transfer ? ` + ${duration(bar.transfer)} of transfer` : ""}`,
    `predicted: ${bar.predicted === null ? "none" : duration(bar.predicted)}`,
    `queued: ${duration(bar.queued)}`,
  ].filter(Boolean).join("\n");
  tooltip.style.left = `${Math.min(event.clientX + 12, innerWidth - tooltip.offsetWidth - 20)}px`;
  tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 4)}px`;
}

for (const lane of lanes) {
  lane.canvas.onmousemove = (event) => showTooltip(lane, event);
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
  const selection = element("selection");
  selection.hidden = false;
  selection.style.left = `${Math.min(dragStart, event.clientX)}px`;
  selection.style.width = `${Math.abs(event.clientX - dragStart)}px`;
});

addEventListener("mouseup", (event) => {
  if (dragStart !== null && Math.abs(event.clientX - dragStart) > 4) {
    const [from, to] = [timeAt(dragStart), timeAt(event.clientX)];
    view = { start: Math.min(from, to), seconds: Math.max(Math.abs(to - from), 1e-6) };
    draw();
  }
  dragStart = null;
  element("selection").hidden = true;
});

addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);

for (const [task, colour] of [...colours].slice(0, PALETTE.length)) addLegend(task, colour);
if (allBars.some((bar) => bar.outcome.startsWith("failed"))) addLegend("failed", FAILED);
if (allBars.some((bar) => bar.predicted !== null)) addLegend("predicted time", "var(--ink)", "line");
draw();
