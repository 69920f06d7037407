// The hosts of a job with their output. Those that ended alike and wrote the same bytes are folded together.

import { setting } from "../address.js";
import { button } from "../ui/controls.js";
import { bar, element, faint, keyed, long, outputBox, state } from "../ui/dom.js";
import { bytes, gapMarker, hostCount } from "../ui/format.js";
import { byName, expand, fold, shorten } from "../ui/host-sets.js";
import { bytesOf, eventsOfHost } from "./watcher.js";

/** @import { Stream } from "../types.js" */
/** @import { Excerpt } from "./excerpt.js" */
/** @import { Member, Part, Watcher } from "./watcher.js" */
/** `isUnread` hosts have output that the browser has not read, and so may differ.
 * @typedef {{names: string[], host: Member, isUnread: boolean}} Group */

/** @type {Stream[]} */
const STREAMS = ["stdout", "stderr"];
const MAX_GROUPS = 100;
const MAX_OPEN_GROUPS = 5;
/** Past this many hosts, those that were ok and wrote nothing are only counted. */
const MAX_SILENT_HOSTS = 5000;
const KEEP_DOWNLOAD_MS = 60_000;

/** @param {Watcher} watcher
 * @param {Part} part
 * @param {AbortSignal} signal */
export function outputGroups(watcher, part, signal) {
  const all = groupsOf(watcher, part);
  /** @param {Group} group */
  const draw = ({ names, host, isUnread }) => {
    const [name, isLive] = [names[0], !host.status && !part.hasEnded];
    const status = host.status ?? (isLive ? "running" : "stopped");
    const title = [state(status, shorten(fold(names))), ` (${names.length}) `, faint(host.error)];
    if (isUnread && names.length > 1)
      return long(...title, faint(" Their output is not compared. Search for a host to read it."));
    const streams = STREAMS.filter((it) => host.output[it]?.offset || host.sizes?.[it]);
    if (streams.length === 0 && !isUnread) return long(...title);
    const hasCut = isUnread || streams.some((it) => host.output[it]?.text.omittedChars);
    const details = element(
      "details",
      "",
      element("summary", "", ...title, streams.includes("stderr") && faint(" · has stderr")),
      ...streams.map((it) => host.output[it] && streamBox(it, host.output[it], isLive)),
      hasCut && !isUnread && long(element("span", "warn", "Only the start and the end are shown.")),
      isUnread && long(element("span", "warn", unreadNote(host))),
      hasCut &&
        bar(
          isUnread && button("Read on", () => watcher.readHost(part, name, signal)),
          ...streams.map((it) => button(`Download ${it}`, () => download(part, name, it, signal))),
        ),
    );
    return keyed(name, Object.assign(details, { open: all.length <= MAX_OPEN_GROUPS }));
  };
  const left = all.slice(MAX_GROUPS).reduce((sum, it) => sum + it.names.length, 0);
  return [
    ...all.slice(0, MAX_GROUPS).map(draw),
    left > 0 && long(`The output of ${hostCount(left)} is left out. Search for a host to read it.`),
  ];
}

/** Failures come first, and then the largest groups that have ended.
 * @param {Watcher} watcher
 * @param {Part} part */
function groupsOf({ takesOutput }, part) {
  /** @type {(host: Member) => boolean} */
  const isUnread = ({ sizes, output }) =>
    sizes ? STREAMS.some((it) => (output[it]?.offset ?? 0) < sizes[it]) : !takesOutput;
  /** @type {(host: Member) => boolean} */
  const isShown = (host) => {
    if (host.error || host.output.stdout || host.output.stderr) return true;
    if (!host.status) return Boolean(setting("host")) && isUnread(host);
    return isUnread(host) || found.length <= MAX_SILENT_HOSTS;
  };
  const found = searched(part);
  const shown = found.filter(([, host]) => isShown(host));
  /** @type {Map<string, Group>} */
  const groups = new Map();
  for (const [name, host] of shown) {
    const excerpts = STREAMS.map((it) => host.output[it]);
    const isUnknown = isUnread(host)
      ? shown.length <= MAX_GROUPS || excerpts.some(Boolean)
      : excerpts.some((it) => it?.hasGap);
    const content = isUnknown ? name : excerpts.map((it) => it?.fingerprint);
    const key = JSON.stringify([host.status, host.error, isUnread(host), content]);
    const group = groups.get(key) ?? { names: [], host, isUnread: isUnread(host) };
    group.names.push(name);
    groups.set(key, group);
  }
  groups.forEach((it) => it.names.sort(byName));
  /** @type {(group: Group) => number} */
  const size = ({ host, names }) => (host.status ? names.length : 0);
  return [...groups.values()].sort(
    (one, other) =>
      Number(!one.host.error) - Number(!other.host.error) ||
      size(other) - size(one) ||
      byName(one.names[0], other.names[0]),
  );
}

/** The hosts that the search box asks for. A host's whole name finds only that host, even if no event has named it yet.
 * @param {Part} part
 * @returns {[string, Member][]} */
function searched({ hosts, info, hasEnded }) {
  const search = setting("host").toLowerCase();
  if (!search) return [...hosts];
  const running = hasEnded ? [] : expand(info?.running ?? "");
  const name = [...hosts.keys(), ...running].find((it) => it.toLowerCase() === search);
  if (name) return [[name, hosts.get(name) ?? { share: 0, output: {} }]];
  return [...hosts].filter(([it]) => it.toLowerCase().includes(search));
}

/** @param {Member} host */
function unreadNote({ sizes, output }) {
  const read = (output.stdout?.offset ?? 0) + (output.stderr?.offset ?? 0);
  const all = sizes ? ` of ${bytes(sizes.stdout + sizes.stderr)}` : "";
  return `This job has too much output to read at once. ${bytes(read)}${all} have been read here.`;
}

/** @param {Stream} stream
 * @param {Excerpt} excerpt
 * @param {boolean} isLive */
function streamBox(stream, { text: { head, omittedChars, tail } }, isLive) {
  const cut = element("span", "cut", omittedChars, " characters are left out here");
  const box = outputBox(stream, isLive, ...(omittedChars ? [head, cut, tail] : [head + tail]));
  return keyed(
    stream,
    element("div", "", stream === "stderr" && element("h3", "bad", stream), box),
  );
}

/** Saves all of one stream as a file.
 * @param {Part} part
 * @param {string} host
 * @param {Stream} stream
 * @param {AbortSignal} signal */
async function download(part, host, stream, signal) {
  /** @type {Blob[]} */
  const parts = [];
  for await (const events of eventsOfHost(part, host, signal)) {
    const own = events.flatMap((it) => ("stream" in it && it.stream === stream ? [it] : []));
    const pieces = own.map((it) => (it.event === "cut" ? gapMarker(it) : bytesOf(it)));
    parts.push(new Blob(pieces));
  }
  const href = URL.createObjectURL(new Blob(parts, { type: "application/octet-stream" }));
  Object.assign(element("a", ""), { href, download: `${part.id}-${host}-${stream}.txt` }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_DOWNLOAD_MS);
}
