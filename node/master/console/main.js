// Logs in, and shows the page that the address names.

import { pathParts } from "./address.js";
import { explain, get, isLoggedIn, logIn, logOut, onSessionChange, Refusal } from "./api.js";
import { job } from "./job/page.js";
import { alerts } from "./pages/alerts.js";
import { artifacts } from "./pages/artifacts.js";
import { audit } from "./pages/audit.js";
import { batches } from "./pages/batches.js";
import { host } from "./pages/host.js";
import { hosts } from "./pages/hosts.js";
import { jobs } from "./pages/jobs.js";
import { overview } from "./pages/overview.js";
import { sync, syncs } from "./pages/syncs.js";
import { trends } from "./pages/trends.js";
import { workload } from "./pages/workload.js";
import { workloads } from "./pages/workloads.js";
import { button } from "./ui/controls.js";
import { card, element, faint, link } from "./ui/dom.js";
import { staleBanner } from "./ui/live.js";

/** @import { Child } from "./ui/dom.js" */
/** @import { Status, View } from "./types.js" */

/** `one` is the page of one thing in the list.
 * @type {{title: string, list: View, one?: View}[]} */
const SECTIONS = [
  { title: "Overview", list: overview },
  { title: "Hosts", list: hosts, one: host },
  { title: "Jobs", list: jobs, one: job },
  { title: "Workloads", list: workloads, one: workload },
  { title: "Batches", list: batches },
  { title: "Artifacts", list: artifacts },
  { title: "Syncs", list: syncs, one: sync },
  { title: "Trends", list: trends },
  { title: "Alerts", list: alerts },
  { title: "Audit", list: audit },
];
const LOGIN = "#login=";
const RETRY_MS = 3000;

let shown = new AbortController();
/** Who is logged in. A change of rights shows after a reload.
 * @type {Status | undefined} */
let me;

async function route() {
  shown.abort();
  const { signal } = (shown = new AbortController());
  if (location.hash.startsWith(LOGIN)) {
    const token = location.hash.slice(LOGIN.length);
    history.replaceState(null, "", "/");
    return useLink(token);
  }
  if (!isLoggedIn()) {
    me = undefined;
    return showLogin("You are not logged in.");
  }
  try {
    me ??= /** @type {Status} */ (await get("/v1/status", signal));
    if (!signal.aborted) showPage(signal, me);
  } catch (error) {
    if (signal.aborted) return;
    showNotice(`Nothing can be shown: ${explain(error)}.`, "The console keeps trying.");
    setTimeout(() => signal.aborted || route(), RETRY_MS);
  }
}

/** @param {string} token */
async function useLink(token) {
  try {
    await logIn(token);
    me = undefined;
    route();
  } catch (error) {
    if (error instanceof Refusal && error.status === 401)
      return showLogin("That link has been used, or has expired.");
    showNotice(
      `You could not be logged in: ${explain(error)}.`,
      button("Try again", () => useLink(token)),
    );
  }
}

/** @param {AbortSignal} signal
 * @param {Status} me */
function showPage(signal, me) {
  const { name, argument } = pathParts();
  const section = SECTIONS.find((it) => it.title.toLowerCase() === name) ?? SECTIONS[0];
  const view = (argument && section.one) || section.list;
  const links = SECTIONS.map(({ title }) =>
    Object.assign(link(`#/${title.toLowerCase()}`, title), {
      ariaCurrent: title === section.title ? "page" : null,
    }),
  );
  const leave = button("Log out", () =>
    logOut().then(route, (error) => {
      if (isLoggedIn()) alert(`You are still logged in: ${explain(error)}.`);
    }),
  );
  document.title = [argument, section.title, "Covey"].filter(Boolean).join(" · ");
  document.body.replaceChildren(
    element("nav", "", element("strong", "", "Covey"), ...links, faint(me.user), leave),
    element("main", "", staleBanner(), ...view({ signal, argument, me })),
  );
}

/** @param {string} why */
function showLogin(why) {
  showNotice(
    why,
    "Run ",
    element("code", "", "covey console"),
    ", and open the link that it prints.",
  );
}

/** @param {string} title
 * @param {Child[]} advice */
function showNotice(title, ...advice) {
  const notice = card("Covey", element("h1", "", title), element("p", "", ...advice));
  document.body.replaceChildren(element("main", "", notice));
}

addEventListener("hashchange", route);
onSessionChange(() => {
  me = undefined;
  route();
});
route();
