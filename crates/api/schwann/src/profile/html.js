// Names come from the model, so they enter the page only as text nodes.
"use strict";
const { report, medianRuns } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#3b7ddd", "#f08c2e", "#3aa76d", "#d94f5c", "#9467d6", "#20a7b5", "#c9a81e"], OTHER = "#98a2b3";

function make(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value; else node.setAttribute(name, value);
  }
  for (const child of children.flat(3)) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => make(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  make(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const scaled = units => value => {
  const [size, unit] = units.find(([size]) => value >= size) ?? units.at(-1);
  return `${+(value / size).toPrecision(3)} ${unit}`;
};
const time = scaled([[1, "s"], [1e-3, "ms"], [1e-6, "µs"]]);
const bytes = scaled([[1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]);
const percent = share => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const title = section => section.phase === "run" ? section.model : `${section.model}, ${section.phase}`;
const largest = values => values.reduce((most, value) => Math.max(most, value), 0);
const card = (heading, remark, ...content) => html("section", {}, html("h2", {}, heading), html("p", {}, remark), content);
const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
const gridLine = (x1, y1, x2, y2) => svg("line", { class: "grid", x1, y1, x2, y2 });

// Round numbers from `from` up to `to`.
function ticks(from, to, count) {
  const rough = (to - from) / count || 1, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find(factor => factor * power >= rough), first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, index) => (first + index) * step);
}

function choose(step, scrolls) {
  for (const node of document.querySelectorAll("[data-step]")) node.classList.toggle("chosen", +node.dataset.step === step);
  if (scrolls) document.querySelector("tr.chosen")?.scrollIntoView({ block: "nearest" });
}

class View {
  constructor(index) {
    [this.section, this.run] = [report.sections[index], medianRuns[index]];
    this.colours = new Map(this.section.kernels.map(({ kernel }, rank) => [kernel, COLOURS[rank] ?? OTHER]));
  }

  // A shape that stands for a step.
  mark(tag, attributes, index, remark) {
    const step = this.section.steps[index], lines = [`${index}. ${step.kernel} [${step.shape.join(", ")}]`, remark, ...step.nodes];
    const own = { fill: this.colours.get(step.kernel), "data-step": index, onclick: () => choose(index, true) };
    return svg(tag, { ...own, ...attributes }, svg("title", {}, lines.join("\n")));
  }

  figures() {
    const { total, steps, peak_gflops, bandwidth_gb_per_second } = this.section;
    return html("div", { class: "figures" }, [
      [time(total.seconds), `in ${steps.length} steps`],
      [`${total.gflops.toFixed(1)} GFLOP/s`, `float32 peak ${peak_gflops.toFixed(0)}`],
      [`${total.gb_per_second.toFixed(1)} GB/s`, `memory gives ${bandwidth_gb_per_second.toFixed(1)}`],
      [percent(total.share_of_roof), "of the roofline"],
      [bytes(this.temporaryBytes()), "of temporaries"],
    ].map(([figure, remark]) => html("div", {}, html("b", {}, figure), remark)));
  }

  temporaryBytes() {
    return largest(this.run.flatMap(step => step.temporaries.map(({ offset, bytes }) => offset + bytes)));
  }

  timeline() {
    const [WIDTH, LEFT, ROW] = [1200, 60, this.section.threads > 8 ? 12 : 26], origin = this.run[0]?.start ?? 0;
    const end = largest(this.run.map(step => step.start + step.seconds - origin)) || 1e-6;
    const threads = 1 + largest(this.run.flatMap(step => step.spans.map(([thread]) => thread))), height = threads * ROW;
    const plot = svg("svg", { id: "timeline", viewBox: `0 0 ${WIDTH} ${height + 18}` });
    let [from, to] = [0, end];
    const draw = () => {
      const x = seconds => LEFT + (WIDTH - LEFT) * Math.min(Math.max((seconds - from) / (to - from), 0), 1);
      const spans = this.run.flatMap((step, index) => step.spans.map(([thread, span]) => {
        const [start, stop] = span.map(seconds => seconds - origin);
        const box = { x: x(start), width: Math.max(x(stop) - x(start), 0.3), y: thread * ROW, height: ROW - 3 };
        return stop < from || start > to ? [] : this.mark("rect", box, index, time(stop - start));
      }));
      const axis = ticks(from, to - (to - from) / 40, 10).map(at => [gridLine(x(at), 0, x(at), height + 3), label(x(at), height + 15, "middle", time(at))]);
      const names = Array.from({ length: threads }, (_, thread) => label(0, (thread + 0.6) * ROW, "start", `thread ${thread}`));
      plot.replaceChildren();
      make(plot, {}, [axis, names, spans]);
    };
    plot.onwheel = event => {
      event.preventDefault();
      const box = plot.getBoundingClientRect(), share = ((event.clientX - box.left) / box.width * WIDTH - LEFT) / (WIDTH - LEFT);
      const span = Math.min(Math.max((to - from) * 1.002 ** event.deltaY, 1e-6), end);
      from = Math.min(Math.max(from + share * (to - from - span) + event.deltaX * span / WIDTH, 0), end - span);
      to = from + span;
      draw();
    };
    draw();
    const legend = this.section.kernels.slice(0, COLOURS.length).map(({ kernel, share_of_run }) =>
      html("span", {}, this.swatch(kernel), `${kernel} ${percent(share_of_run)}`));
    return card("Timeline", "The median run. A gap is a thread that waits. Scroll to zoom.", plot, html("div", { class: "legend" }, legend));
  }

  roofline() {
    const { steps, peak_gflops: peak, bandwidth_gb_per_second: bandwidth } = this.section, ridge = peak / bandwidth;
    const points = steps.map((step, index) => [step.flops / step.bytes, step.gflops, index]).filter(([across, up]) => isFinite(across) && up > 0);
    const decades = values => [Math.floor(Math.log10(1 / largest(values.map(value => 1 / value)))), Math.ceil(Math.log10(largest(values)))];
    const [across, up] = [decades([ridge / 3, ridge * 3, ...points.map(point => point[0])]), decades([peak / 3, peak * 1.1, ...points.map(point => point[1])])];
    const scale = ([low, high], start, stop) => value => start + (stop - start) * (Math.log10(value) - low) / (high - low);
    const [x, y] = [scale(across, 45, 570), scale(up, 235, 10)];
    const powers = ([low, high]) => Array.from({ length: high - low + 1 }, (_, index) => +`1e${low + index}`);
    const left = Math.max(10 ** across[0], 10 ** up[0] / bandwidth);
    return card("Roofline", "GFLOP/s of each matmul against its FLOP for each byte. The area is its time.",
      svg("svg", { id: "roofline", viewBox: "0 0 590 255" },
        powers(across).map(at => [gridLine(x(at), 10, x(at), 235), label(x(at), 250, "middle", `${at}`)]),
        powers(up).map(at => [gridLine(45, y(at), 570, y(at)), label(40, y(at) + 4, "end", `${at}`)]),
        svg("polyline", { class: "roof", points: [x(left), y(left * bandwidth), x(ridge), y(peak), 570, y(peak)].join(" ") }),
        label(566, y(peak) - 5, "end", "float32 peak"),
        points.map(([across, up, index]) => {
          const circle = { cx: x(across), cy: y(up), r: 2 + 22 * Math.sqrt(steps[index].share_of_run), opacity: 0.6 };
          return this.mark("circle", circle, index, `${up.toFixed(1)} GFLOP/s, ${percent(steps[index].share_of_roof)} of the roofline`);
        })));
  }

  memory() {
    const top = this.temporaryBytes() || 1, x = step => 55 + 525 * step / (this.run.length || 1), y = offset => 235 - 225 * offset / top;
    return card("Memory plan", "Where each temporary lies, and for which steps.",
      svg("svg", { id: "memory", viewBox: "0 0 590 255" },
        ticks(0, top, 5).map(at => [gridLine(55, y(at), 580, y(at)), label(50, y(at) + 4, "end", bytes(at))]),
        ticks(0, this.run.length, 8).filter(Number.isInteger).map(at => label(x(at), 250, "middle", `${at}`)),
        this.run.map((step, index) => step.temporaries.map(own => {
          const box = { x: x(index), width: x(own.steps) - x(0), y: y(own.offset + own.bytes), height: Math.max(y(0) - y(own.bytes) - 0.5, 0.5) };
          return this.mark("rect", { ...box, opacity: 0.8 }, index, bytes(own.bytes));
        }))));
  }

  swatch(kernel) {
    return html("i", { style: `background: ${this.colours.get(kernel)}` });
  }

  table() {
    const rate = value => value > 0 ? value.toFixed(1) : "";
    // A heading, a value to sort by, and how to show it. Text has no third.
    const columns = [
      ["step", step => step.index, String],
      ["time", step => step.seconds, time],
      ["share", step => step.share_of_run, percent],
      ["GFLOP/s", step => step.gflops, rate],
      ["bytes", step => step.bytes, bytes],
      ["GB/s", step => step.gb_per_second, rate],
      ["of roof", step => step.share_of_roof, percent],
      ["kernel", step => step.kernel],
      ["shape", step => `[${step.shape.join(", ")}]`],
      ["layers", step => step.nodes.join(", ")],
    ];
    const rows = this.section.steps.map((own, index) => {
      const step = { ...own, index }, values = columns.map(([, value]) => value(step));
      const cells = columns.map(([name, , show], column) => show
        ? html("td", {}, show(values[column]))
        : html("td", { class: "text", title: values[column] }, name === "kernel" ? this.swatch(step.kernel) : [], values[column]));
      return { values, node: html("tr", { "data-step": index, onclick: () => choose(index) }, cells) };
    });
    const body = html("tbody"), sort = (column, descends) => {
      headings.forEach((heading, own) => heading.ariaSort = own !== column ? "none" : descends ? "descending" : "ascending");
      rows.sort(({ values: { [column]: a } }, { values: { [column]: b } }) => (a < b ? -1 : +(a > b)) * (descends ? -1 : 1));
      for (const row of rows) body.append(row.node);
    };
    const headings = columns.map(([name, , show], column) => {
      const onclick = () => sort(column, headings[column].ariaSort === "none" ? column > 0 && !!show : headings[column].ariaSort === "ascending");
      return html("th", { class: show ? "" : "text" }, html("button", { onclick }, name));
    });
    const oninput = ({ target }) => rows.forEach(row => row.node.hidden = !row.node.textContent.toLowerCase().includes(target.value.toLowerCase()));
    sort(1, true);
    return card("Steps", "Medians over the runs. Narrow arithmetic and data in a cache can take a step above the roofline.",
      html("input", { type: "search", placeholder: "Filter by kernel or layer", "aria-label": "Filter", oninput }),
      html("div", { class: "scroll" }, html("table", {}, html("thead", {}, html("tr", {}, headings)), body)));
  }
}

function show(index) {
  const view = new View(index), { precision, device, isa, threads, runs } = view.section;
  const processor = device === "cpu" ? `${isa} · ${threads} thread${threads > 1 ? "s" : ""}` : device;
  const tabs = report.sections.map((section, own) => html("button", { "aria-pressed": own === index, onclick: () => show(own) }, title(section)));
  const dropped = report.dropped_runs ? ` · ${report.dropped_runs} later runs were not recorded` : "";
  document.title = `${title(view.section)} · schwann profile`;
  document.body.replaceChildren(
    html("h1", {}, title(view.section)),
    html("p", {}, `${precision} · ${processor} · ${runs} run${runs > 1 ? "s" : ""}${dropped}`),
    tabs.length > 1 ? html("nav", {}, tabs) : "",
    view.figures(), view.timeline(), html("div", { class: "pair" }, view.roofline(), view.memory()), view.table());
}

if (report.sections.length) show(0); else document.body.append(html("p", {}, "No run was recorded."));
