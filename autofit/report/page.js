"use strict";
(() => {
  const { charts, sizes, filters } = JSON.parse(document.getElementById("data").textContent);
  const form = document.getElementById("filters");
  const tableRows = [...document.querySelectorAll("#trials tbody tr")];
  // A fixed list of buttons: plotly's own includes one that uploads the chart.
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };

  const selects = filters.map(({ name, options }) => {
    const select = document.createElement("select");
    select.name = name;
    select.append(new Option("any", ""), ...options.map(([value], index) => new Option(value, index)));
    const label = document.createElement("label");
    label.append(name, select);
    form.insertBefore(label, document.getElementById("status"));
    return select;
  });

  function chosenTrials() {
    let numbers = tableRows.map((row) => Number(row.dataset.trial));
    selects.forEach((select, index) => {
      select.classList.toggle("set", select.value !== "");
      if (select.value === "") return;
      const having = new Set(filters[index].options[select.value][1]);
      numbers = numbers.filter((number) => having.has(number));
    });
    return new Set(numbers);
  }

  // A trace that names no trials, which is the whole run's frontier, stays as the mark to compare with.
  function narrowed(trace, chosen, most) {
    if (!trace.customdata) return trace;
    const kept = trace.customdata
      .flatMap((numbers, index) => (numbers.some((number) => chosen.has(number)) ? [index] : []))
      .slice(0, most);
    const cut = (fields) =>
      Object.fromEntries(
        Object.entries(fields).map(([key, value]) => [key, Array.isArray(value) ? kept.map((i) => value[i]) : value]),
      );
    return { ...cut(trace), marker: cut(trace.marker ?? {}) };
  }

  function draw() {
    const chosen = chosenTrials();
    for (const row of tableRows) row.hidden = !chosen.has(Number(row.dataset.trial));
    document.getElementById("count").textContent = `${chosen.size} of ${tableRows.length} trials`;
    for (const [name, chart] of Object.entries(charts)) {
      const data = chart.data.map((trace) => narrowed(trace, chosen, name === "memory" ? sizes.mostBars : Infinity));
      const layout = structuredClone(chart.layout);
      if (layout.yaxis.type === "category") {
        const lines = new Set(data.flatMap((trace) => trace.y)).size;
        layout.height = sizes.frameHeight + sizes.lineHeight * Math.max(lines, 3);
      }
      document.getElementById(name).style.height = `${layout.height}px`;
      Plotly.react(name, data, layout, config);
    }
  }

  form.addEventListener("change", draw);
  // The event comes before the fields are cleared.
  form.addEventListener("reset", () => setTimeout(draw));
  draw();
})();
