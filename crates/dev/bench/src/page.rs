//! Publishing results in the manual's performance page, and from there in the README.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::comparison::Targets;
use crate::options::Part;
use crate::report::Report;
use crate::{files, markers, readme};

/// Fails if a file lacks a block that `publish` would write. That is better found out before a long run than after it.
pub fn check(page: &Path, readme: Option<&Path>, parts: &[Part]) -> Result<()> {
    let page_blocks = parts.iter().map(|part| (page, part.to_string()));
    for (file, block) in page_blocks.chain(readme.map(|file| (file, readme::BLOCK.to_owned()))) {
        markers::find(&files::read(file)?, block)
            .with_context(|| format!("cannot publish in {}", file.display()))?;
    }
    Ok(())
}

/// Replaces the page's results for each of `parts` that the report holds, and writes their charts beside the page.
/// Then copies the headline figures from the page to `readme`.
pub fn publish(page: &Path, readme: Option<&Path>, report: &Report, parts: &[Part]) -> Result<()> {
    let sections = Vec::from_iter(report.sections.iter().filter(|section| parts.contains(&section.part)));
    ensure!(!sections.is_empty(), "the results hold none of these parts; name other parts, or none");
    check(page, readme, &Vec::from_iter(sections.iter().map(|section| section.part)))?;
    let mut text = files::read(page)?;
    for section in sections {
        let results = format!("\n{}\n{}", report.origin(), section.markdown(Targets::Hidden));
        text.replace_range(markers::find(&text, section.part)?, &results);
        if let Some((name, chart)) = section.chart() {
            files::write(&page.with_file_name(name), &chart)?;
        }
    }
    files::write(page, &text)?;
    match readme {
        Some(file) => files::write(file, &readme::updated(&files::read(file)?, &text)?),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;
    use serde_json::json;

    use super::*;
    use crate::comparison::Target;
    use crate::contender::Contender;
    use crate::options::{PAGE, README};
    use crate::scale::measures::START;
    use crate::table::Table;
    use crate::unit::Unit;

    /// Publishes a `scale` result in copies of the committed page and README, and returns their new texts.
    fn publish_scale() -> (String, String) {
        let mut table =
            Table::new("7 Services of 5 endpoints".into(), &[Contender::Nodegate, Contender::Nftables]);
        table.add(Contender::Nodegate, START, Unit::Seconds, 0.125);
        table.add(Contender::Nftables, START, Unit::Seconds, 2.0);
        table.set_target(START, Target::TimesBetter(4.0));
        let report = serde_json::from_value(json!({
            "format": 1, "command": "scripts/bench scale", "machine": "3 cores of Test, Linux 6.1", "load_average": "0",
            "versions": ["nodegate 0.1.0", "Kubernetes v1.99.0"], "sections": [{"part": "scale", "tables": [table]}],
        }));
        let folder = tempfile::tempdir().unwrap();
        let (page, readme) = (folder.path().join("page.md"), folder.path().join("README.md"));
        std::fs::copy(PAGE, &page).unwrap();
        std::fs::copy(README, &readme).unwrap();
        publish(&page, Some(&readme), &report.unwrap(), &[Part::Scale]).unwrap();
        (files::read(&page).unwrap(), files::read(&readme).unwrap())
    }

    #[test]
    fn the_published_page_compares_with_the_peers_and_names_no_target() {
        let (page, _) = publish_scale();
        assert!(page.contains(&format!("| {START} | 125 ms | 2.00 s | 16 times better |\n")), "{page}");
        assert!(!page.contains("target ("), "{page}");
    }

    #[test]
    fn publishing_writes_the_same_figures_into_the_readme() {
        let (_, readme) = publish_scale();
        let caption = "With 7 Services of 5 endpoints, on 3 cores of Test, beside kube-proxy 1.99.0:";
        assert!(readme.contains(caption) && readme.contains(" | 125 ms | 2.00 s |\n"), "{readme}");
    }

    #[test]
    fn the_committed_files_have_a_block_for_every_part() {
        check(Path::new(PAGE), Some(Path::new(README)), Part::value_variants()).unwrap();
    }
}
