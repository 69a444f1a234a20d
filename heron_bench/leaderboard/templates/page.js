const collator = new Intl.Collator("en", { numeric: true });
const BLANK = "\u2013";

function compareCells(one, other, direction) {
  // Blanks stay at the bottom in both directions.
  const blanks = (one.textContent === BLANK) - (other.textContent === BLANK);
  if (blanks) return blanks;
  if (one.dataset.value && other.dataset.value) {
    return direction * (one.dataset.value - other.dataset.value);
  }
  return direction * collator.compare(one.textContent, other.textContent);
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const column = heading.cellIndex;
  const direction = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction === 1 ? "ascending" : "descending");
  const rows = [...body.rows];
  rows.sort((one, other) => compareCells(one.cells[column], other.cells[column], direction));
  for (const row of rows) body.append(row);
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
