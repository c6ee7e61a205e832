// Keeps live pages fresh, and adds "select all" and a selection that outlasts Back.
// Everything else works without a script.

const EVERY_MS = 2000;
const PATIENCE_MS = 10000;

/**
 * Whether both do the same when pressed. If not, the focus must not pass from one to the other.
 * @param {Element} old
 * @param {Element} fresh
 */
function isSameControl(old, fresh) {
  const has = (/** @type {string} */ name) => old.getAttribute(name) === fresh.getAttribute(name);
  return old.tagName === fresh.tagName && ["href", "action", "name"].every(has);
}

/**
 * Makes a node like another, in place where it can, so that focus, scrolling and typed text stay.
 * @param {ChildNode} old
 * @param {ChildNode} fresh
 */
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element) || !isSameControl(old, fresh)) {
    old.replaceWith(fresh);
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of Array.from(fresh.attributes)) old.setAttribute(name, value);
  const before = Array.from(old.childNodes);
  const after = Array.from(fresh.childNodes);
  after.forEach((node, index) => {
    const counterpart = before[index];
    if (counterpart) morph(counterpart, node);
    else old.append(node);
  });
  for (const node of before.slice(after.length)) node.remove();
}

/** @returns {Promise<boolean>} whether the host answered */
async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.status === 401) location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const old = document.querySelector("main");
  const fresh = page.querySelector("main");
  if (!old || !fresh || response.status === 401) return false;
  document.title = page.title;
  morph(old, fresh);
  showSelection();
  return true;
}

async function stayLive() {
  while (document.querySelector("main[data-live]")) {
    await new Promise((resolve) => setTimeout(resolve, EVERY_MS));
    if (document.hidden) continue;
    const answered = await refresh().catch(() => false);
    document.querySelector("#stale")?.toggleAttribute("hidden", answered);
  }
}

/** @returns {HTMLInputElement[]} */
function boxes() {
  return Array.from(document.querySelectorAll("#selection input[name=seq]"));
}

function showSelection() {
  const every = document.querySelector("#every");
  if (!(every instanceof HTMLInputElement)) return;
  const picked = boxes().filter((box) => box.checked).length;
  every.parentElement?.removeAttribute("hidden");
  every.checked = picked > 0 && picked === boxes().length;
  every.indeterminate = picked > 0 && !every.checked;
  document.querySelectorAll("#selection button").forEach((button) => {
    button.toggleAttribute("disabled", picked === 0);
  });
}

document.addEventListener("change", ({ target }) => {
  if (target instanceof HTMLInputElement && target.id === "every") {
    for (const box of boxes()) box.checked = target.checked;
  }
  const picked = boxes().filter((box) => box.checked);
  history.replaceState({ picked: picked.map((box) => box.value) }, "");
  showSelection();
});
addEventListener("pageshow", () => {
  for (const box of boxes()) box.checked = history.state?.picked?.includes(box.value) ?? false;
  showSelection();
});
void stayLive();
