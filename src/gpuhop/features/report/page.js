"use strict";
// Sorts and filters each table's rows as data, and lays out only those that are asked for.
const MORE_ROWS = 500;
const collator = new Intl.Collator("en", { numeric: true });

function add(parent, name, properties) {
  return parent.appendChild(Object.assign(document.createElement(name), properties));
}

// Numbers come before words, and blanks last, whichever way a column is sorted.
function compare([textA, keyA], [textB, keyB], direction) {
  const rank = (text, key) => (key !== null ? 0 : text ? 1 : 2);
  return rank(textA, keyA) - rank(textB, keyB) || direction * (keyA !== null ? keyA - keyB : collator.compare(textA, textB));
}

function enliven(box) {
  const unpack = (cell) => (typeof cell === "string" ? [cell, null, ""] : cell);
  const rows = JSON.parse(box.querySelector("script").textContent).map((row) => row.map(unpack));
  const heads = [...box.querySelectorAll("th")];
  const body = box.querySelector("tbody");
  const atFirst = body.rows.length;
  const controls = add(rows.length > 10 ? box : document.createElement("div"), "div", { className: "controls" });
  const filter = add(controls, "input", { type: "search", placeholder: "Filter", ariaLabel: "Filter the rows" });
  const count = add(controls, "span");
  const more = add(controls, "button", { textContent: "Show more" });

  function draw(most) {
    const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matching = rows.filter((row) => words.every((word) => row.some(([text]) => text.toLowerCase().includes(word))));
    body.replaceChildren();
    for (const row of matching.slice(0, most)) {
      const line = add(body, "tr");
      row.forEach(([text, , tone], at) => {
        add(line, "td", { textContent: text, title: text.length > 40 ? text : "", className: `${heads[at].className} ${tone}` });
      });
    }
    count.textContent = `${body.rows.length.toLocaleString("en")} of ${matching.length.toLocaleString("en")} rows`;
    more.hidden = matching.length <= most;
  }

  heads.forEach((head, at) => {
    head.onclick = () => {
      const direction = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      heads.forEach((other) => other.removeAttribute("aria-sort"));
      head.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
      rows.sort((a, b) => compare(a[at], b[at], direction));
      draw(atFirst);
      box.querySelector(".scroll").scrollTop = 0;
    };
  });
  filter.oninput = () => draw(atFirst);
  more.onclick = () => draw(body.rows.length + MORE_ROWS);
  draw(atFirst);
}

document.querySelectorAll(".table").forEach(enliven);
