// The view of outputs. Model text reaches the page through text nodes only.

const MOST_GROUPS = 50;
const ORDERS = {
  evaluated: () => 0,
  worst: (output) => output.acceptance ?? Number.MAX_VALUE,
  best: (output) => -output.acceptance,
  misses: (output) => -followed(output).length,
};

const CONTROLS = ["run", "order", "find", "loops", "pictured", "inline", "zoom", "group"];

// `group` is the key of the frequent miss that is followed. `filters` is the part of the view that `listed` is made from.
const state = { listed: [], output: null, group: null, filters: null };
const currentRun = () => prepare(DATA.runs[$("run").selectedIndex]);
const plural = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;

function visible(text) {
  const marks = { " ": "\u00b7", "\n": "\u21b5", "\t": "\u21e5" };
  return text.replace(/[\p{C}\p{Z}]/gu, (mark) => marks[mark] ?? `\\u{${mark.codePointAt(0).toString(16)}}`);
}

function chip(token, className) {
  const [id, text] = DATA.tokens[token];
  return make("code", className, text && !text.includes("\ufffd") ? visible(text) : `[${id}]`);
}

function followed(output) {
  const groupOf = GROUPINGS[$("group").value];
  return output.misses.filter((step) => state.group === null || groupOf(output, step.last, step.guess) === state.group);
}

// From 0 for a step of one token to 4 for a whole block.
function shade(length) {
  const block = currentRun().block;
  return length >= block ? 4 : length < 2 ? 0 : 1 + Math.floor((3 * (length - 2)) / (block - 2));
}

function row(label, figure, share, pressed, action) {
  const button = make("button", "", make("span", "label", ...label), make("span", "figure", ...figure));
  button.style.setProperty("--share", `${100 * share}%`);
  button.setAttribute("aria-pressed", pressed);
  button.tabIndex = -1;
  button.onclick = action;
  return button;
}

// A list has one tab stop, and the arrow keys move inside it.
function fillRows(list, rows, emptyText) {
  const focused = [...list.children].indexOf(document.activeElement);
  list.replaceChildren(...(rows.length ? rows : [make("p", "missing", emptyText)]));
  const pressed = rows.find((button) => button.ariaPressed === "true");
  if (rows.length) (pressed ?? rows[0]).tabIndex = 0;
  if (focused >= 0) rows[focused]?.focus({ preventScroll: true });
  if (pressed) reveal(pressed, list);
}

// Not scrollIntoView, which would move the whole page.
function reveal(element, pane) {
  const [inner, outer] = [element.getBoundingClientRect(), pane.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > outer.bottom) pane.scrollTop += inner.top - outer.top - outer.height / 3;
  if (inner.left < outer.left || inner.right > outer.right) pane.scrollLeft += inner.left - outer.left - 8;
}

function refresh() {
  const { outputs, total } = currentRun();
  const words = $("find").value.toLowerCase();
  const matching = outputs.filter((output) => (!$("pictured").checked || output.image) && output.searched.includes(words));
  const found = matching.filter((output) => $("loops").checked || !output.loop);
  const groups = countMisses(found, $("group").value);
  state.group = groups.find((group) => group.key === view.get("miss"))?.key ?? null; // one that is not here cannot filter
  const rank = ORDERS[$("order").value];
  const ranked = found.filter((output) => state.group === null || followed(output).length).map((o) => [rank(o), o]);
  state.listed = ranked.sort(([a], [b]) => a - b).map(([, output]) => output);
  const whole = outputs.length === total;
  state.whyEmpty = matching.length ? "Only loops match: tick Loops." : `No output ${whole ? "" : "in this page "}matches.`;
  $("part").hidden = whole;
  $("part").textContent =
    `This page holds ${outputs.length} of the run's ${plural(total, "output")}, taken in turn from the worst, the first, ` +
    "the best and the most missed. Find and Top misses see only those; max_outputs= and max_tokens= give more.";
  drawScale();
  drawMisses(groups, found.length ? "No draft was refused here." : "No output to count.");
}

function missLabel({ key, output, step }) {
  return {
    pair: () => [chip(step.guess, "wrong"), " \u2192 ", chip(output.tokens[step.last], "right")],
    token: () => [chip(output.tokens[step.last], "right")],
    after: () => ["after ", chip(output.tokens[step.last - 1])],
    kind: () => [key],
  }[$("group").value]();
}

function drawMisses(groups, emptyText) {
  const total = groups.reduce((sum, group) => sum + group.missed, 0);
  const chosen = groups.find((group) => group.key === state.group);
  $("following").hidden = !chosen;
  $("following").replaceChildren(...(chosen ? ["Only ", ...missLabel(chosen), " \u00d7"] : []));
  const rows = groups.filter((group, index) => index < MOST_GROUPS || group === chosen).map((group) => {
    const { key, missed, tried } = group;
    const figure = [missed.toLocaleString("en"), make("span", "muted", tried ? ` of ${tried.toLocaleString("en")}` : "")];
    const follow = () => choose({ miss: group === chosen ? "" : key });
    const button = row(missLabel(group), figure, missed / groups[0].missed, group === chosen, follow);
    button.title = `${percent(missed / total)} of the ${plural(total, "miss", "misses")}`;
    if (tried) button.title += `; ${percent(missed / tried)} of such drafts were refused`;
    return button;
  });
  fillRows($("misses"), rows, emptyText);
}

function drawList() {
  const { block, total } = currentRun();
  const rows = state.listed.map((output) => {
    const marks = [output.loop && "loop", output.image && "image", state.group !== null && `\u00d7${followed(output).length}`];
    const figure = [...marks.filter(Boolean).map((mark) => make("small", "", mark)), output.acceptance?.toFixed(1) ?? "\u2013"];
    const open = ({ isTrusted }) => choose({ output: output.key }, isTrusted ? undefined : "output"); // the arrow keys click too
    const button = row([output.name], figure, output.acceptance / block, output === state.output, open);
    button.title = output.name;
    return button;
  });
  $("count").textContent = `${state.listed.length} of ${plural(total, "output")}`;
  fillRows($("list"), rows, state.whyEmpty);
}

function drawScale() {
  const lengths = Array.from({ length: currentRun().block }, (_, index) => index + 1);
  const keys = [...new Set(lengths.map(shade))].map((level) => {
    const own = lengths.filter((length) => shade(length) === level);
    return make("span", `step shade${level}`, own.length > 1 ? `${own[0]}\u2013${own.at(-1)}` : own[0]);
  });
  $("scale").replaceChildren("Tokens in the step ", ...keys, " ", make("span", "miss", "the target's correction"));
}

function select(output) {
  state.output = output;
  drawList();
  hideTip();
  $("name").textContent = output?.name ?? "";
  $("figures").textContent = output ? describe(output) : "";
  $("asked").hidden = !output?.prompt;
  $("prompt").textContent = output?.prompt ?? "";
  $("prompt").scrollTop = $("prompt").scrollHeight;
  $("text").replaceChildren(...(output ? drawText(output) : []));
  $("body").scrollTop = $("page").scrollTop = 0;
  const first = $("text").querySelector(".followed") ?? $("text").querySelector(".step");
  if (first) first.tabIndex = 0;
  if (state.group !== null && first) reveal(first, $("body"));

  $("page").hidden = !output?.image && !output?.no_image;
  $("sheet").hidden = !output?.image;
  $("no-image").textContent = output?.no_image ?? "";
  if (output?.image) Object.assign($("image"), { src: DATA.images[output.image], alt: `The page ${output.name}` });
}

function describe({ tokens, steps, misses, acceptance, loop, finish }) {
  const parts = [plural(tokens.length, "token"), plural(steps.length, "step"), plural(misses.length, "miss", "misses")];
  const ending = loop ? "a loop" : finish === "length" && "cut at the limit";
  return [acceptance && `${acceptance.toFixed(2)} per step`, ...parts, ending].filter(Boolean).join(" \u00b7 ");
}

function drawText(output) {
  const printed = (from, to) => output.tokens.slice(from, to).map(textOf).join("").replaceAll("\n", "\u21b5\n");
  const marked = new Set(state.group === null ? [] : followed(output));
  const bands = output.steps.map((step) => {
    const band = make("span", `step shade${shade(step.length)}`, printed(step.start, step.last));
    const missed = step.guess !== NONE;
    const own = make("span", missed ? "miss" : "", printed(step.last, step.last + 1));
    if (missed) own.dataset.guess = chip(step.guess).textContent;
    band.append(own);
    band.classList.toggle("followed", marked.has(step));
    band.tabIndex = -1;
    band.step = step;
    return band;
  });
  $("text").classList.toggle("following", state.group !== null);
  return [make("span", "", printed(0, 1)), ...bands];
}

function showTip(band) {
  const { index, length, last, guess } = band.step;
  const { tokens, steps, image } = state.output;
  const line = (label, token, className) =>
    make("div", "", make("span", "", label), chip(token, className), make("small", "", `id ${DATA.tokens[token][0]}`));
  const lines = [make("b", "", `Step ${index + 1} of ${steps.length}: ${plural(length, "token")}`)];
  const { block, tree } = currentRun();
  const kept = tree ? "No draft of the tree was left to judge." : length === block ? "Every draft was kept." : "No draft was refused.";
  if (guess === NONE) lines.push(make("div", "", kept));
  else lines.push(line(`Draft ${length} was`, guess, "wrong"), line("The target chose", tokens[last], "right"));
  hideTip();
  band.setAttribute("aria-describedby", "tip");
  $("tip").replaceChildren(...lines);
  $("tip").hidden = false;
  placeTip();

  const region = image && regionAt(state.output, last);
  if (!region) return;
  const [left, top, right, bottom] = region;
  $("box").style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  $("box").hidden = false;
  reveal($("box"), $("page"));
}

function placeTip() {
  const band = $("text").querySelector("[aria-describedby]");
  if (!band) return;
  const [tip, pane] = [$("tip"), $("body").getBoundingClientRect()];
  const anchor = band.lastChild.getClientRects()[0] ?? band.getBoundingClientRect();
  const below = anchor.bottom + 6 + tip.offsetHeight < Math.min(innerHeight, pane.bottom + 8); // not over the page's image
  tip.style.left = `${Math.max(8, Math.min(anchor.left - 24, pane.right - tip.offsetWidth - 8))}px`;
  tip.style.top = `${below ? anchor.bottom + 6 : anchor.top - 6 - tip.offsetHeight}px`;
  tip.style.visibility = anchor.bottom < pane.top || anchor.top > pane.bottom ? "hidden" : "";
}

function hideTip() {
  $("text").querySelector("[aria-describedby]")?.removeAttribute("aria-describedby");
  $("tip").hidden = $("box").hidden = true;
}

function focusStep(index) {
  $("text").querySelectorAll(".step")[index]?.focus({ preventScroll: true });
}

function focusMiss(direction, from) {
  const ahead = (output) => (direction > 0 ? followed(output) : followed(output).reverse());
  const near = ahead(state.output).find((step) => from === undefined || (step.index - from) * direction > 0);
  if (near) return focusStep(near.index);
  const outputs = direction > 0 ? state.listed : state.listed.toReversed();
  const next = outputs.slice(outputs.indexOf(state.output) + 1).find((output) => followed(output).length);
  if (!next) return;
  choose({ output: next.key }, "output");
  focusStep(ahead(next)[0].index);
}

$("text").addEventListener("mousemove", ({ target }) => {
  const band = target.closest(".step");
  if (band && !band.hasAttribute("aria-describedby")) showTip(band);
});
$("text").addEventListener("mouseleave", () => (document.activeElement.step ? showTip(document.activeElement) : hideTip()));
$("text").addEventListener("focusin", ({ target }) => {
  $("text").querySelector('[tabindex="0"]').tabIndex = -1;
  target.tabIndex = 0;
  if (target.matches(":focus-visible")) {
    $("spread").scrollIntoView({ block: "nearest" });
    reveal(target.lastChild, $("body"));
  }
  showTip(target);
});
$("text").addEventListener("focusout", hideTip);
addEventListener("scroll", placeTip, true);

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("select, [type=search]")) return;
  const [across, down, toMiss] = [{ ArrowLeft: -1, ArrowRight: 1 }, { ArrowUp: -1, ArrowDown: 1 }, { p: -1, n: 1 }];
  if (key === "Escape") return hideTip();
  if (key in toMiss && state.output) focusMiss(toMiss[key], target.step?.index);
  else if (key in across && target.step) focusStep(target.step.index + across[key]);
  else if (key in down && target.matches(".rows button")) {
    const next = down[key] > 0 ? target.nextElementSibling : target.previousElementSibling;
    next?.focus();
    if ($("list").contains(next)) next.click();
  } else return;
  event.preventDefault();
});

// Whatever is changed, the output and the miss that are shown stay if they can.
function choose(changes, streak) {
  change($("outputs"), { output: state.output?.key, miss: state.group, ...changes }, streak);
}

painters.push(() => {
  for (const id of CONTROLS) {
    if ($(id).type === "checkbox") $(id).checked = view.has(id);
    else $(id).value = view.get(id) ?? "";
    if ($(id).selectedIndex < 0) $(id).selectedIndex = 0;
  }
  $("loops").disabled = currentRun().outputs.every((output) => output.loop);
  $("loops").checked ||= $("loops").disabled;
  const filters = JSON.stringify([...CONTROLS, "miss"].map((key) => view.get(key)));
  const changed = filters !== state.filters;
  if (changed) refresh();
  state.filters = filters;
  const output = state.listed.find(({ key }) => key === view.get("output")) ?? state.listed[0];
  if (changed || output !== state.output) select(output);
});

for (const id of CONTROLS) {
  const reset = { order: { output: "" }, group: { miss: "" } }[id];
  $(id).oninput = () => choose({ [id]: $(id).type === "checkbox" ? $(id).checked : $(id).value, ...reset }, id === "find" && id);
}
$("following").onclick = () => choose({ miss: "" });
