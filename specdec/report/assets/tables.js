// Sorting and CSV. A cell whose text is rounded has its full value in data-value.

const PRINTED_CHARACTERS = 155; // across A4
const valueOf = (cell) => cell.dataset.value ?? cell.textContent;

function compareValues(a, b) {
  return isNaN(a) || isNaN(b) ? a.localeCompare(b, "en", { numeric: true }) : a - b;
}

// In characters, with the padding: a column's longest word, unless it is of those that may break anywhere.
function narrowest(cells) {
  if (cells.some((cell) => cell.matches(".lengthy, .long, .settings td"))) return 20;
  if (cells.at(-1).matches("tbody th")) return 6 + Math.min(20, Math.max(...cells.map((cell) => cell.textContent.length)));
  return 1 + Math.max(...cells.flatMap((cell) => cell.innerHTML.split(/\s|<.*?>/)).map((word) => word.length));
}

for (const table of $$("table")) {
  const [key, headings, rows] = [`sort.${table.id}`, [...table.tHead.rows[0].cells], [...table.tBodies[0].rows]];
  let drawn = null;

  painters.push(() => {
    if (drawn === view.get(key)) return;
    drawn = view.get(key);
    const [, direction, heading] = drawn?.match(/^(ascending|descending):(.*)/s) ?? [];
    const column = headings.findIndex((cell) => cell.textContent === heading);
    const order = (...pair) => {
      const [a, b] = pair.map((row) => valueOf(row.cells[column]));
      return !a || !b ? !a - !b : compareValues(a, b) * (direction === "ascending" ? 1 : -1); // empty cells go last
    };
    table.tBodies[0].append(...(column < 0 ? rows : rows.toSorted(order)));
    headings.forEach((cell, index) => (cell.ariaSort = index === column ? direction : null));
  });

  for (const button of $$("thead button", table)) {
    const cell = button.parentElement;
    const turns = cell.matches(".words") ? ["ascending", "descending"] : ["descending", "ascending"];
    button.onclick = () => {
      const direction = turns[turns.indexOf(cell.ariaSort) + 1];
      change(button, { [key]: direction && `${direction}:${cell.textContent}` });
    };
  }

  const card = table.closest(".card");
  const visible = (parts) => [...parts].filter((part) => !(part.hidden && "run" in part.dataset));
  card.querySelector("[value=csv]").onclick = () =>
    downloadCsv(card.dataset.title, visible(table.rows).map((row) => visible(row.cells).map(valueOf)));

  // On paper, a table that is too wide becomes a list in which each value has its heading.
  addEventListener("beforeprint", () => {
    const widths = headings.map((cell, index) => (cell.hidden ? 0 : narrowest([cell, ...rows.map((row) => row.cells[index])])));
    const wide = widths.reduce((sum, width) => sum + width) > PRINTED_CHARACTERS;
    if (!table.classList.toggle("listed", wide && !table.matches(".grid"))) return;
    for (const row of rows) headings.forEach((cell, index) => (row.cells[index].dataset.heading = cell.textContent));
  });
}

for (const details of $$("details:has(table)")) {
  painters.push(() => (details.open = view.has(details.id)));
  details.firstElementChild.onclick = (event) => {
    event.preventDefault();
    change(details, { [details.id]: !details.open });
  };
}
