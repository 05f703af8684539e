// Draws a chart of report/charts/ for the page: cut to the filters, fitted to its width, and in the theme's colours.
"use strict";
const Charts = (() => {
  const NARROW = 640, LEAST_CARD_WIDTH = 72, WIDEST_BAR = 64, TEXT_HEIGHT = 15;
  const tooltip = document.getElementById("tooltip");
  const ruler = document.createElement("canvas").getContext("2d");
  const hasTouch = matchMedia("(any-pointer: coarse)");

  // Chart text is escaped for plotly. A parsed document runs nothing, and only its text is used.
  const textOf = (markup) => new DOMParser().parseFromString(markup, "text/html").body.textContent;
  const element = (name, properties) => Object.assign(document.createElement(name), properties);

  function recoloured(chart, swaps) {
    const swap = (key, value) =>
      /color$|shadow/.test(key) && typeof value === "string"
        ? value.replace(/#\w{6}/g, (colour) => swaps[colour] ?? colour)
        : value;
    return JSON.parse(JSON.stringify(chart), swap);
  }

  // What names no trials, such as the whole run's frontier, stays as the mark to compare with.
  function narrowed(trace, chosen, most) {
    if (!trace.customdata) return trace;
    const isKept = (numbers) => !numbers.length || numbers.some((number) => chosen.has(number));
    const kept = trace.customdata.flatMap((numbers, index) => (isKept(numbers) ? [index] : []));
    const cut = (value) => {
      if (Array.isArray(value)) return kept.slice(0, most).map((index) => value[index]);
      if (typeof value !== "object") return value;
      return Object.fromEntries(Object.entries(value).map(([key, each]) => [key, cut(each)]));
    };
    return { ...cut(trace), matches: kept.length };
  }

  function keepUsedLabels(axis, labels) {
    const used = new Set(labels);
    axis.categoryarray = axis.categoryarray.filter((label) => used.has(label));
    return axis.categoryarray.length;
  }

  function wrapped(label, width) {
    const lines = [];
    for (const word of label.split(" ")) {
      if (lines.length && ruler.measureText(`${lines.at(-1)} ${word}`).width <= width) lines.push(`${lines.pop()} ${word}`);
      else lines.push(word);
    }
    return lines;
  }

  // Left to plotly, the range would depend on the chart's width, and end on the longest bar or on the budget's line.
  function fitStacks(data, layout) {
    const totals = data[0].x.map((_, index) => data.reduce((sum, trace) => sum + trace.x[index], 0));
    const longest = Math.max(...totals, ...layout.shapes.map((line) => line.x0));
    Object.assign(layout.xaxis, { range: [0, 1.05 * longest], nticks: 7, tickangle: 0 });
  }

  // A line for each label, which wraps above it. Returns the height of the lines.
  function fitLines(data, layout, width) {
    const axis = layout.yaxis, count = keepUsedLabels(axis, data.flatMap((trace) => trace.y));
    ruler.font = `${axis.tickfont.size}px ${layout.font.family}`;
    const labels = axis.categoryarray.map((label) => wrapped(label, width - 26));
    const deepest = Math.max(...labels.map((lines) => lines.length)), step = 25 + TEXT_HEIGHT * deepest;
    axis.tickvals = axis.categoryarray;
    axis.ticktext = labels.map((lines) => " <br>".repeat(deepest - lines.length) + lines.join("<br>"));
    axis.ticklabelshift = Math.round(8 + (TEXT_HEIGHT * deepest) / 2);
    axis.range = [count - 1 + 14 / step, 12 / step - 1];
    for (const trace of data) if (trace.type === "bar") trace.width = 14 / step;
    if (layout.barmode === "stack") fitStacks(data, layout);
    return count * step;
  }

  // Cards side by side, or one under another where their names would overprint. Returns the height of the latter.
  function fitCards(data, layout, width) {
    const count = keepUsedLabels(layout.xaxis, data.flatMap((trace) => trace.x));
    const methods = new Set(data.map((trace) => trace.offsetgroup)).size;
    layout.xaxis.range = [-0.5, count - 0.5];
    if (width - 80 >= count * LEAST_CARD_WIDTH) {
      layout.bargap = Math.max(0.2, 1 - (WIDEST_BAR * methods * count) / width);
      layout.xaxis.tickangle = 0;
      layout.xaxis.tickfont = { size: 11 };
      return undefined;
    }
    for (const trace of data) {
      Object.assign(trace, { x: trace.y, y: trace.x, error_x: trace.error_y, error_y: undefined, orientation: "h" });
    }
    [layout.xaxis, layout.yaxis] = [layout.yaxis, layout.xaxis];
    Object.assign(layout.yaxis, { title: undefined, range: [count - 0.5, -0.5], dtick: 1 });
    return count * Math.max(40, 12 + 9 * methods);
  }

  // The budget's label stands on the side of its line that has more room.
  function placeBudgetLabel({ annotations, xaxis: { range } }) {
    const label = annotations.find(({ name }) => name === "budget");
    if (label) label.xanchor = label.x < (range[0] + range[1]) / 2 ? "left" : "right";
  }

  // plotly's own tooltip is cut off at the chart's edge.
  function showTooltip({ points: [point], event }) {
    const lines = point.hovertext.split("<br>").map((line, index) => element(index ? "div" : "b", { textContent: textOf(line) }));
    tooltip.replaceChildren(...lines);
    tooltip.hidden = false;
    const { offsetWidth: width, offsetHeight: height } = tooltip, { clientX: x, clientY: y } = event;
    tooltip.style.left = `${Math.max(4, Math.min(x + 14, document.documentElement.clientWidth - width - 4))}px`;
    tooltip.style.top = `${Math.max(4, y + 18 + height < innerHeight ? y + 18 : y - height - 14)}px`;
  }
  const hideTooltip = () => (tooltip.hidden = true);
  // A finger leaves as soon as it has tapped, so its tooltip stays until the next touch.
  let isFinger = false;
  addEventListener("scroll", hideTooltip);
  addEventListener("pointerdown", hideTooltip, true);
  addEventListener("pointerover", ({ pointerType }) => (isFinger = pointerType === "touch"), true);

  // The legend is HTML, so that it wraps. An entry hides its own traces.
  function fillLegend(legend, data, hidden, redraw) {
    const groupOf = (trace) => trace.legendgroup ?? trace.name;
    const focused = legend.contains(document.activeElement) && document.activeElement.textContent;
    const entry = (trace) => {
      const group = groupOf(trace), button = element("button", { type: "button", textContent: textOf(trace.name) });
      const mark = trace.marker ? [trace.marker.symbol ?? "square"].flat()[0] : "line";
      button.dataset.mark = mark;
      button.style.setProperty("--colour", (trace.marker ?? trace.line).color);
      button.setAttribute("aria-pressed", !hidden.has(group));
      button.onclick = () => (hidden.delete(group) || hidden.add(group), redraw());
      return button;
    };
    legend.replaceChildren(...data.filter((trace) => trace.showlegend !== false).map(entry));
    [...legend.children].find((button) => button.textContent === focused)?.focus();
    for (const trace of data) trace.visible = !hidden.has(groupOf(trace));
  }

  // Returns the function that draws it. That gives the number of lines that matched the filters.
  function mount(section, chart) {
    const { text, subtitle } = chart.layout.title, hidden = new Set();
    const note = element("p", { className: "note" }), legend = element("div", { className: "legend" });
    const plot = element("div", { className: "plot" }), more = element("p", { className: "more", hidden: true });
    section.append(element("h2", { textContent: textOf(text) }), note, legend, plot, more);
    section.hidden = false;

    return function draw(chosen, swaps, most) {
      const { data: whole, layout } = recoloured(chart, swaps);
      const data = whole.map((trace) => narrowed(trace, chosen, most)).filter((trace) => trace.x.length);
      const isEmpty = !data.some((trace) => trace.customdata);
      note.textContent = isEmpty ? "Nothing that matches the filters is in this chart." : textOf(subtitle.text);
      plot.hidden = legend.hidden = isEmpty;
      if (isEmpty) return 0;

      const width = plot.clientWidth, isNarrow = width < NARROW;
      const fit = layout.yaxis.type === "category" ? fitLines : layout.xaxis.type === "category" ? fitCards : undefined;
      const height = fit?.(data, layout, width) ?? (isNarrow ? 280 : 340);
      placeBudgetLabel(layout);
      const margin = { l: 6, r: 14, t: layout.annotations.length ? 22 : 4, b: 48 };
      // A drag on a touch screen must scroll the page.
      const zooms = !(fit || isNarrow || hasTouch.matches);
      Object.assign(layout, { title: undefined, showlegend: false, dragmode: zooms && "zoom", margin, width });
      layout.height = height + margin.t + margin.b;
      fillLegend(legend, data, hidden, () => draw(chosen, swaps, most));
      for (const trace of data) if (trace.hoverinfo === "text") trace.hoverinfo = "none";
      // A fixed list of buttons: plotly's own includes one that uploads the chart.
      const buttons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]], isNew = !plot.on;
      Plotly.react(plot, data, layout, { displaylogo: false, displayModeBar: zooms && "hover", modeBarButtons: buttons });
      if (isNew) {
        plot.on("plotly_hover", showTooltip);
        plot.on("plotly_click", showTooltip);
        plot.on("plotly_unhover", () => isFinger || hideTooltip());
      }
      return Math.max(...data.map((trace) => trace.matches ?? 0));
    };
  }

  return { mount, element };
})();
