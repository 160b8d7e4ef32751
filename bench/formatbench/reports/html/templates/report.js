"use strict";
// The page is complete without this script, which only hides, reorders and copies content and never writes markup.

const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];

const collapsibles = queryAll(".fold").map((fold) => [fold, fold.open]);

function applyFilters() {
  const choices = queryAll("#filters select");
  for (const element of queryAll("[data-dataset], [data-workload]")) {
    element.hidden = choices.some(({ id, value }) => value && element.dataset[id]?.split(" ").includes(value) === false);
  }
  const hasVisibleContent = (root) => queryAll("figure, .table[data-workload]", root).some((element) => !element.hidden);
  for (const notice of queryAll(".unmatched")) notice.hidden = hasVisibleContent(notice.parentElement);
  for (const more of queryAll(".more")) more.hidden = !hasVisibleContent(more);
  // Selecting a workload expands every collapsed section.
  const byWorkload = document.getElementById("workload").value !== "";
  document.body.classList.toggle("one-workload", byWorkload);
  for (const [fold, wasOpen] of collapsibles) fold.open = byWorkload || wasOpen;
}

// The filters are stored in the URL, so that they survive a reload.
const getUrl = () => new URL(location.href);

function saveFilters() {
  const url = getUrl();
  for (const { id, value } of queryAll("#filters select")) {
    if (value) url.searchParams.set(id, value);
    else url.searchParams.delete(id);
  }
  history.replaceState(null, "", url);
}

function restoreFilters() {
  for (const select of queryAll("#filters select")) {
    select.value = getUrl().searchParams.get(select.id) ?? "";
    if (select.selectedIndex < 0) select.value = "";
  }
  applyFilters();
}

// The first column is sticky, and the browser treats a header that it covers as visible.
function scrollHeaderIntoView(header) {
  const overlap = header.parentElement.cells[0].getBoundingClientRect().right - header.getBoundingClientRect().left;
  if (header.cellIndex && overlap > 0) header.closest(".scroll").scrollLeft -= overlap;
}

const collator = new Intl.Collator("en", { numeric: true });

// Cells with nothing to sort by go last in either direction.
function compareCells(left, right, sign, numeric) {
  const [a, b] = [left, right].map((cell) => (numeric ? cell.dataset.key : cell.textContent));
  if (!a || !b) return !a - !b;
  return sign * (numeric ? a - b : collator.compare(a, b));
}

function sortByColumn(header) {
  const table = header.closest("table");
  const column = header.cellIndex;
  const numeric = table.querySelector(`tbody td:nth-child(${column + 1})[data-key]`) !== null;
  const initialSign = numeric && table.matches(".largest-first") ? -1 : 1;
  const sign = { ascending: -1, descending: 1 }[header.getAttribute("aria-sort")] ?? initialSign;
  for (const other of queryAll("[aria-sort]", table)) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  for (const body of table.tBodies) {
    const blocks = [];
    for (const row of queryAll("tr:not(.heading, .aside)", body)) {
      if (row.matches(".follower") && blocks.length) blocks.at(-1).push(row);
      else blocks.push([row]);
    }
    blocks.sort(([a], [b]) => compareCells(a.cells[column], b.cells[column], sign, numeric));
    body.append(...blocks.flat(), ...queryAll(".aside", body));
  }
}

async function copyCommand(button) {
  const code = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

for (const control of queryAll("#filters, .command button")) control.hidden = false;
for (const listener of [applyFilters, saveFilters]) document.getElementById("filters").addEventListener("change", listener);
for (const button of queryAll(".command button")) button.addEventListener("click", () => copyCommand(button));
for (const header of queryAll("thead th")) header.addEventListener("click", () => sortByColumn(header));
for (const button of queryAll("thead button")) {
  button.addEventListener("focus", () => button.matches(":focus-visible") && requestAnimationFrame(() => scrollHeaderIntoView(button.parentElement)));
}
restoreFilters();
