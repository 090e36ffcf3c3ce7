// Building and updating elements. Strings only ever become text nodes or attribute values, never markup.

/** Nested lists are flattened, and the null, false or "" of a condition is left out. */
const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(child)));

export const fill = (node, ...children) => node.replaceChildren(...nodes(children));

/** `key` tells an element from its siblings in `update`, and `label` becomes data-label. */
export function h(tag, { key, label, ...properties }, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  if (key) node.dataset.key = key;
  if (label) node.dataset.label = label;
  fill(node, children);
  return node;
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.getAttribute?.("href")}`;

/** Like `fill`, but the nodes that are there already stay, and with them the focus, the selection and scrolling. */
export function update(node, ...children) {
  const old = Map.groupBy(node.childNodes, identity);
  const wanted = nodes(children).map((fresh) => merged(old.get(identity(fresh))?.shift(), fresh));
  for (const unused of [...old.values()].flat()) unused.remove();
  let cursor = node.firstChild;
  for (const child of wanted) {
    if (child === cursor) cursor = cursor.nextSibling;
    else node.insertBefore(child, cursor);
  }
}

function merged(old, fresh) {
  if (!old) return fresh;
  if (old instanceof HTMLFormElement || old.isEqualNode(fresh)) return old; // a form's state is the user's
  if (old instanceof Text) return Object.assign(old, { data: fresh.data });
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue; // so is whether a <details> is open
    if (name === "style") old.style.cssText = fresh.style.cssText; // the security policy forbids the attribute
    else if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  update(old, [...fresh.childNodes]);
  return old;
}
