// Sets of hosts, like `web[1-3,7]`.

const MAX_SET_CHARS = 300;
const collator = new Intl.Collator("en", { numeric: true });

export const byName = collator.compare;

/** Folds names by the last number in each.
 * @param {string[]} names */
export function fold(names) {
  /** @type {Map<string, string[]>} */
  const patterns = new Map();
  for (const name of names) {
    const [, before = name, number = "", after = ""] = /^(.*?)(\d+)(\D*)$/.exec(name) ?? [];
    const key = number ? `${before}/${after}` : name;
    const numbers = patterns.get(key) ?? [];
    numbers.push(number);
    patterns.set(key, numbers);
  }
  const sets = [...patterns].map(([key, numbers]) =>
    key.replace("/", numbers.length === 1 ? numbers[0] : `[${ranges(numbers)}]`),
  );
  return sets.sort(byName).join(",");
}

/** @param {string[]} numbers */
function ranges(numbers) {
  /** @type {[first: string, last: string][]} */
  const runs = [];
  for (const number of numbers.sort(
    (one, other) => one.length - other.length || Number(one) - Number(other),
  )) {
    const run = runs.at(-1);
    if (run && String(Number(run[1]) + 1).padStart(run[0].length, "0") === number) run[1] = number;
    else runs.push([number, number]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join(",");
}

/** The names in a set that the master has folded, in order.
 * @param {string} set
 * @returns {Generator<string>} */
export function* expand(set) {
  for (const term of set.match(/([^,[]|\[[^\]]*\])+/g) ?? []) {
    const [, before, ranges, after] = /^(.*?)\[(.*?)\](.*)$/.exec(term) ?? [];
    if (ranges === undefined) yield term;
    for (const range of ranges?.split(",") ?? []) {
      const [first, last = first] = range.split("-");
      for (let number = BigInt(first); number <= BigInt(last); number++)
        yield* expand(before + `${number}`.padStart(first.length, "0") + after);
    }
  }
}

/** @type {(set: string) => string} */
export const shorten = (set) =>
  set.length > MAX_SET_CHARS ? `${set.slice(0, MAX_SET_CHARS)}…` : set;
