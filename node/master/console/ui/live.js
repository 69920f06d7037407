// Parts of a page that are drawn again and again, and the banner that says when they no longer can be.

import { explain, isFinal } from "../api.js";
import { card, element } from "./dom.js";
import { moment } from "./format.js";
import { patch } from "./patch.js";

/** @import { Child } from "./dom.js" */

const REDRAW = "covey-redraw";
/** A part rests for this many times as long as it took to draw, so that no page keeps the master or the browser busy. */
const REST_FACTOR = 4;
const RETRY_MS = 2000;

/** For each part of this page that could not be drawn last time: why, and when it last was.
 * @type {Map<Element, {cause: string, drawnAt?: number}>} */
const stale = new Map();
const banner = Object.assign(element("div", ""), { id: "stale", role: "alert" });

/** The banner for a new page. */
export function staleBanner() {
  stale.clear();
  banner.replaceChildren();
  return banner;
}

/** Has every part of the page drawn again at once. */
export const redraw = () => dispatchEvent(new Event(REDRAW));

/** @type {(ms: number) => Promise<void>} */
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** After a refusal that would only be repeated, the part waits for the user to do something.
 * @param {AbortSignal} signal
 * @param {number} everyMs
 * @param {(signal: AbortSignal) => Promise<Child[] | undefined>} draw It gives nothing if nothing has changed. */
export function live(signal, everyMs, draw) {
  const place = element("div", "");
  let [turn, timer] = [new AbortController(), 0];
  /** @type {number | undefined} */
  let drawnAt;
  const drawNow = async () => {
    clearTimeout(timer);
    turn.abort();
    turn = new AbortController();
    const [own, began] = [AbortSignal.any([signal, turn.signal]), Date.now()];
    if (own.aborted) return;
    try {
      const children = await draw(own);
      if (own.aborted) return;
      if (children) patch(place, element("div", "", ...children));
      drawnAt = began;
      stale.delete(place);
      timer = setTimeout(drawNow, Math.max(everyMs, REST_FACTOR * (Date.now() - began)));
    } catch (error) {
      if (own.aborted) return;
      if (isFinal(error)) {
        place.replaceChildren(card("", element("span", "long bad", explain(error))));
        stale.delete(place);
      } else {
        stale.set(place, { cause: explain(error), drawnAt });
        timer = setTimeout(drawNow, RETRY_MS);
      }
    }
    place.ariaBusy = null;
    showStaleness();
  };
  const drawAfresh = () => {
    place.ariaBusy = "true";
    drawNow();
  };
  addEventListener(REDRAW, drawAfresh, { signal });
  drawAfresh();
  return place;
}

function showStaleness() {
  const parts = [...stale.values()];
  const times = parts.flatMap((it) => it.drawnAt ?? []);
  const age = times.length > 0 ? ` What is shown is from ${moment(Math.min(...times))}.` : "";
  const text = parts.length > 0 ? `This page is out of date: ${parts[0].cause}.${age}` : "";
  if (banner.textContent !== text) banner.textContent = text;
}
