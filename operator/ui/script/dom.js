// Building elements, and bringing the page up to date with them.

// el builds an element. Strings become text nodes, so names and tags are never markup. A text that
// ticks should be a string of its own, so that a selection of its neighbours survives it.
function el(tag, className, ...children) {
  const e = document.createElement(tag);
  e.className = className;
  e.append(...children.flat(Infinity).filter(Boolean));
  return e;
}

// keyed names an element among its siblings, so that patch finds it again when others come and go.
function keyed(key, e) {
  e.dataset.key = key;
  return e;
}

const tag = (text, className = "") => el("span", `tag ${className}`, text);
const section = (key, title, ...content) => keyed(key, el("section", "", el("h2", "", title), content));
const row = (key, ...cells) => keyed(key, el("div", "row", cells));
const rows = (list, none) => list.length ? el("div", "card rows", list) : el("p", "soft", none);

// patch gives parent these children. It changes only the texts and attributes that differ, so that a
// selection and the focus survive.
function patch(parent, children) {
  const kind = node => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const unused = new Map();
  for (const old of parent.childNodes) {
    if (!unused.has(kind(old))) unused.set(kind(old), []);
    unused.get(kind(old)).push(old);
  }
  const next = children.flat(Infinity).filter(Boolean).map(child => {
    const old = unused.get(kind(child))?.shift();
    if (old) patchNode(old, child);
    return old ?? child;
  });
  [...unused.values()].flat().forEach(old => old.remove());
  let place = parent.firstChild;
  for (const child of next) {
    if (child === place) place = place.nextSibling;
    else parent.insertBefore(child, place);
  }
}

function patchNode(old, next) {
  if (old.isEqualNode(next)) return;
  if (old instanceof Text) {
    old.data = next.data;
    return;
  }
  old.getAttributeNames().filter(name => !next.hasAttribute(name)).forEach(name => old.removeAttribute(name));
  for (const { name, value } of next.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...next.childNodes]);
}
