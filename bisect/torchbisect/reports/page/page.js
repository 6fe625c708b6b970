"use strict";
// Text from the run only ever reaches the page through textContent.
const byId = (id) => document.getElementById(id);
const { squares, texts } = JSON.parse(byId("details").textContent);
const dialog = document.querySelector("dialog");

function element(tag, text) {
  const made = document.createElement(tag);
  made.textContent = text;
  return made;
}

function show(square) {
  byId("title").textContent = square.title;
  byId("facts").replaceChildren(
    ...square.facts.flatMap(([name, value]) => [element("dt", name), element("dd", value)]),
  );
  const folds = square.texts.map(([name, text], position) => {
    const fold = element("details", "");
    fold.append(element("summary", name), element("pre", texts[text]));
    fold.open = position === 0;
    return fold;
  });
  byId("texts").replaceChildren(...folds);
  dialog.showModal();
  // A traceback says what happened at its end.
  for (const pre of dialog.querySelectorAll("pre")) pre.scrollTop = pre.scrollHeight;
}

function readRows(table) {
  const axes = [...table.querySelectorAll("th.axis")].map((th) => th.textContent.toLowerCase());
  return [...table.tBodies[0].rows].map((tr) => {
    const cell = new Map(axes.map((axis, i) => [axis, tr.cells[i].textContent.toLowerCase()]));
    const buttons = [...tr.querySelectorAll("button")];
    const said = buttons.map((button) => squares[button.value].words);
    const text = [table.caption.textContent, ...[...cell].flat(), ...said].join(" ").toLowerCase();
    return { tr, cell, buttons, text };
  });
}

// Alternatives, each a list of words, so that a `fails when` rule can be pasted as it is.
function parse(query) {
  const terms = query.toLowerCase().split(/\s+or\s+/);
  return terms.map((term) => term.split(/[\s()]+/).filter((word) => word && word !== "and"));
}

// `cp=2` and `ac!=none,full` test an axis exactly; any other word is looked for in the row.
function fits(row, word) {
  const [, axis, not, values] = word.match(/^(.+?)(!?)=(.+)$/) ?? [];
  if (!row.cell.has(axis)) return row.text.includes(word);
  return values.split(",").includes(row.cell.get(axis)) !== Boolean(not);
}

function setUpMap(map) {
  const tables = [...map.querySelectorAll("table")].map((table) => [table, readRows(table)]);
  const step = Number(byId("more").dataset.rows);
  let limit = step;

  function filter() {
    const terms = parse(byId("words").value);
    const tone = byId("tone").value;
    let [matching, total, cut] = [0, 0, false];
    for (const [table, rows] of tables) {
      let found = 0;
      for (const row of rows) {
        const toned = !tone || row.buttons.some((button) => button.classList.contains(tone));
        const fitting = terms.some((words) => words.every((word) => fits(row, word)));
        const hide = !(toned && fitting) || ++found > limit;
        if (row.tr.hidden !== hide) row.tr.hidden = hide;
      }
      table.parentElement.hidden = found === 0;
      [matching, total, cut] = [matching + found, total + rows.length, cut || found > limit];
    }
    byId("shown").textContent = `${matching} of ${total} cells`;
    byId("more").hidden = !cut;
  }

  map.addEventListener("input", filter);
  map.addEventListener("click", ({ target }) => {
    if (target.matches("td button")) show(squares[target.value]);
  });
  byId("more").addEventListener("click", () => {
    limit *= 2;
    filter();
  });
  filter();
}

byId("close").addEventListener("click", () => dialog.close());
if (byId("map")) setUpMap(byId("map"));
