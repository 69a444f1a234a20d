// Runs beside the published page, which is in a frame, and reports what a reader would meet.
window.addEventListener("load", () => {
  const frame = document.querySelector("iframe").contentWindow;
  const page = frame.document;
  const all = (selector) => [...page.querySelectorAll(selector)];
  for (const part of all("details")) part.open = true;

  const table = page.querySelector('[aria-label="By cell"] table');
  function columnAfterClick(name) {
    const heading = [...table.rows[0].cells].find((cell) => cell.textContent === name);
    heading.querySelector("button").click();
    return [...table.tBodies[0].rows].map((row) => row.cells[heading.cellIndex].textContent);
  }

  const style = frame.getComputedStyle(page.body);
  const root = page.documentElement;
  document.querySelector("pre").textContent = JSON.stringify({
    ascending: columnAfterClick("Detected"),
    descending: columnAfterClick("Detected"),
    triggers: columnAfterClick("Trigger"),
    pageOverflow: root.scrollWidth - root.clientWidth,
    tableOverflow: table.parentElement.scrollWidth - table.parentElement.clientWidth,
    background: style.backgroundColor,
    ink: style.color,
    tileColours: all(".tile").map((tile) => frame.getComputedStyle(tile).backgroundColor),
    imageWidths: all("img").map((image) => image.naturalWidth),
    addresses: all("[src], [href]").map((link) => link.getAttribute("src") ?? link.getAttribute("href"))
      .map((address) => address.slice(0, 5)),
    requests: frame.performance.getEntriesByType("resource").map((entry) => entry.name),
  });
});
