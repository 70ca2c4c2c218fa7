// Draws the bars. Names go only into textContent and fillText, so none is ever read as markup.
"use strict";

const RUN = { rowHeight: 32, barHeight: 21 };
const MOVE = { rowHeight: 20, barHeight: 14 };
const AXIS_HEIGHT = 18;
// Red and its neighbours are kept for failures.
const PALETTE = ["#3b74b0", "#2f8a68", "#8660b0", "#a87712", "#1f8794", "#687a22", "#8a6650"];
const FAILED = "#d1352b";
const MOVE_COLOURS = new Map([["move", "#66707f"], ["eviction", "#8f99aa"]]);

const element = (id) => document.getElementById(id);
const themeColour = (name) => getComputedStyle(document.body).getPropertyValue(name);

const data = JSON.parse(element("data").textContent);
const canvases = document.querySelectorAll(".lane canvas");
const lanes = data.lanes.map(({ name, offset, rows, bars, moves }, index) => {
  const lane = { name, offset, rows, canvas: canvases[index], isLink: !bars, ...(bars ? RUN : MOVE) };
  lane.bars = bars
    ? bars.map(([id, task, shapes, outcome, row, start, seconds, predicted, queued, transfer, ...waits]) => (
      { lane, id, task, shapes, outcome, row, start, seconds, predicted, queued, transfer, waits }
    ))
    : moves.map(([id, task, shapes, outcome, row, start, seconds, madeFor]) => (
      { lane, id, task, shapes, outcome, row, start, seconds, madeFor, predicted: null, waits: [] }
    ));
  return lane;
});
const allBars = lanes.flatMap((lane) => lane.bars);
const barWithId = new Map(allBars.map((bar) => [bar.id, bar]));
const [runs, moves] = [false, true].map((isLink) => allBars.filter((bar) => bar.lane.isLink === isLink));
// A move may have waited for whichever of its task's inputs and other moves had ended by then.
const lead = (source, bar) => bar.lane.offset + bar.start - (source.lane.offset + source.start + source.seconds);
for (const { waits: [inputs, ownMoves] } of runs) {
  for (const move of ownMoves.map((id) => barWithId.get(id))) {
    const hasEnded = (id) => id !== move.id && lead(barWithId.get(id), move) > -1e-7;
    move.waits = [inputs.filter(hasEnded), ownMoves.filter(hasEnded)];
  }
}
const colours = new Map(
  [...new Set(runs.map((bar) => bar.task))].map((task, index) => [task, PALETTE[index % PALETTE.length]]),
);

const whole = { start: 0, seconds: data.seconds || 1 };
let view = whole;
let selected = null;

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

function drawLane({ canvas, rows, bars, isLink, rowHeight, barHeight }, stressed) {
  const { pen, width, x } = prepare(canvas, rows * rowHeight);
  const ink = themeColour("--ink");
  pen.fillStyle = themeColour("--grid");
  for (const time of ticks(width)) pen.fillRect(x(time), 0, 1, rows * rowHeight);

  // Wide shapes leave a pixel between neighbours; narrow ones must stay visible.
  const length = (left, time) => {
    const pixels = Math.min(x(time), width + 1) - left;
    return Math.max(pixels - 1, pixels * 0.8, 0.75);
  };
  for (const [index, bar] of bars.entries()) {
    if (x(bar.start + bar.seconds) < 0 || x(bar.start) > width) continue;
    const left = Math.max(x(bar.start), 0);
    const top = bar.row * rowHeight + 3;
    const barWidth = length(left, bar.start + bar.seconds);
    const isDimmed = selected && !stressed.has(bar.id);
    pen.globalAlpha = isDimmed ? 0.3 : 1;
    pen.fillStyle = bar.outcome.startsWith("failed") ? FAILED : (isLink ? MOVE_COLOURS : colours).get(bar.task);
    pen.fillRect(left, top, barWidth, barHeight);
    if (bar === selected) {
      Object.assign(pen, { strokeStyle: ink, lineWidth: 2 });
      pen.strokeRect(left, top, barWidth, barHeight);
    }
    if (barWidth > 30) {
      const fits = (text) => pen.measureText(text).width < barWidth - 8;
      pen.fillStyle = isDimmed ? ink : "#fff";
      const label = [`${bar.task} ${bar.shapes}`, isLink ? bar.shapes : bar.task].find(fits) ?? "";
      pen.fillText(label, left + 4, top + barHeight / 2 + 4);
    }
    // A prediction covers the transfer too, which the bar does not.
    const predictedEnd = bar.start + bar.predicted - bar.transfer;
    if (bar.predicted !== null && x(predictedEnd) > 0) {
      // Alternate heights, so that a prediction that runs on under the next bar can be told from its own.
      pen.fillStyle = ink;
      pen.fillRect(left, top + barHeight + 1 + (index % 2) * 3, length(left, predictedEnd), 2);
    }
  }
}

// Where on the page a bar is at some time, or the nearest edge of its lane.
function pagePoint({ lane, row }, time) {
  const box = lane.canvas.getBoundingClientRect();
  const share = Math.min(Math.max((time - view.start) / view.seconds, 0), 1);
  return [scrollX + box.left + share * box.width, scrollY + box.top + row * lane.rowHeight + 3 + lane.barHeight / 2];
}

function drawArrows(sources) {
  const arrows = sources.map((source) => {
    const [x0, y0] = pagePoint(source, source.start + source.seconds);
    const [x1, y1] = pagePoint(selected, selected.start);
    return `M${x0},${y0} C${x0 + 16},${y0} ${x1 - 24},${y1} ${x1},${y1} m-6,-4 l6,4 l-6,4`;
  });
  element("arrows").firstElementChild.setAttribute("d", arrows.join(" "));
}

function draw() {
  const awaited = selected ? selected.waits.flat() : [];
  const stressed = new Set([selected?.id, ...awaited]);
  for (const lane of lanes) drawLane(lane, stressed);
  drawAxis();
  drawArrows(awaited.map((id) => barWithId.get(id)));
}

function addLegend(text, colour, className = "") {
  const entry = element("legend").appendChild(document.createElement("span"));
  const swatch = Object.assign(document.createElement("i"), { className });
  swatch.style.background = colour;
  entry.append(swatch, text);
}

addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);

for (const [task, colour] of [...colours].slice(0, PALETTE.length)) addLegend(task, colour);
for (const [kind, colour] of MOVE_COLOURS) if (moves.some((move) => move.task === kind)) addLegend(kind, colour);
if (allBars.some((bar) => bar.outcome.startsWith("failed"))) addLegend("failed", FAILED);
if (allBars.some((bar) => bar.predicted !== null)) addLegend("predicted time", "var(--ink)", "line");
draw();
