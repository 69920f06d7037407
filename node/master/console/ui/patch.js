// Changes what is shown to match a new drawing, and keeps the nodes that both have. That keeps the user's
// selection, scroll positions, focus, and the boxes that they have opened.

/** These attributes are the user's doing, and no drawing's. */
const KEPT_ATTRIBUTES = ["open", "disabled"];
/** A box counts as scrolled to its end within this many pixels. */
const NEAR_END = 8;

/** Moves nodes out of `drawn`.
 * @param {Element} shown
 * @param {Element} drawn */
export function patch(shown, drawn) {
  const old = childrenByKey(shown);
  const wanted = [...childrenByKey(drawn)].map(([key, node]) => {
    const kept = old.get(key);
    old.delete(key);
    if (kept && patchNode(kept, node)) return kept;
    kept?.remove();
    return node;
  });
  const held = new Set();
  for (const node of old.values()) {
    const boxes = node instanceof Element ? boxesIn(node).filter(isBeingRead) : [];
    boxes.forEach((box) => box.classList.add("held"));
    if (boxes.length > 0) held.add(node);
    else node.remove();
  }
  let next = shown.firstChild;
  for (const node of wanted) {
    while (next && held.has(next)) next = next.nextSibling;
    if (node === next) next = node.nextSibling;
    else insert(shown, node, next);
  }
}

/** A node with no key of its own is known by its place among those of its kind.
 * @param {Element} parent */
function childrenByKey(parent) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  return new Map(
    [...parent.childNodes].map((node) => {
      const name = `${node.nodeName} ${(node instanceof HTMLElement && node.dataset.key) || ""}`;
      counts.set(name, (counts.get(name) ?? 0) + 1);
      return [`${counts.get(name)} ${name}`, node];
    }),
  );
}

/** Returns false if the node has to be replaced.
 * @param {Node} shown
 * @param {Node} drawn */
function patchNode(shown, drawn) {
  if (shown instanceof Text && drawn instanceof Text) {
    if (drawn.data.startsWith(shown.data)) shown.appendData(drawn.data.slice(shown.length));
    else shown.data = drawn.data;
    return true;
  }
  if (!(shown instanceof HTMLElement && drawn instanceof HTMLElement))
    return shown.isEqualNode(drawn);
  if (shown instanceof HTMLCanvasElement) return false;
  if (shown.matches("pre.output")) patchBox(shown, drawn);
  else patchElement(shown, drawn);
  return true;
}

/** @param {HTMLElement} shown
 * @param {HTMLElement} drawn */
function patchElement(shown, drawn) {
  for (const name of new Set([...shown.getAttributeNames(), ...drawn.getAttributeNames()])) {
    const value = drawn.getAttribute(name);
    if (KEPT_ATTRIBUTES.includes(name) || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    // The Content-Security-Policy forbids setting a style as an attribute.
    else if (name === "style") shown.style.cssText = value;
    else shown.setAttribute(name, value);
  }
  shown.onclick = drawn.onclick;
  patch(shown, drawn);
}

/** While the user reads a box, text is added to it, but none is taken from under their eyes.
 * @param {HTMLElement} shown
 * @param {HTMLElement} drawn */
function patchBox(shown, drawn) {
  const [before, after] = [shown.textContent ?? "", drawn.textContent ?? ""];
  if (before === after) return patchElement(shown, drawn);
  const [isRead, wasLive] = [isBeingRead(shown), shown.matches(".live")];
  if (isRead && !after.startsWith(before)) return shown.classList.add("held");
  patchElement(shown, drawn);
  if (wasLive && !isRead) shown.scrollTop = shown.scrollHeight;
}

/** A node that is moved loses its scroll position, so that is set again.
 * @param {Element} parent
 * @param {ChildNode} node
 * @param {ChildNode | null} next */
function insert(parent, node, next) {
  const boxes = node instanceof Element ? boxesIn(node) : [];
  const tops = boxes.map((box) => (box.isConnected ? box.scrollTop : undefined));
  parent.insertBefore(node, next);
  boxes.forEach((box, at) => {
    const top = tops[at] ?? (box.matches(".live") ? box.scrollHeight : 0);
    if (top > 0) box.scrollTop = top;
  });
}

/** @type {(node: Element) => Element[]} */
const boxesIn = (node) =>
  node.matches("pre.output") ? [node] : [...node.querySelectorAll("pre.output")];

/** @param {Element} box */
function isBeingRead(box) {
  const selection = getSelection();
  const hasSelection = !!selection && !selection.isCollapsed && selection.containsNode(box, true);
  const isScrolledUp = () => box.scrollHeight - box.scrollTop - box.clientHeight > NEAR_END;
  return hasSelection || (box.matches(".live") && isScrolledUp());
}
