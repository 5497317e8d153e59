// What an agent or an environment wrote reaches the page only as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const find = (selector) => document.querySelector(selector);
const PAGE = 200;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function button(text, onClick) {
  const element = make("button", "", text);
  element.addEventListener("click", onClick);
  return element;
}

const figure = (number) => (number === null ? "-" : String(Number(number.toPrecision(4))));

// Groups. A row is its number, its values, its episodes, its crashes, and each seat's name, mean reward and spread.

const seats = [...new Set(data.groups.flatMap((row) => row[4].filter((each) => each[1] !== null).map((each) => each[0])))];
const ofSeat = (seat, at) => (row) => row[4].find((each) => each[0] === seat)?.[at] ?? null;
const spreads = (row) => row[4].map((each) => each[2]).filter((each) => each !== null);
const columns = [
  ...data.names.map((name, at) => ({ name, value: (row) => row[1][at], text: String })),
  { name: "episodes", value: (row) => row[2], text: String },
  ...seats.slice(0, 16).map((seat) => ({ name: seat === null ? "reward" : `reward of ${seat}`, value: ofSeat(seat, 1), text: figure })),
  { name: "spread", value: (row) => (spreads(row).length ? Math.max(...spreads(row)) : null), text: figure },
  { name: "crashes", value: (row) => row[3], text: String },
  { name: "transcripts", value: (row) => data.transcripts[row[0]]?.rollouts.length ?? null },
];
const rows = [...data.groups];
let shown = PAGE;

function drawGroups() {
  const cell = (column, row) => {
    const value = column.value(row);
    if (column.text) return column.text(value);
    return value === null ? "-" : button(`Show ${value}`, () => showGroup(row[0]));
  };
  const lines = rows.slice(0, shown).map((row) => make("tr", "", ...columns.map((column) => make("td", "", cell(column, row)))));
  find("#groups tbody").replaceChildren(...lines);
  find("#more").hidden = shown >= rows.length;
}

function sortBy(column, heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const each of heading.parentNode.children) each.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const keys = new Map(rows.map((row) => [row, column.value(row)]));
  rows.sort((one, other) => {
    const [a, b] = [keys.get(one), keys.get(other)];
    if (a === null || b === null) return (a === null) - (b === null);
    if (typeof a !== typeof b) return typeof a < typeof b ? -1 : 1;
    return a < b ? -sign : a > b ? sign : 0;
  });
  drawGroups();
}

// One group's rollouts. A turn is who acted, the action, what was new after it, the reward and the error.

const nameOf = (number) => data.names.map((name, at) => `${name} ${data.groups.find((row) => row[0] === Number(number))[1][at]}`).join(", ");

function cellOf(rollout, at) {
  if (at >= rollout.turns.length) {
    const more = rollout.length - rollout.turns.length;
    return make("td", "quiet", at === rollout.turns.length && more ? `${more} more turns, which isolate show prints` : "");
  }
  const [who, action, seen, reward, error] = rollout.turns[at];
  const parts = { action: who ? `${who}: ${action}` : action, seen, error, quiet: reward && `reward ${reward}` };
  return make("td", "", ...Object.entries(parts).filter(([, text]) => text).map(([kind, text]) => make("div", kind, text)));
}

function showGroup(number, column, turn) {
  const { rollouts, differs } = data.transcripts[number];
  const about = (each) => `${each.outcome}${each.reward && `, reward ${each.reward}`}`;
  find("#group").hidden = false;
  find("#group h2").textContent = `Group: ${nameOf(number)}`;
  find("#tree").replaceChildren(...rollouts.map((each) => {
    const origin = each.branch ? ` leaves ${each.branch[0]} after step ${each.branch[1]}` : "";
    const item = make("li", "", each.depth ? "↳ " : "", make("code", "", each.id), `${origin}: ${about(each)}`, make("span", "quiet", ` ${each.note ?? ""}`));
    item.style.paddingLeft = `${1.2 * Math.min(each.depth, 20)}rem`;
    return item;
  }));
  find("#tree").hidden = !rollouts.some((each) => each.branch || each.note);
  const alike = rollouts.length > 1 ? "They are alike in every turn." : "";
  find("#differs").textContent = differs === null ? alike : `They first differ at turn ${differs}, which is marked.`;
  const headings = rollouts.map((each) => make("th", "", each.depth ? "↳ " : "", make("code", "", each.id), make("div", "quiet", about(each))));
  find("#turns thead").replaceChildren(make("tr", "", make("th", "", "turn"), ...headings));
  const length = Math.max(...rollouts.map((each) => Math.min(each.turns.length + 1, each.length)));
  const lines = Array.from({ length }, (_, at) => {
    const kind = at === differs ? "differs" : at < differs ? "same" : "";
    return make("tr", kind, make("th", "", at), ...rollouts.map((each) => cellOf(each, at)));
  });
  find("#turns tbody").replaceChildren(...lines);
  const sought = turn === undefined ? null : lines[turn].children[column + 1];
  sought?.classList.add("sought");
  (sought ?? find("#group")).scrollIntoView({ block: sought ? "center" : "start" });
}

// Search

function* matches(wanted) {
  for (const [number, { rollouts }] of Object.entries(data.transcripts)) {
    for (const [column, rollout] of rollouts.entries()) {
      for (const [turn, [, action, seen, , error]] of rollout.turns.entries()) {
        const text = [action, seen, error].join(" ");
        const at = text.toLowerCase().indexOf(wanted);
        if (at >= 0) yield { number, column, turn, id: rollout.id, text: text.slice(Math.max(0, at - 50), at + wanted.length + 50) };
      }
    }
  }
}

function search(wanted) {
  const found = wanted ? [...matches(wanted.toLowerCase())] : [];
  find("#found-count").textContent = wanted && `${found.length} turns have it, in the transcripts that the page holds.`;
  find("#found").replaceChildren(...found.slice(0, PAGE).map((each) => {
    const opener = button(`${each.id}, turn ${each.turn}`, () => showGroup(each.number, each.column, each.turn));
    return make("li", "", opener, " ", make("code", "", each.text.replace(/\s+/g, " ")));
  }));
}

find("#groups thead").append(make("tr", "", ...columns.map((column) => {
  const heading = make("th", "", button(column.name, () => sortBy(column, heading)));
  return heading;
})));
find("#more").addEventListener("click", () => {
  shown += PAGE;
  drawGroups();
});
find("#search").addEventListener("input", (event) => search(event.target.value));
for (const [id, cause, command] of data.crashes) {
  find("#crashes").append(make("li", "", `The worker of ${id} ${cause}.`, make("code", "", command)));
}
drawGroups();
