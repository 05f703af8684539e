// The filters, the table's order, the copy buttons and the theme.
(() => {
  const MOST_ROWS = matchMedia("(max-width: 860px)").matches ? 8 : 15;
  const { element } = Charts, byId = (id) => document.getElementById(id), root = document.documentElement;
  const { charts, mostBars, inTheDark, filters, noun } = JSON.parse(byId("data").textContent);
  const form = byId("filters"), body = document.querySelector("#trials tbody"), rows = [...body.rows];
  // A chart that has nothing to show of the whole run is left out.
  const drawers = Object.entries(charts)
    .filter(([, chart]) => !chart.layout.annotations.some(({ name }) => name === "notice"))
    .map(([name, chart]) => [name, Charts.mount(byId(name), chart)]);
  const unfolded = new Set();

  const selects = filters.map(({ name, options }) => {
    const select = element("select", { name }), label = element("label");
    select.append(new Option("any", ""), ...options.map(([value], index) => new Option(value, index)));
    label.append(name, select);
    byId("fields").append(label);
    return select;
  });

  function chosenTrials() {
    let numbers = rows.map((row) => Number(row.dataset.trial));
    selects.forEach((select, index) => {
      select.classList.toggle("set", select.value !== "");
      if (select.value === "") return;
      const having = new Set(filters[index].options[select.value][1]);
      numbers = numbers.filter((number) => having.has(number));
    });
    return new Set(numbers);
  }

  // On a phone the fields fold away, so each filter that is set has a button that names it and clears it.
  function drawChosen() {
    const chip = (select) => {
      const textContent = `${select.name}: ${select.selectedOptions[0].text}`;
      return element("button", { type: "button", textContent, onclick: () => ((select.value = ""), refilter()) });
    };
    byId("chosen").replaceChildren(...selects.filter((select) => select.value !== "").map(chip));
  }

  // A table that is too wide for its place becomes a block for each row, with the headings beside the figures.
  function fitTables() {
    for (const frame of document.querySelectorAll(".table")) {
      frame.classList.remove("stacked");
      frame.classList.toggle("stacked", frame.scrollWidth > frame.clientWidth);
    }
  }
  for (const cell of document.querySelectorAll(".table td")) {
    cell.dataset.name = cell.closest("table").tHead?.rows[0].cells[cell.cellIndex].textContent ?? "";
  }
  addEventListener("toggle", fitTables, true);

  // Whatever is cut short says so.
  function offerTheRest(name, most, count, redraw) {
    const line = byId(name).querySelector(".more"), isAll = unfolded.has(name);
    const button = line.querySelector("button") ?? element("button", { type: "button" });
    if (!button.isConnected) line.append(element("span"), button);
    line.hidden = count <= most;
    line.firstChild.textContent = isAll ? `All ${count} are shown.` : `The first ${most} of ${count} are shown.`;
    button.textContent = isAll ? "Show fewer" : "Show all";
    button.onclick = () => (unfolded.delete(name) || unfolded.add(name), redraw());
  }

  function drawTable() {
    const chosen = chosenTrials();
    let room = unfolded.has("trials") ? Infinity : MOST_ROWS;
    for (const row of body.rows) row.hidden = !(chosen.has(Number(row.dataset.trial)) && room-- > 0);
    offerTheRest("trials", MOST_ROWS, chosen.size, drawTable);
  }

  function draw() {
    const chosen = chosenTrials(), isEmpty = rows.length > 0 && chosen.size === 0;
    byId("count").textContent = `${chosen.size} of ${rows.length} ${noun}`;
    byId("empty").hidden = !isEmpty;
    byId("results").hidden = isEmpty;
    drawChosen();
    fitTables();
    drawTable();
    for (const [name, drawChart] of isEmpty ? [] : drawers) {
      const most = name === "memory" && !unfolded.has(name) ? mostBars : Infinity;
      const count = drawChart(chosen, root.dataset.theme === "dark" ? inTheDark : {}, most);
      if (name === "memory") offerTheRest(name, mostBars, count, draw);
    }
  }

  // Fewer trials make a shorter page, which can leave the filters and what they matched above the screen.
  function refilter() {
    draw();
    if (form.getBoundingClientRect().top < 0) form.parentElement.scrollIntoView();
  }

  // A row with no figure comes last, in either direction.
  function sortBy(heading) {
    const was = heading.getAttribute("aria-sort"), cell = (row) => row.cells[heading.cellIndex];
    const falls = was ? was === "ascending" : heading.textContent.startsWith("tokens/s"), sign = falls ? -1 : 1;
    const collator = new Intl.Collator("en", { numeric: true });
    const compare = (one, other) => {
      const [a, b] = [one.dataset.sort, other.dataset.sort];
      if (a === undefined) return sign * collator.compare(one.textContent, other.textContent);
      return a === "" || b === "" ? (a === "") - (b === "") : sign * (a - b);
    };
    for (const each of heading.parentElement.cells) each.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", falls ? "descending" : "ascending");
    body.append(...[...rows].sort((one, other) => compare(cell(one), cell(other))));
    drawTable();
  }

  for (const heading of document.querySelectorAll("#trials th")) {
    const button = element("button", { type: "button", onclick: () => sortBy(heading) });
    button.append(...heading.childNodes);
    heading.append(button);
  }
  document.querySelector("#trials th:last-child").setAttribute("aria-sort", "ascending");

  // A page served over plain http has no clipboard object, and a browser may refuse it.
  async function copy(code) {
    try {
      await navigator.clipboard.writeText(code.textContent);
      return true;
    } catch {
      getSelection().selectAllChildren(code);
      return document.execCommand("copy");
    }
  }

  for (const button of document.querySelectorAll(".code button")) {
    button.hidden = false;
    button.onclick = async () => {
      button.textContent = (await copy(button.parentElement.querySelector("code"))) ? "Copied" : "Selected: copy it now";
      setTimeout(() => (button.textContent = "Copy"), 3000);
    };
  }

  function setTheme(isDark) {
    root.dataset.theme = isDark ? "dark" : "light";
    Object.assign(byId("theme"), { hidden: false, textContent: isDark ? "Light theme" : "Dark theme" });
    draw();
  }
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
  byId("theme").onclick = () => setTheme(root.dataset.theme !== "dark");

  form.hidden = rows.length === 0;
  form.addEventListener("change", refilter);
  // The event comes before the fields are cleared.
  form.addEventListener("reset", () => setTimeout(draw));
  byId("unfold").onclick = ({ target }) => {
    const isOpen = form.classList.toggle("open");
    target.setAttribute("aria-expanded", isOpen);
    target.textContent = isOpen ? "Done" : "Filters";
    byId("fields").scrollIntoView({ block: "nearest" });
  };
  setTheme(prefersDark.matches);

  // A phone's height changes as it scrolls, which is no reason to draw again.
  let width = document.body.clientWidth;
  new ResizeObserver(() => {
    if (width === document.body.clientWidth) return;
    width = document.body.clientWidth;
    requestAnimationFrame(draw);
  }).observe(document.body);
})();
