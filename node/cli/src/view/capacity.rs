//! How much hosts offer to workloads, and how much of that is requested, used and lent.

use covey_api::{Amounts, Capacity};
use indicatif::DecimalBytes;

use crate::common::output::Format;

/// A row for each name.
pub(crate) fn print_capacity<'a>(
    title: &str,
    rows: impl IntoIterator<Item = (&'a str, Capacity)>,
) -> anyhow::Result<()> {
    let headings = [title, "CAPACITY", "REQUESTED", "USED", "RECLAIMED", "LENT"];
    Format { json: false }.table(&Vec::from_iter(rows), headings, |&(name, it)| {
        let [offered, requested, used, reclaimed, lent] =
            [it.offered, it.requested, it.used, it.reclaimed, it.lent].map(describe_amounts);
        [name.into(), offered, requested, used, reclaimed, lent]
    })
}

pub(crate) fn describe_amounts(Amounts { cpus, memory_bytes }: Amounts) -> String {
    format!("{} CPUs, {}", (cpus * 100.0).round() / 100.0, DecimalBytes(memory_bytes))
}
