// Folds names into a set, like `web[1-3,7]`, by the last number in each.

const collator = new Intl.Collator("en", { numeric: true });

export const byName = collator.compare;

/** @param {string[]} names */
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
