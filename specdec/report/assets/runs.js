// Which runs are shown. In a comparison, a drafter's name stands for its family: its trainings and evaluations.

const STYLES = new Map(Object.entries(DATA.styles));
const NAMES = [...STYLES.keys()];
const membersOf = (name) => NAMES.filter((other) => other === name || STYLES.get(other).family === name);
let shown = new Set(NAMES);

painters.push(() => {
  const [text, hidden] = [view.get("only") ?? "", view.getAll("hide")];
  const words = text.toLowerCase().split(/\s+/);
  const matches = (name) => words.every((word) => name.toLowerCase().includes(word));
  const found = new Set(NAMES.filter((name) => membersOf(name).some(matches)));
  shown = new Set([...found].filter((name) => !hidden.includes(name)));

  for (const element of $$("[data-run]")) element.hidden = !shown.has(element.dataset.run);
  for (const entry of $$(".legend button")) {
    entry.hidden = !found.has(entry.value);
    entry.setAttribute("aria-pressed", shown.has(entry.value));
  }
  $("only").value = text;
  $("show-all").hidden = shown.size === NAMES.length;
  $("show-all").textContent = `Show all (${NAMES.length - shown.size} hidden)`;
});

for (const entry of $$(".legend button")) {
  entry.onclick = ({ shiftKey }) => {
    const own = membersOf(entry.value);
    const kept = [...own, STYLES.get(entry.value).family];
    const others = view.getAll("hide").filter((name) => !own.includes(name));
    if (shiftKey) change(entry, { hide: NAMES.filter((name) => !kept.includes(name)) });
    else change(entry, { hide: shown.has(entry.value) ? [...others, ...own] : others });
  };
}
$("only").oninput = () => change($("only"), { only: $("only").value }, "only");
$("show-all").onclick = () => change($("show-all"), { hide: [], only: "" });
