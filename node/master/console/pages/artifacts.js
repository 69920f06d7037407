// The versions of artifacts, and the keepers that store them.

import { can } from "../rights.js";
import { card, element, long, state } from "../ui/dom.js";
import { bytes, moment, outOf } from "../ui/format.js";
import { live } from "../ui/live.js";
import { listPage, listTable, readList } from "../ui/tables.js";

/** @import { Columns } from "../ui/tables.js" */
/** @import { Artifact, Keeper, Page, View } from "../types.js" */

/** @type {Columns<Artifact>} */
const COLUMNS = {
  Artifact: (it) => `${it.name}:${it.version}`,
  Tags: (it) => long(it.tags.join(" ")),
  Kind: (it) => (it.image_digest ? "image" : it.is_folder ? "folder" : "file"),
  Size: { show: (it) => bytes(it.size_bytes), sortBy: (it) => it.size_bytes },
  Copies: {
    show: (it) =>
      element(
        "span",
        it.copies < it.copies_wanted ? "bad" : "",
        outOf(it.copies, it.copies_wanted),
      ),
    sortBy: (it) => it.copies - it.copies_wanted,
  },
  Keepers: (it) => long(it.keepers.join(" ")),
  Owner: (it) => it.owner,
  Created: (it) => moment(it.created),
};

/** @type {Columns<Keeper>} */
const KEEPER_COLUMNS = {
  Keeper: (it) => it.name,
  State: (it) => state(it.online ? "online" : "offline"),
  Role: (it) => (it.is_master ? "master" : "host"),
  Versions: (it) => it.artifacts,
};

/** @type {View} */
export function artifacts({ signal, me }) {
  const none = "No artifacts that you may read. “covey artifact put” makes one.";
  /** @param {AbortSignal} signal */
  const keepers = async (signal) => {
    /** @type {Page<Keeper>} */
    const list = await readList("/v1/keepers", signal);
    const options = { none: "There is none.", order: { setting: "keepers", initial: "Keeper" } };
    return [card("Keepers", ...listTable(list, KEEPER_COLUMNS, options))];
  };
  return [
    ...listPage(signal, "/v1/artifacts", COLUMNS, { none, initial: "-Created" }),
    ...(can(me, "publish") ? [live(signal, 3000, keepers)] : []),
  ];
}
