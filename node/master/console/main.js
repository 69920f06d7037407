// Logs in, and shows the page that the address names.

import { isLoggedIn, logIn, logOut } from "./api.js";
import { button, card, element, link } from "./dom.js";
import { hosts } from "./hosts.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { alerts, audit } from "./logs.js";
import { overview } from "./overview.js";
import { trends } from "./trends.js";

/** @import { View } from "./types.js" */

/** @type {Map<string, View>} */
const PAGES = new Map(
  Object.entries({
    Overview: overview,
    Hosts: hosts,
    Jobs: jobs,
    Trends: trends,
    Alerts: alerts,
    Audit: audit,
  }),
);
const LOGIN = "#login=";

let shown = new AbortController();

async function route() {
  shown.abort();
  shown = new AbortController();
  if (location.hash.startsWith(LOGIN)) {
    const token = location.hash.slice(LOGIN.length);
    history.replaceState(null, "", "/");
    const isIn = await logIn(token).then(
      () => true,
      () => false,
    );
    if (!isIn) return showLogin("That link has been used, or has expired.");
  }
  if (!isLoggedIn()) return showLogin("You are not logged in.");
  const [name, argument = ""] = location.hash.slice(2).split("/");
  const [title, page] = [...PAGES].find(([it]) => it.toLowerCase() === name) ?? [
    "Overview",
    overview,
  ];
  const view = page === jobs && /^[0-9a-f]{16}$/.test(argument) ? job : page;
  const links = [...PAGES.keys()].map((it) =>
    Object.assign(link(`#/${it.toLowerCase()}`, it), { ariaCurrent: it === title ? "page" : null }),
  );
  const leave = button("Log out", () => logOut().finally(route));
  const trouble = Object.assign(element("div", ""), { id: "trouble", role: "alert" });
  document.title = `${title} · Covey`;
  document.body.replaceChildren(
    element("nav", "", element("strong", "", "Covey"), ...links, leave),
    element("main", "", trouble, ...view(shown.signal, decodeURIComponent(argument))),
  );
}

/** @param {string} why */
function showLogin(why) {
  const how = element(
    "p",
    "",
    "Run ",
    element("code", "", "covey console"),
    ", and open the link that it prints.",
  );
  document.body.replaceChildren(element("main", "", card("Covey", element("h1", "", why), how)));
}

addEventListener("hashchange", route);
route();
