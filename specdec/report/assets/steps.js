// Verify steps and misses, as data. A token is an index into DATA.tokens, which holds [id, text].

const NONE = -1;
const idOf = (token) => DATA.tokens[token][0];
const textOf = (token) => DATA.tokens[token][1];

// When a run is first opened, so that a page of many runs loads as quickly as a page of one.
function prepare(run) {
  const keys = new Set();
  for (const output of run.prepared ? [] : run.outputs) {
    let end = 1; // the first token comes from prefill
    output.steps = output.lengths.map((length, index) => {
      end += length;
      return { index, length, start: end - length, last: end - 1, guess: output.refused[index] };
    });
    output.misses = output.steps.filter((step) => step.guess !== NONE);
    output.acceptance = output.steps.length ? (end - 1) / output.steps.length : null;
    output.prompt = DATA.prompts[output.prompt];
    output.searched = [output.name, output.prompt, output.tokens.map(textOf).join("")].join("\n").toLowerCase();
    output.key = keys.has(output.name) ? `${output.name} (${keys.size})` : output.name;
    keys.add(output.key);
  }
  run.prepared = true;
  return run;
}

function kindOf(text) {
  if (text === "" || text.includes("\ufffd")) return "parts of characters";
  if (/^\s+$/.test(text)) return "white space";
  if (/^\s*\p{N}+$/u.test(text)) return "numbers";
  if (/^\s*<.*>$/s.test(text)) return "tags";
  if (/^\s+\p{L}/u.test(text)) return "words after a space";
  return /\p{L}/u.test(text) ? "other words and word parts" : "punctuation";
}
const KINDS = DATA.tokens.map(([, text]) => kindOf(text));

// DocTags write a coordinate as <loc_96>, in one token or in several.
function kindsOf(output) {
  const pieces = output.tokens.map(textOf);
  const text = pieces.join("");
  const inside = new Uint8Array(text.length);
  for (const { 0: tag, index } of text.matchAll(/<loc_\d*>?/g)) inside.fill(1, index, index + tag.length);
  let end = 0;
  return pieces.map((piece, at) => {
    end += piece.length;
    if (!piece || !inside.subarray(end - piece.length, end).every(Boolean)) return KINDS[output.tokens[at]];
    return /\d/.test(piece) ? "coordinates" : "tags";
  });
}

// Each gives the group of a draft for output.tokens[at].
const GROUPINGS = {
  pair: (output, at, guess) => `${idOf(guess)}-${idOf(output.tokens[at])}`,
  token: (output, at) => `${idOf(output.tokens[at])}`,
  after: (output, at) => `${idOf(output.tokens[at - 1])}`,
  kind: (output, at) => (output.kinds ??= kindsOf(output))[at],
};

// The groups, most missed first. `tried` counts the drafts that the target judged, kept ones included.
function countMisses(outputs, grouping) {
  const groupOf = GROUPINGS[grouping];
  const groups = new Map();
  for (const output of outputs) {
    for (const step of output.misses) {
      const key = groupOf(output, step.last, step.guess);
      if (!groups.has(key)) groups.set(key, { key, output, step, missed: 0, tried: 0 });
      groups.get(key).missed += 1;
    }
  }
  for (const output of grouping === "pair" ? [] : outputs) {
    for (const step of output.steps) {
      const end = step.guess === NONE ? step.last : step.last + 1;
      for (let at = step.start; at < end; at++) {
        const group = groups.get(groupOf(output, at));
        if (group) group.tried += 1;
      }
    }
  }
  return [...groups.values()].sort((a, b) => b.missed - a.missed);
}

// In DocTags, an element opens with its left, top, right and bottom, in 500ths of the page.
function regionAt(output, at) {
  const pieces = output.tokens.map(textOf);
  const offset = pieces.slice(0, at + 1).join("").length;
  const openings = pieces.join("").matchAll(/(?:<\w+>)?<loc_(\d+)><loc_(\d+)><loc_(\d+)><loc_(\d+)>/g);
  const opening = [...openings].findLast((match) => match.index < offset);
  return opening?.slice(1).map((edge) => Math.min(edge, 500) / 5);
}
