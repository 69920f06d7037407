// Buttons, and the fields whose values are kept in the address.

import { set, setting } from "../address.js";
import { explain, NoAnswer } from "../api.js";
import { element } from "./dom.js";
import { redraw } from "./live.js";

const TYPING_MS = 300;

/** @param {string} label
 * @param {() => Promise<unknown>} act
 * @param {string} [question] Asked first. */
export function button(label, act, question) {
  const made = element("button", "", label);
  made.dataset.key = label;
  made.onclick = async ({ currentTarget, detail: clicks }) => {
    // By the second click of a double click, the button may stand for something else.
    if (clicks > 1 || (question && !confirm(question))) return;
    const pressed = /** @type {HTMLButtonElement} */ (currentTarget);
    pressed.disabled = true;
    await act().catch((error) => {
      const doubt =
        error instanceof NoAnswer ? ". The request was sent, and may still take effect" : "";
      alert(`${label}: ${explain(error)}${doubt}`);
    });
    pressed.disabled = false;
    redraw();
  };
  return made;
}

/** @param {string} label
 * @param {string} [name] The name of its setting. */
export function searchBox(label, name = "search") {
  const made = Object.assign(element("input", ""), {
    type: "search",
    placeholder: label,
    ariaLabel: label,
    value: setting(name),
  });
  let timer = 0;
  made.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => made.isConnected && choose(name, made.value.trim()), TYPING_MS);
  };
  return made;
}

/** @param {string} label
 * @param {string} name The name of its setting.
 * @param {Record<string, string>} options The text for each value. The empty value is the default. */
export function choice(label, name, options) {
  const choices = Object.entries(options).map(
    ([value, text]) => new Option(text, value, false, value === setting(name)),
  );
  const made = Object.assign(element("select", "", ...choices), { ariaLabel: label });
  made.oninput = () => choose(name, made.value);
  return made;
}

/** The options of a {@link choice} whose values are their own texts.
 * @type {(any: string, values: string[]) => Record<string, string>} */
export const anyOf = (any, values) => ({
  "": any,
  ...Object.fromEntries(values.map((it) => [it, it])),
});

/** @param {string} name
 * @param {string} value */
function choose(name, value) {
  set({ [name]: value });
  redraw();
}
