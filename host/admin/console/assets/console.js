// Keeps live pages fresh, adds "select all", sends a form only once, and keeps a selection and an
// unsent edit. Everything else works without a script.

const EVERY_MS = 2000;
const HIDDEN_EVERY_MS = 30000;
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
    // What someone has unfolded stays so.
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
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
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const old = document.querySelector("#main");
  const fresh = page.querySelector("#main");
  // A proxy may answer in the host's place, with a page of its own.
  if (!old || !fresh || !page.querySelector("script[src$='/console.js']")) return false;
  document.title = page.title;
  // The form to sign in has no header, and says why it is shown.
  if (page.querySelector(".top")) morph(old, fresh);
  else document.body.replaceWith(page.body);
  showSelection();
  return true;
}

/** A hidden tab is refreshed seldom, for its title, and at once when it is shown again. */
function nextTurn() {
  return new Promise((resolve) => {
    setTimeout(resolve, document.hidden ? HIDDEN_EVERY_MS : EVERY_MS);
    document.onvisibilitychange = resolve;
  });
}

async function stayLive() {
  while (document.querySelector("main[data-live]")) {
    await nextTurn();
    const answered = await refresh().catch(() => false);
    document.querySelector("#stale")?.toggleAttribute("hidden", answered);
    if (!answered) document.title = "Out of date · Caddis";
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

let hasBeenClicked = false;
document.addEventListener("click", (event) => {
  // The second half of a double click that opened this page must not confirm what it asks.
  const isOnButton = event.target instanceof Element && event.target.closest("button") !== null;
  if (event.detail > 1 && !hasBeenClicked && isOnButton) event.preventDefault();
  else hasBeenClicked = true;
});

let sentAt = -Infinity;
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement) || form.method !== "post") return;
  // The answer to a second click would hide what the first one did.
  if (event.timeStamp - sentAt < PATIENCE_MS) event.preventDefault();
  else sentAt = event.timeStamp;
  if (form.action.endsWith("/sign-out")) sessionStorage.clear();
});

/** Keeps an edit in this tab, so that it outlasts Back and a new sign-in. */
function keepDraft() {
  const field = document.querySelector("textarea[data-letter]");
  if (!(field instanceof HTMLTextAreaElement)) return;
  const key = `draft ${field.dataset.letter ?? ""}`;
  const draft = sessionStorage.getItem(key);
  if (draft !== null && draft !== field.defaultValue) {
    field.value = draft;
    document.querySelector("#draft")?.removeAttribute("hidden");
  }
  field.addEventListener("input", () => {
    sessionStorage.clear();
    sessionStorage.setItem(key, field.value);
  });
  document.querySelector("[data-drops-draft]")?.addEventListener("click", () => {
    sessionStorage.clear();
  });
}

addEventListener("pageshow", () => {
  sentAt = -Infinity;
  for (const box of boxes()) box.checked = history.state?.picked?.includes(box.value) ?? false;
  showSelection();
});
void stayLive();
keepDraft();
