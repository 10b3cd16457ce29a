// Line plots in SVG. All text goes into the page as text nodes, never as markup.

const PALETTE = ["#3b82f6", "#f59e0b", "#10b981", "#ef4444", "#a855f7", "#06b6d4", "#ec4899", "#84cc16", "#94a3b8"];
const MARGIN = { left: 78, right: 6, top: 6, bottom: 18 };
const MAX_TICK_STEPS = 5;
const DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

/** Returns a function that formats a value with the largest prefix that leaves it at least 1. */
function makeFormatter(name, prefixes = [""], base = 1000, smallest = 1) {
  return (value) => {
    if (!Number.isFinite(value)) return "–";
    if (!value) return "0";
    const power = Math.max(prefixes.findLastIndex((_, i) => value >= 0.9995 * smallest * base ** i), 0);
    return `${DIGITS.format(value / (smallest * base ** power))} ${prefixes[power]}${name}`.trim();
  };
}

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** An axis has ticks, and `normalize` maps a value to its position from 0 to 1. */
function makeLinearAxis(values, roundUp = roundUpDecimal) {
  const maxValue = Math.max(0, ...values) || 1;
  const step = roundUp(maxValue / MAX_TICK_STEPS);
  const steps = Math.ceil(maxValue / step);
  const ticks = Array.from({ length: steps + 1 }, (_, i) => i * step);
  return { ticks, normalize: (value) => value / (steps * step) };
}

function roundUpDecimal(value) {
  const decade = 10 ** Math.floor(Math.log10(value));
  return decade * [1, 2, 5, 10].find((factor) => factor * decade >= value);
}

function makeBinaryAxis(values) {
  return makeLinearAxis(values, (value) => 2 ** Math.max(Math.ceil(Math.log2(value)), 0));
}

function makeLogAxis(values) {
  const powers = values.filter((value) => value > 0).map(Math.log10);
  const low = powers.length ? Math.floor(Math.min(...powers)) : 0;
  const span = Math.max(Math.ceil(Math.max(low, ...powers)) - low, 1);
  const ticks = Array.from({ length: span + 1 }, (_, i) => 10 ** (low + i));
  return { ticks, normalize: (value) => Math.max(Math.log10(value) - low, 0) / span };
}

class Plot {
  /** `colors` lists the names that have a color so far. Plots that share it color a name alike. */
  constructor({ title, format, axis = makeLinearAxis, colors = [] }) {
    Object.assign(this, { format, axis, colors, points: [], seconds: 1, pointer: null });
    this.svg = createSvgElement("svg", { role: "img", "aria-label": title });
    this.legend = createElement("ul");
    this.figure = createElement("figure", {}, createElement("figcaption", {}, title), this.svg, this.legend);
    const trackPointer = (event) => {
      this.pointer = event.type === "pointermove" ? event.clientX - this.svg.getBoundingClientRect().left : null;
      this.draw();
    };
    Object.assign(this.svg, { onpointermove: trackPointer, onpointerleave: trackPointer });
  }

  /** Each point has an `age` in seconds, and `values` by name. Where a value is missing, its line breaks. */
  setPoints(points, seconds) {
    Object.assign(this, { points, seconds });
    this.draw();
  }

  draw() {
    const finite = this.points.flatMap(({ values }) => Object.entries(values).filter(([, v]) => Number.isFinite(v)));
    // A line that is zero throughout carries no information, and would hide others.
    const names = [...new Set(finite.filter(([, value]) => value).map(([name]) => name))];
    const { ticks, normalize } = this.axis(finite.map(([, value]) => value));
    const { width, height } = this.svg.getBoundingClientRect();
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const x = (age) => right - ((right - MARGIN.left) * age) / this.seconds;
    const y = (value) => bottom - (bottom - MARGIN.top) * normalize(value);
    const label = (x, y, anchor, text) => createSvgElement("text", { x, y, "text-anchor": anchor }, text);
    const distance = (point) => Math.abs(x(point.age) - (this.pointer ?? right));
    const pickNearer = (best, point) => (distance(point) < distance(best) ? point : best);
    const selected = this.points.reduce(pickNearer, this.points[0]);

    this.svg.replaceChildren(
      ...(names.length ? ticks : []).flatMap((tick) => [
        createSvgElement("line", { x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) }),
        label(MARGIN.left - 6, y(tick) + 4, "end", this.format(tick)),
      ]),
      ...names.map((name) => createSvgElement("path", { d: this.buildPath(name, x, y), stroke: this.getColor(name) })),
    );
    if (names.length) {
      this.svg.append(label(MARGIN.left, height - 2, "start", `${this.seconds} s ago`));
      this.svg.append(label(right, height - 2, "end", "now"));
    } else {
      this.svg.append(label(width / 2, height / 2, "middle", `None in the last ${this.seconds} s`));
    }
    if (selected && this.pointer !== null) {
      const cursor = { class: "cursor", x1: x(selected.age), x2: x(selected.age), y1: MARGIN.top, y2: bottom };
      this.svg.append(createSvgElement("line", cursor));
    }
    this.legend.replaceChildren(...names.map((name) => this.createLegendEntry(name, selected.values[name])));
  }

  buildPath(name, x, y) {
    const present = this.points.map(({ values }) => Number.isFinite(values[name]));
    const step = ({ age, values }, i) => `${present[i - 1] ? "L" : "M"}${x(age)} ${y(values[name])}h0`;
    return this.points.map((point, i) => (present[i] ? step(point, i) : "")).join("");
  }

  createLegendEntry(name, value) {
    const swatch = createElement("span");
    swatch.style.background = this.getColor(name);
    return createElement("li", {}, swatch, `${name}: `, createElement("b", {}, this.format(value)));
  }

  getColor(name) {
    if (!this.colors.includes(name)) this.colors.push(name);
    return PALETTE[this.colors.indexOf(name) % PALETTE.length];
  }
}
