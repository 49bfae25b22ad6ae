//! The README's headline figures.
//!
//! They are copied from the text of the performance page, not from a report. A run may cover only some parts, and then
//! only the page holds the latest figures of the others.

use anyhow::{Context, Result};

use crate::markers;
use crate::options::Part;
use crate::scale::measures::{CHANGE, START, STEADY_MEMORY};
use crate::table::{COMPARISON_HEADING, grid};

/// The name in the markers of the README's block.
pub const BLOCK: &str = "headline";

/// A row to copy: how its label starts on the page, and its label in the README if that differs.
type Headline = (&'static str, Option<&'static str>);

const SCALE: [Headline; 4] = [
    (START, Some("Time from start until Services answer")),
    (CHANGE, Some("Time until traffic follows new endpoints (median)")),
    // The rest of this label gives the number of changes, which is an option.
    ("CPU for ", None),
    (STEADY_MEMORY, None),
];
const CONNECT: [Headline; 2] = [
    ("5 endpoints, with nodegate in iptables mode", Some("With nodegate in iptables mode, the default")),
    ("5 endpoints, with nodegate in nftables mode", Some("With nodegate in nftables mode")),
];
const FAILOVER: [Headline; 1] = [("Server black-holed", Some("Time until traffic follows changes again"))];

/// Returns `readme` with the figures of `page` in its block.
pub fn updated(readme: &str, page: &str) -> Result<String> {
    let table = |part| {
        PublishedTable::last_of(page, part).with_context(|| {
            format!("the page has no table of {part} to copy to the README; publish that part")
        })
    };
    let (scale, failover, connect) = (table(Part::Scale)?, table(Part::Failover)?, table(Part::Connect)?);
    let block = format!(
        "\nWith {}, on {}, beside kube-proxy {}:\n\n{}\nWhen the API server in use, one of three, goes silent:\n\n{}\n\
         {}:\n\n{}",
        scale.title,
        scale.machine,
        scale.kubernetes_version,
        scale.excerpt(&SCALE),
        failover.excerpt(&FAILOVER),
        connect.title,
        connect.excerpt(&CONNECT),
    );
    let mut readme = readme.to_owned();
    readme.replace_range(markers::find(&readme, BLOCK)?, &block);
    Ok(readme)
}

/// A table as the performance page shows it.
struct PublishedTable<'a> {
    title: &'a str,
    machine: &'a str,
    kubernetes_version: &'a str,
    contenders: Vec<&'a str>,
    /// The cells of each line, starting with its label.
    rows: Vec<Vec<&'a str>>,
}

impl<'a> PublishedTable<'a> {
    /// Reads the last table in the block of `part`. A run at several sizes has a table for each size.
    fn last_of(page: &'a str, part: Part) -> Option<Self> {
        let block = &page[markers::find(page, part).ok()?];
        // The block starts with the line that `Report::origin` writes.
        let origin = block.trim_start().lines().next()?.trim_end_matches('.');
        let item_after = |prefix| origin.split_once(prefix)?.1.split([',', ';']).next();
        let (title, table) = block.rsplit_once("### ")?.1.split_once("\n\n")?;
        let mut lines =
            table.lines().map(|line| Vec::from_iter(line.trim_matches('|').split('|').map(str::trim)));
        let contenders = lines.next()?.into_iter().skip(1).filter(|it| *it != COMPARISON_HEADING).collect();
        let (machine, kubernetes_version) = (item_after("` on ")?, item_after("Kubernetes v")?);
        Some(Self { title, machine, kubernetes_version, contenders, rows: lines.collect() })
    }

    /// A table of the contenders' medians in the chosen rows. A row that the run did not reach is left out.
    fn excerpt(&self, headlines: &[Headline]) -> String {
        let line = |&(start, new_label): &Headline| {
            let (label, cells) = self
                .rows
                .iter()
                .filter_map(|row| row.split_first())
                .find(|(label, _)| label.starts_with(start))?;
            let medians = cells.iter().take(self.contenders.len()).filter_map(|cell| cell.split(" (").next());
            Some([new_label.unwrap_or(label)].into_iter().chain(medians).map(str::to_owned).collect())
        };
        grid(&self.contenders, headlines.iter().filter_map(line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options;

    const README: &str = "Before\n<!-- results: headline -->\nold\n<!-- end: headline -->\nAfter\n";
    const PAGE: &str = "<!-- results: scale -->
`scripts/bench scale` on 2 cores of Test, Linux 6.1; nodegate 0.1.0, Kubernetes v1.34.3, nftables v1.0.6.

### 9 Services of 5 endpoints

| | nodegate | kube-proxy nftables | nodegate against the best peer |
|---|---|---|---|
| Kernel memory | 1.00 MiB | 2.00 MiB | 2.0 times better |
| Resident memory, steady | 3.00 MiB | 9.00 MiB | 3.0 times better |
<!-- end: scale -->
<!-- results: failover -->
`scripts/bench failover` on 2 cores of Test, Linux 6.1; nodegate 0.1.0, Kubernetes v1.34.3, nftables v1.0.6.

### Losing one of three API servers

| | nodegate |
|---|---|
| Server black-holed, both directions | 1.00 s (900 ms to 2.00 s) |
<!-- end: failover -->
<!-- results: connect -->
`scripts/bench connect` on 2 cores of Test, Linux 6.1; nodegate 0.1.0, Kubernetes v1.34.3, nftables v1.0.6.

### CPU time of `connect`

| | nodegate |
|---|---|
| 1 endpoint, with nodegate in nftables mode | 40.0 µs |
| 5 endpoints, with nodegate in nftables mode | 41.0 µs |
<!-- end: connect -->
";

    #[test]
    fn the_block_gets_the_medians_of_the_headline_rows() {
        let expected = "Before
<!-- results: headline -->
With 9 Services of 5 endpoints, on 2 cores of Test, beside kube-proxy 1.34.3:

| | nodegate | kube-proxy nftables |
|---|---|---|
| Resident memory, steady | 3.00 MiB | 9.00 MiB |

When the API server in use, one of three, goes silent:

| | nodegate |
|---|---|
| Time until traffic follows changes again | 1.00 s |

CPU time of `connect`:

| | nodegate |
|---|---|
| With nodegate in nftables mode | 41.0 µs |
<!-- end: headline -->
After
";
        assert_eq!(updated(README, PAGE).unwrap(), expected);
    }

    #[test]
    fn a_page_without_a_needed_part_is_an_error() {
        let error = updated(README, &PAGE.replace("failover", "iam")).unwrap_err();
        assert!(error.to_string().contains("no table of failover"), "{error}");
    }

    #[test]
    fn the_committed_readme_agrees_with_the_committed_page() {
        let [readme, page] =
            [options::README, options::PAGE].map(|file| std::fs::read_to_string(file).unwrap());
        assert_eq!(
            readme,
            updated(&readme, &page).unwrap(),
            "change figures only with scripts/bench --publish"
        );
    }
}
