// Sorts and filters the table of all nodes. It only moves and hides the rows that the page came with.
"use strict";

const byId = (id) => document.getElementById(id);
const table = byId("nodes");
const rows = [...table.tBodies[0].rows];
const headings = [...table.tHead.rows[0].cells];
const statusOf = (row) => row.cells[row.cells.length - 1].textContent;
const collator = new Intl.Collator("en", { numeric: true });

function filter() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const status = byId("status").value;
  for (const row of rows) {
    const names = [1, 2, 3].map((column) => row.cells[column].textContent.toLowerCase()).join(" ");
    const hasStatus = !status || (status === "failing" ? statusOf(row) !== "ok" : statusOf(row) === status);
    row.hidden = !(hasStatus && words.every((word) => names.includes(word)));
  }
  byId("count").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length} nodes`;
}

// Errors start with the largest, and all else with the least. Empty cells come last either way.
function sort(heading) {
  const current = heading.getAttribute("aria-sort");
  const descending = current ? current === "ascending" : heading.classList.contains("error");
  const keys = rows.map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, text: cell.textContent, number: Number(cell.dataset.value) };
  });
  const order = (a, b) => (Number.isNaN(a.number) ? collator.compare(a.text, b.text) : Math.sign(a.number - b.number) || 0);
  keys.sort((a, b) => (a.text === "") - (b.text === "") || (descending ? order(b, a) : order(a, b)));
  table.tBodies[0].replaceChildren(...keys.map((key) => key.row));
  for (const other of headings) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
}

for (const heading of headings) {
  heading.replaceChildren(Object.assign(document.createElement("button"), { textContent: heading.textContent }));
  heading.onclick = () => sort(heading);
}
headings[0].setAttribute("aria-sort", "ascending");
byId("status").append(...[...new Set(rows.map(statusOf))].sort().map((status) => new Option(status)));
byId("filters").hidden = false;
byId("filters").oninput = filter;
byId("filters").onsubmit = (event) => event.preventDefault();
filter();
