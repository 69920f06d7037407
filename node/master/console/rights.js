// What the user may ask for. Pages check this first, since the master counts each refusal against the user.

/** @import { Ability, Status } from "./types.js" */

/** @type {(me: Status, ability: Ability) => boolean} */
export const can = (me, ability) => me.can.includes(ability) || me.can.includes("admin");

/** Whether the user may see and steer all that belongs to `owner`.
 * @type {(me: Status, owner: string) => boolean} */
export const owns = (me, owner) => me.user === owner || can(me, "admin");
