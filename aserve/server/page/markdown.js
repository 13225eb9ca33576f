// The Markdown that models write, as DOM nodes. No text is ever parsed as HTML, and no image loads.

const FENCE = /^(\s*)(`{3,}|~{3,})([^`]*)$/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^\s*([-*_])(\s*\1){2,}\s*$/;
const INLINE =
  /(`+)(.{1,2000}?)\1|\*\*(\S.{0,2000}?)\*\*|(?<![\w*])\*([^\s*][^*\n]{0,2000})(?<!\s)\*(?![\w*])|\[([^\]\n]{1,500})\]\((https?:\/\/[^\s)]+)\)/g;
const DEEPEST = 12;

export function add(parent, tag, className = "", text = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent: text });
  return parent.appendChild(element);
}

export function renderMarkdown(parent, text) {
  parent.replaceChildren();
  blocks(parent, text.split(/\r?\n/), 0);
}

function blocks(parent, lines, depth) {
  let at = 0;
  const takeWhile = (test) => {
    const first = at;
    while (at < lines.length && test(lines[at])) at++;
    return lines.slice(first, at);
  };
  const indent = (line) => line.search(/\S|$/);
  const startsBlock = (line) => !line.trim() || [FENCE, ITEM, HEADING, RULE, /^>/].some((kind) => kind.test(line));
  while (at < lines.length) {
    const line = lines[at++];
    let found;
    if (!line.trim()) continue;
    if ((found = FENCE.exec(line))) {
      const [, margin, fence, language] = found;
      const body = takeWhile((each) => !(each.trim().startsWith(fence) && /^[`~]+$/.test(each.trim())));
      at++;
      code(parent, body.map((each) => each.slice(Math.min(margin.length, indent(each)))).join("\n"), language.trim());
    } else if ((found = HEADING.exec(line))) {
      inline(add(parent, `h${Math.min(found[1].length + 2, 6)}`), found[2]);
    } else if (RULE.test(line)) {
      add(parent, "hr");
    } else if (depth < DEEPEST && (found = ITEM.exec(line))) {
      const tag = /\d/.test(found[2]) ? "ol" : "ul";
      let list = parent.lastElementChild;
      if (list?.localName !== tag) (list = add(parent, tag)).start = parseInt(found[2]) || 1;
      const width = found[0].length;
      const rest = takeWhile((each) => !each.trim() || indent(each) > found[1].length);
      const item = [line.slice(width), ...rest.map((each) => each.slice(Math.min(width, indent(each))))];
      blocks(add(list, "li"), item, depth + 1);
    } else if (depth < DEEPEST && line.startsWith(">")) {
      const quoted = [line, ...takeWhile((each) => each.startsWith(">"))];
      blocks(add(parent, "blockquote"), quoted.map((each) => each.replace(/^> ?/, "")), depth + 1);
    } else if (line.includes("|") && /^(?=.*\|)(?=.*-)[\s|:-]+$/.test(lines[at] ?? "")) {
      at++;
      table(add(parent, "table"), [line, ...takeWhile((each) => each.includes("|"))]);
    } else {
      inline(add(parent, "p"), [line, ...takeWhile((each) => !startsBlock(each))].join("\n"));
    }
  }
}

function code(parent, text, language) {
  const figure = add(parent, "figure");
  const button = add(add(figure, "figcaption", "", language), "button", "", "Copy");
  const block = add(add(figure, "pre"), "code", "", text);
  button.onclick = () => {
    // navigator.clipboard exists only on localhost and HTTPS.
    getSelection().selectAllChildren(block);
    if (document.execCommand("copy")) button.textContent = "Copied";
  };
}

function table(parent, lines) {
  for (const [index, line] of lines.entries()) {
    const row = add(parent, "tr");
    for (const cell of line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/)) {
      inline(add(row, index ? "td" : "th"), cell.trim().replaceAll("\\|", "|"));
    }
  }
}

function inline(parent, text) {
  let done = 0;
  for (const found of text.matchAll(INLINE)) {
    const [whole, , literal, strong, emphasized, label, href] = found;
    parent.append(text.slice(done, found.index));
    done = found.index + whole.length;
    if (literal) add(parent, "code", "", literal);
    else if (href) Object.assign(add(parent, "a", "", label), { href, target: "_blank", rel: "noreferrer" });
    else inline(add(parent, strong ? "strong" : "em"), strong ?? emphasized);
  }
  parent.append(text.slice(done));
}
