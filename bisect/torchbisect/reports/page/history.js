"use strict";
const input = document.getElementById("words");
const rows = [...document.querySelectorAll("li.strip")].map((li) => {
  const parts = [li.closest(".card").querySelector("h3"), ...li.querySelectorAll(".name, .now")];
  return { li, words: parts.map((part) => part.textContent).join(" ").toLowerCase().split(/\s+/) };
});

// `cp=2` must be a whole word of the row, or it would find `cp=20`.
function fits(row, word) {
  return row.words.some((own) => (word.includes("=") ? own === word : own.includes(word)));
}

function filter() {
  const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const row of rows) row.li.hidden = !words.every((word) => fits(row, word));
  for (const card of document.querySelectorAll(".strips")) {
    card.hidden = !card.querySelector("li:not([hidden])");
  }
  const shown = rows.filter((row) => !row.li.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${rows.length} cells`;
}

input.addEventListener("input", filter);
filter();
