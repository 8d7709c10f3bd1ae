// The heat map of a conformance run. Text from the data only ever enters the page as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);
const targets = Object.keys(run.summary);
const statuses = Object.keys(run.summary[targets[0]]);
const LISTED_CASES = 100;

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function valuesOf(axis, results) {
  const rank = axis === "dtype" ? (dtype) => run.dtypes.indexOf(dtype) : Number;
  return [...new Set(results.map((result) => result[axis]))].sort((a, b) => rank(a) - rank(b));
}

function showSummary() {
  byId("about").textContent = `The ${run.suite} suite, with onnx ${run.onnx}. ` +
    (run.complete ? "" : "The run did not reach its last case. ") +
    run.unmatched_expectations.map((entry) => `The expectation ${entry} matches no case.`).join(" ");
  const headings = statuses.map((status) => element("th", { className: `key ${status}` }, status));
  byId("summary").append(element("tr", {}, element("th", {}, "target"), ...headings));
  for (const [target, counts] of Object.entries(run.summary)) {
    const cells = Object.values(counts).map((n) => element("td", { className: n ? "number" : "number muted" }, n));
    byId("summary").append(element("tr", {}, element("td", {}, target), ...cells));
  }
}

function showCases(title, results) {
  const listed = results.toSorted((a, b) => (a.status === "passed") - (b.status === "passed")).slice(0, LISTED_CASES);
  const items = listed.map((result) => element("div", {},
    element("span", { className: `key ${result.status}` }),
    result.name,
    element("span", { className: "muted" }, ` ${result.status} on ${result.target}`),
    result.message && element("pre", {}, result.message)));
  const count = listed.length < results.length ? `first ${listed.length} of ${results.length}` : results.length;
  byId("cases").replaceChildren(element("h2", {}, `${title} (${count})`), ...items);
  byId("cases").scrollTop = 0;
}

// A cell has one stripe of equal width for each status in it, so that one failure among many passes shows.
function cell(title, results) {
  if (!results) return element("td");
  const groups = Map.groupBy(results, (result) => result.status);
  const present = statuses.filter((status) => groups.has(status));
  const stripes = present.map((status, i) =>
    `${tones[status]} ${(100 * i) / present.length}% ${(100 * (i + 1)) / present.length}%`);
  const label = `${title}: ${present.map((status) => `${groups.get(status).length} ${status}`).join(", ")}`;
  const show = () => showCases(title, results);
  const node = element("td", { title: label, tabIndex: 0, onclick: show, onfocus: show });
  node.style.background = `linear-gradient(90deg, ${stripes})`;
  return node;
}

function showMap() {
  const [search, axis, dtype, opset, status] =
    ["search", "axis", "dtype", "opset", "status"].map((id) => byId(id).value.trim().toLowerCase());
  const hasStatus = (result) => !status || (status === "failing" ? result.status !== "passed" : result.status === status);
  const results = run.results.filter((result) =>
    `${result.op} ${result.name}`.toLowerCase().includes(search) &&
    (!dtype || result.dtype === dtype) && (!opset || result.opset === Number(opset)));
  // The status picks rows and not cells, so that the other targets stay there to compare with.
  const rows = [...Map.groupBy(results, (result) => result.op)]
    .filter(([, row]) => row.some(hasStatus)).sort(([a], [b]) => (a < b ? -1 : 1));
  const columns = valuesOf(axis, rows.flatMap(([, row]) => row));
  const perTarget = (cells) => targets.flatMap((target) => [...cells(target), element("td", { className: "gap" })]);

  const head = element("thead", {},
    element("tr", {}, element("th"), ...perTarget((target) => [element("th", { colSpan: columns.length }, target)])),
    element("tr", {}, element("th"), ...perTarget(() =>
      columns.map((column) => element("th", { className: "column" }, element("span", {}, column))))));
  const body = element("tbody", {}, ...rows.map(([op, row]) => {
    const groups = Map.groupBy(row, (result) => `${result.target} ${result[axis]}`);
    return element("tr", {}, element("th", { scope: "row" }, op), ...perTarget((target) => columns.map((column) =>
      cell(`${op}, ${axis === "opset" ? "opset " : ""}${column}, ${target}`, groups.get(`${target} ${column}`)))));
  }));
  byId("map").replaceChildren(...(rows.length ? [head, body] : []));
  showCases(rows.length ? "Cases" : "No case matches", results.filter(hasStatus));
}

showSummary();
const tones = Object.fromEntries(statuses.map((status) =>
  [status, getComputedStyle(document.querySelector(`#summary .${status}`)).getPropertyValue("--tone")]));
for (const axis of ["dtype", "opset"]) byId(axis).append(...valuesOf(axis, run.results).map((v) => new Option(v)));
byId("status").append(...statuses.map((status) => new Option(status)));
byId("filters").oninput = showMap;
byId("filters").onsubmit = (event) => event.preventDefault();
showMap();
