//! Writes names as one short set, the way `nodeset --fold` does.

use std::collections::{BTreeMap, BTreeSet};

/// A run of digits. Shorter runs sort first, which for equal padding is numeric order.
type Number<'a> = (usize, &'a str);

/// The names with one text skeleton whose numbers make a full product: a set on each axis.
type Block<'a> = Vec<BTreeSet<Number<'a>>>;

/// Longer runs of digits may not fit a range's integers, and count as text.
const MAX_DIGITS: usize = 18;

/// Orders names as people do, with `n9` before `n10`.
pub fn natural_key(name: &str) -> impl Ord + use<> {
    let (skeleton, numbers) = split(name);
    (skeleton, numbers.iter().map(|&(len, digits)| (len, digits.to_owned())).collect::<Vec<_>>())
}

pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut shapes = BTreeMap::<String, Vec<Vec<Number>>>::new();
    for (skeleton, numbers) in names.into_iter().map(split) {
        shapes.entry(skeleton).or_default().push(numbers);
    }
    let mut terms = Vec::new();
    for (skeleton, mut points) in shapes {
        points.sort_unstable();
        // Sorted names that differ only in their last number are neighbours, and make a block at once.
        let last_axis = points[0].len().saturating_sub(1);
        let rows = points.chunk_by(|a, b| a[..last_axis] == b[..last_axis]);
        let block = |row: &[Vec<Number<'a>>]| {
            Block::from_iter(
                (0..row[0].len()).map(|axis| row.iter().map(|point| point[axis]).collect()),
            )
        };
        let mut blocks = Vec::from_iter(rows.map(block));
        for axis in (0..last_axis).rev() {
            blocks = merge_along(blocks, axis);
        }
        blocks.sort();
        terms.extend(blocks.iter().map(|block| render(&skeleton, block)));
    }
    terms.join(",")
}

/// Takes the numbers out of a name, leaving a `%` for each.
fn split(name: &str) -> (String, Vec<Number<'_>>) {
    let mut skeleton = String::new();
    let mut numbers = Vec::new();
    let mut rest = name;
    while let Some(first) = rest.chars().next() {
        let numeric = first.is_ascii_digit();
        let end = rest.find(|c: char| c.is_ascii_digit() != numeric).unwrap_or(rest.len());
        let run;
        (run, rest) = rest.split_at(end);
        if numeric && run.len() <= MAX_DIGITS {
            skeleton.push('%');
            numbers.push((run.len(), run));
        } else {
            skeleton.push_str(run);
        }
    }
    (skeleton, numbers)
}

/// Joins the blocks that differ on this axis alone.
fn merge_along<'a>(blocks: Vec<Block<'a>>, axis: usize) -> Vec<Block<'a>> {
    let mut merged = BTreeMap::<Block, BTreeSet<Number>>::new();
    for mut block in blocks {
        let numbers = std::mem::take(&mut block[axis]);
        merged.entry(block).or_default().extend(numbers);
    }
    let restore = |(mut block, numbers): (Block<'a>, _)| {
        block[axis] = numbers;
        block
    };
    merged.into_iter().map(restore).collect()
}

fn render(skeleton: &str, block: &Block) -> String {
    let mut term = String::new();
    for (axis, text) in skeleton.split('%').enumerate() {
        term.push_str(text);
        match block.get(axis) {
            Some(numbers) if numbers.len() > 1 => term.push_str(&format!("[{}]", ranges(numbers))),
            Some(numbers) => term.extend(numbers.iter().map(|(_, digits)| *digits)),
            None => {}
        }
    }
    term
}

fn ranges(numbers: &BTreeSet<Number>) -> String {
    let mut runs: Vec<(&str, &str)> = Vec::new();
    for &(_, digits) in numbers {
        match runs.last_mut() {
            Some((first, last)) if continues(first, last, digits) => *last = digits,
            _ => runs.push((digits, digits)),
        }
    }
    let text = |&(first, last): &(&str, &str)| {
        if first == last { first.to_owned() } else { format!("{first}-{last}") }
    };
    runs.iter().map(text).collect::<Vec<_>>().join(",")
}

/// Whether `first-next` is a valid range that spells `next` right after `last`.
fn continues(first: &str, last: &str, next: &str) -> bool {
    let width = first.len();
    let padded = width > 1 && first.starts_with('0');
    let follows = last.parse::<u64>().is_ok_and(|last| next.parse() == Ok(last + 1));
    follows
        && if padded { next.len() == width } else { !next.starts_with('0') && next.len() >= width }
}
