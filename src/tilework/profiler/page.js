"use strict";
// Names come from models, so they enter the page only as text nodes and plain attributes.
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const totalTime = sum(data.steps, (step) => step.time);
const totalSamples = sum(data.steps, (step) => step.samples);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS($("#roofline").namespaceURI, tag), attributes, children);
const cells = (...texts) => texts.map((text) => html("td", {}, text));

function replaceAll(parent, nodes) {
  parent.replaceChildren();
  for (const node of nodes) parent.append(node);
}

function duration(nanoseconds) {
  const [size, unit] = [[1e9, "s"], [1e6, "ms"]].find(([least]) => nanoseconds >= least) ?? [1e3, "\u00b5s"];
  return `${(nanoseconds / size).toFixed(nanoseconds < 100 * size ? 2 : 1)} ${unit}`;
}
const percent = (share) => (share ? `${(100 * share).toFixed(1)}%` : "");
const rate = (value) => (value ? value.toFixed(1) : "");
const fileName = (path) => path.split("/").pop();
const lineName = (file, line, inFunction) => `${file}:${line}@${inFunction}`;
const shortName = (name) => (/:\d+@[^@]+$/.test(name) ? fileName(name) : name);
const heat = (samples, most) => `background: rgb(var(--heat) / ${samples ? 0.08 + (0.6 * samples) / most : 0})`;

// The flame graph. A frame is as wide as its time, and the lines of a step share it by their samples.

const ROW_HEIGHT = 22;
const NARROWEST = 0.0005;

function colour(frame) {
  if (frame.name.startsWith("<waiting")) return "hsl(220 10% 78%)";
  const key = frame.isStep ? frame.name.split("[").pop() : frame.name;
  const hash = [...key].reduce((value, letter) => (value * 31 + letter.codePointAt(0)) % 997, 7);
  if (frame.isStep) return `hsl(${165 + (hash % 90)} 62% 76%)`;
  return frame.time ? "hsl(220 25% 86%)" : `hsl(${12 + (hash % 38)} 92% 72%)`;
}

function drawFlame(path) {
  const boxes = [];
  let deepest = 0;
  function draw(own, left, width, withChildren) {
    const frame = own.at(-1);
    const depth = own.length - 1;
    deepest = Math.max(deepest, depth);
    const amount = frame.time ? `${duration(frame.time)}, ${percent(frame.time / totalTime)}` : `${frame.samples} samples`;
    const style = `left: ${100 * left}%; width: ${100 * width}%; top: ${depth * ROW_HEIGHT}px; background: ${colour(frame)}`;
    const click = () => {
      drawFlame(own);
      const step = own.findLast((each) => each.isStep);
      choose(step && data.steps.find((each) => each.name === step.name), frame.name);
    };
    const label = depth ? shortName(frame.name) : "all";
    boxes.push(html("div", { style, title: `${frame.name}\n${amount}`, click }, width > 0.012 ? label : ""));
    const metric = frame.isStep ? "samples" : "time";
    for (const child of withChildren ? frame.children : []) {
      const part = (width * child[metric]) / frame[metric] || 0;
      if (part >= NARROWEST) draw([...own, child], left, part, true);
      left += part;
    }
  }
  path.forEach((_, depth) => draw(path.slice(0, depth + 1), 0, 1, depth === path.length - 1));
  replaceAll($("#flame"), boxes);
  $("#flame").style.height = `${(deepest + 1) * ROW_HEIGHT}px`;
}

// The table of nodes

const COLUMNS = [
  { title: "Nodes [kernel]", value: (step) => step.name, format: String },
  { title: "Time", value: (step) => step.time, format: duration },
  { title: "Share", value: (step) => step.time / totalTime, format: percent },
  { title: "Runs", value: (step) => step.count, format: String },
  { title: "GFLOP/s", value: (step) => step.flops / step.time || 0, format: rate },
  { title: "GB/s", value: (step) => step.bytes / step.time || 0, format: rate },
  { title: "Of limit", value: (step) => step.limit ?? 0, format: percent },
];
const order = { column: COLUMNS[1], descending: true };
let chosen;

function drawTable() {
  const headings = COLUMNS.map((column) => {
    const click = () => {
      order.descending = order.column === column ? !order.descending : column !== COLUMNS[0];
      order.column = column;
      drawTable();
    };
    const sorted = order.column === column ? { "aria-sort": order.descending ? "descending" : "ascending" } : {};
    return html("th", sorted, html("button", { click }, column.title));
  });
  replaceAll($("#nodes thead tr"), headings);
  const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  const wanted = $("#search").value.toLowerCase();
  const steps = data.steps.filter((step) => step.name.toLowerCase().includes(wanted));
  steps.sort((a, b) => compare(order.column.value(a), order.column.value(b)) * (order.descending ? -1 : 1));
  const row = (step) =>
    html(
      "tr",
      { title: step.name, class: step === chosen ? "chosen" : "", click: () => choose(step === chosen ? undefined : step) },
      ...cells(...COLUMNS.map((column) => column.format(column.value(step)))),
    );
  replaceAll($("#nodes tbody"), steps.map(row));
}

// The roofline, on logarithmic axes. Operations for each nanosecond are GFLOP/s.

const PLOT = { left: 44, right: 450, top: 10, bottom: 246 };

function axis(values, from, to) {
  const low = Math.floor(Math.log10(values.reduce((a, b) => Math.min(a, b))));
  const high = Math.max(low + 1, Math.ceil(Math.log10(values.reduce((a, b) => Math.max(a, b)))));
  const place = (value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low);
  return { place, ticks: Array.from({ length: high - low + 1 }, (_, at) => Number(`1e${low + at}`)) };
}

function roofs() {
  const hasInt8 = data.steps.some((step) => step.byteFlops);
  return data.devices
    .flatMap((device) => [["float32", device.flops, device.bytes], ["int8", hasInt8 && device.byteFlops, device.bytes]])
    .filter(([, flops, bytes]) => flops && bytes)
    .map(([type, flops, bytes]) => ({ type, flops: flops / 1e9, bytes: bytes / 1e9 }));
}

function drawRoofline() {
  const steps = data.steps.filter((step) => step.flops > 0 && step.bytes > 0 && step.time > 0);
  const text = (x, y, anchor, words, more = {}) => svg("text", { x, y, "text-anchor": anchor, ...more }, words);
  if (!steps.length) return replaceAll($("#roofline"), [text(230, 140, "middle", "No step has both flops and bytes.")]);
  const limits = roofs();
  const across = [...steps.map((step) => step.flops / step.bytes), ...limits.map((roof) => roof.flops / roof.bytes)];
  const x = axis(across, PLOT.left, PLOT.right);
  const y = axis([...steps.map((s) => s.flops / s.time), ...limits.map((roof) => 1.3 * roof.flops)], PLOT.bottom, PLOT.top);
  const parts = [
    ...x.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${x.place(tick)} ${PLOT.top}V${PLOT.bottom}` }),
      text(x.place(tick), PLOT.bottom + 13, tick === x.ticks.at(-1) ? "end" : "middle", tick),
    ]),
    ...y.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${PLOT.left} ${y.place(tick)}H${PLOT.right}` }),
      text(PLOT.left - 4, y.place(tick) + 3, "end", tick),
    ]),
    text((PLOT.left + PLOT.right) / 2, 275, "middle", "Operations for each byte"),
    text(-PLOT.bottom / 2, 10, "middle", "GFLOP/s", { transform: "rotate(-90)" }),
  ];
  for (const roof of limits) {
    const start = Math.max(x.ticks[0], y.ticks[0] / roof.bytes);
    const slope = `M${x.place(start)} ${y.place(start * roof.bytes)}L${x.place(roof.flops / roof.bytes)}`;
    parts.push(svg("path", { class: "roof", d: `${slope} ${y.place(roof.flops)}H${PLOT.right}` }));
  }
  const legend = limits.map((roof) => `${roof.type}: ${roof.flops.toFixed(0)} GFLOP/s, ${roof.bytes.toFixed(0)} GB/s`);
  parts.push(...legend.map((words, at) => text(PLOT.right - 6, PLOT.bottom - 7 - 13 * at, "end", words)));
  for (const step of [...steps.filter((each) => each !== chosen), ...steps.filter((each) => each === chosen)]) {
    const place = { cx: x.place(step.flops / step.bytes), cy: y.place(step.flops / step.time) };
    const look = { r: 2.5 + 12 * Math.sqrt(step.time / totalTime), class: step === chosen ? "chosen" : "" };
    parts.push(svg("circle", { ...place, ...look, click: () => choose(step) }, svg("title", {}, step.name)));
  }
  replaceAll($("#roofline"), parts);
}

// Source and assembly

const heading = (words) => html("tr", { class: "heading" }, html("td", { colspan: 3 }, words));

function reveal(row) {
  const pane = row?.closest(".scroll");
  if (pane) pane.scrollTop = row.offsetTop - pane.clientHeight / 2;
}

function drawSource(steps, wanted) {
  const lines = new Map();
  for (const [file, number, inFunction, samples] of steps.flatMap((step) => step.lines)) {
    const key = `${file}:${number}`;
    lines.set(key, { file, name: lineName(file, number, inFunction), samples: samples + (lines.get(key)?.samples ?? 0) });
  }
  const hottest = [...lines.values()].sort((a, b) => b.samples - a.samples);
  const current = (hottest.find((line) => line.name === wanted) ?? hottest[0])?.name;
  const all = sum(steps, (step) => step.samples);
  const rows = [];
  for (const file of new Set(hottest.map((line) => line.file))) {
    const own = Object.hasOwn(data.sources, file) ? data.sources[file] : [];
    for (const part of own.filter((each) => each.some(([number]) => lines.has(`${file}:${number}`)))) {
      rows.push(heading(fileName(file)));
      for (const [number, words] of part) {
        const line = lines.get(`${file}:${number}`);
        const row = html("tr", { style: heat(line?.samples, hottest[0].samples) }, ...cells(percent(line?.samples / all), number, words));
        const click = () => {
          $("#source .chosen")?.classList.remove("chosen");
          row.classList.add("chosen");
          drawAssembly(steps, line.name);
        };
        if (line) fill(row, { class: line.name === current ? "sampled chosen" : "sampled", title: line.name, click }, []);
        rows.push(row);
      }
    }
  }
  const empty = totalSamples ? "No line has samples." : "Record with --mode pcsampling to see lines.";
  replaceAll($("#source"), rows.length ? rows : [heading(empty)]);
  reveal($("#source .chosen"));
  drawAssembly(steps, current);
}

function drawAssembly(steps, line) {
  const names = new Set(steps.map((step) => step.name));
  const onLine = (kernel) => sum(kernel.instructions, (row) => (row[3] === line ? row[4] : 0));
  const kernels = data.kernels.filter((kernel) => kernel.steps.some((name) => names.has(name)));
  const [kernel] = kernels.sort((a, b) => onLine(b) - onLine(a));
  if (!kernel) return replaceAll($("#assembly"), []);
  const all = sum(kernel.instructions, (row) => row[4]);
  const most = kernel.instructions.reduce((greatest, row) => Math.max(greatest, row[4]), 0);
  const rows = [heading(`${kernel.name}, in ${kernel.steps.length} step${kernel.steps.length > 1 ? "s" : ""}`)];
  let [previous, best] = [-1, { samples: -1 }];
  for (const [number, offset, words, from, samples] of kernel.instructions) {
    if (number !== previous + 1) rows.push(html("tr", {}, ...cells("", "", "\u22ee")));
    const look = { style: heat(samples, most), class: from === line ? "chosen" : "", title: from };
    rows.push(html("tr", look, ...cells(percent(samples / all), offset.toString(16), words)));
    if (from === line && samples > best.samples) best = { samples, row: rows.at(-1) };
    previous = number;
  }
  replaceAll($("#assembly"), rows);
  reveal(best.row);
}

function choose(step, line) {
  chosen = step;
  $("#chosen").textContent = step ? step.name : "All nodes. Click one to see its own lines, and a line to mark its instructions.";
  drawTable();
  drawRoofline();
  drawSource(step ? [step] : data.steps, line);
}

document.title = $("#title").textContent = data.title;
const lost = sum(data.devices, (device) => Number(device.lost));
const gaps = data.devices.map((device) => device.gaps).join("");
$("#summary").textContent = [
  ...data.devices.map((device) => device.name),
  `${duration(totalTime)} in ${data.steps.length} steps`,
  ...(totalSamples || gaps ? [`${totalSamples} samples, ${percent(data.waiting / totalSamples) || "none"} waiting, ${lost} lost${gaps}`] : []),
].join("  \u00b7  ");
$("#search").addEventListener("input", drawTable);
drawFlame([data.tree]);
choose(undefined);
