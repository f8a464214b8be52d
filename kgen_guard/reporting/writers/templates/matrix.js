// The kernel-by-gate matrix. Only one page of rows is ever in the document.
// Text from a run enters the page as text nodes, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function mark(code, gate) {
  if (code === " ") return "";
  const { name, glyph, meaning } = data.marks[code];
  const node = element("span", `mark ${name}`, glyph);
  node.title = `${gate}: ${meaning}`;
  node.setAttribute("role", "img");
  node.setAttribute("aria-label", node.title);
  return node;
}

function outcomeOf(row) {
  return element("span", `word-${["pass", "fail"].includes(row.outcome) ? row.outcome : "other"}`, row.outcome);
}

const filters = byId("filters");
let matching = [];
let page = 0;

data.rows.forEach((row, at) => {
  row.at = at;
  row.words = [row.kernel, data.models[row.model], row.outcome, row.about].join(" ").toLowerCase();
});

function filter() {
  const { search = "", model, show, gate, round } = Object.fromEntries(new FormData(filters));
  const words = search.toLowerCase().split(/\s+/);
  matching = data.rows.filter(
    (row) =>
      (!model || row.model === Number(model)) &&
      (!show || row.tags.includes(show)) &&
      (!gate || "FT".includes(row.marks[gate])) &&
      (!round || (round === "deciding" ? row.deciding : row.round === Number(round))) &&
      words.every((word) => row.words.includes(word)),
  );
  turnTo(0);
}

function tableRow(row, place, rows) {
  const above = rows[place - 1];
  const name = element("th", "text", element("button", "link", row.kernel));
  name.scope = "row";
  const cells = [name];
  if (data.models.length) cells.push(element("td", "text", data.models[row.model]), element("td", "", row.round));
  cells.push(element("td", "outcome", outcomeOf(row)));
  data.columns.forEach((gate, at) => cells.push(element("td", at ? "gate" : "gate apart", mark(row.marks[at], gate))));
  const node = element("tr", data.rows[row.at - 1] === above && row.round > 1 && "later", ...cells);
  node.addEventListener("click", () => openAttempt(row.at));
  return node;
}

function turnTo(wanted) {
  page = wanted;
  const size = Number(byId("page-rows").value);
  const first = page * size;
  const shown = matching.slice(first, first + size);
  byId("matrix").tBodies[0].replaceChildren(...shown.map(tableRow));
  const number = (value) => value.toLocaleString("en-US");
  const chosen = [...filters.elements].filter((field) => field.value);
  const words = chosen.map((field) => field.selectedOptions?.[0].text ?? `“${field.value}”`).join("; ");
  const range = `Rows ${number(first + 1)}–${number(first + shown.length)} of ${number(matching.length)}`;
  const whole = words && ` (${words}), from ${number(data.rows.length)} in all`;
  byId("count").textContent = (shown.length ? range : "No rows") + whole;
  byId("previous-page").disabled = page === 0;
  byId("next-page").disabled = first + size >= matching.length;
}

filters.addEventListener("input", filter);
filters.addEventListener("submit", (event) => event.preventDefault());
byId("page-rows").addEventListener("input", () => turnTo(0));
byId("previous-page").addEventListener("click", () => turnTo(page - 1));
byId("next-page").addEventListener("click", () => turnTo(page + 1));
filter();
