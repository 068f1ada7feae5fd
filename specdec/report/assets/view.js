// The view: all that the reader has chosen. It lives in the address, as #section&key=value, and the page is drawn from
// it alone, so that a link, Back and Forward cannot disagree with the controls.
"use strict";

const $ = (id) => document.getElementById(id);
const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
const DATA = JSON.parse($("data").textContent);
const painters = []; // each draws its part of the page from the view
let view, section, lastStreak;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

const address = (at) => `#${[at, `${view}`].filter(Boolean).join("&")}`;

function paint() {
  for (const link of $$("nav a")) link.href = address(link.dataset.section);
  for (const painter of painters) painter();
}

// `source` is the control. An empty value removes its key. Changes in a row that name the same `streak`, as typing
// does, make one entry in the history.
function change(source, changes, streak) {
  for (const [key, values] of Object.entries(changes)) {
    view.delete(key);
    for (const value of [values].flat()) if (value) view.append(key, value);
  }
  section = source.closest("section")?.id ?? section;
  const method = streak && streak === lastStreak ? "replaceState" : "pushState";
  if (address(section) !== location.hash) history[method](true, "", address(section));
  lastStreak = streak;
  paint();
}

function readAddress() {
  const [, at, rest] = location.hash.match(/^#?(?:([\w-]+)(?:&|$))?(.*)/s);
  [section, view, lastStreak] = [at, new URLSearchParams(rest), undefined];
  paint();
}

// An entry that has been shown has a state, and the browser restores its scroll position.
function openView() {
  readAddress();
  if (!history.state && $(section)?.matches("section")) {
    $(section).scrollIntoView();
    $(section).focus({ preventScroll: true });
  }
  history.replaceState(true, "");
}
addEventListener("popstate", openView);

for (const link of $$("nav a")) {
  link.addEventListener("click", () => link.hash === location.hash && $(section).scrollIntoView());
}

function download(title, suffix, url) {
  const name = title.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-").slice(-60).replace(/^-|-$/g, "");
  Object.assign(make("a"), { href: url, download: `specdec-${name}.${suffix}` }).click();
}

// A spreadsheet runs text that begins like a formula, and reads UTF-8 only after a byte order mark.
function downloadCsv(title, rows) {
  const field = (value) => {
    const text = /^\s*[=+\-@]|^[\t\r]/.test(value) && isNaN(value) ? `'${value}` : `${value}`;
    return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  };
  const lines = rows.map((row) => `${row.map(field).join(",")}\r\n`);
  download(title, "csv", URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" })));
}
