//! Writing results into a page of the docs, where each part has its place between two markers.

use std::fs;
use std::ops::Range;
use std::path::Path;

use crate::options::Part;
use crate::report::Report;

/// Fails if `publish` would, which is better known before a long run.
pub fn check(page: &Path, parts: &[Part]) -> Result<(), String> {
    let text = read(page)?;
    parts.iter().try_for_each(|part| place(&text, *part).map(drop))
}

/// Replaces the results of those of `parts` that the report has, and puts their charts beside the page.
pub fn publish(page: &Path, report: &Report, parts: &[Part]) -> Result<(), String> {
    let mut text = read(page)?;
    let sections = Vec::from_iter(report.sections.iter().filter(|section| parts.contains(&section.part)));
    if sections.is_empty() {
        return Err("the results hold none of these parts; name others, or none".to_owned());
    }
    for section in sections {
        let results = format!("\n{}\n{}", report.origin(), section.markdown());
        text.replace_range(place(&text, section.part)?, &results);
        if let Some((name, chart)) = section.chart() {
            write(&page.with_file_name(name), &chart)?;
        }
    }
    write(page, &text)
}

fn place(text: &str, part: Part) -> Result<Range<usize>, String> {
    let (begin, end) = (format!("<!-- results: {part} -->"), format!("<!-- end: {part} -->"));
    let start = text.find(&begin).map(|at| at + begin.len());
    let place = start.and_then(|start| Some(start..start + text[start..].find(&end)?));
    place.ok_or_else(|| format!("the page has no place for {part}; add the lines {begin} and {end}"))
}

pub fn read(path: &Path) -> Result<String, String> {
    fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

pub fn write(path: &Path, content: &str) -> Result<(), String> {
    fs::write(path, content).map_err(|error| format!("cannot write {}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    #[test]
    fn a_part_takes_only_what_is_between_its_own_markers() {
        let text = "a<!-- results: iam -->b<!-- end: iam -->c<!-- end: scale --><!-- results: scale -->";
        assert_eq!(&text[place(text, Part::Iam).unwrap()], "b");
        assert!(place(text, Part::Scale).unwrap_err().contains("<!-- end: scale -->"));
    }

    #[test]
    fn the_docs_have_a_place_for_every_part() {
        assert_eq!(check(Path::new(crate::options::PAGE), Part::value_variants()), Ok(()));
    }
}
