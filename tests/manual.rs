//! Checks that every relative link in the project's Markdown files leads to a file, and to a heading in it.

use std::fs;
use std::path::{Path, PathBuf};

#[test]
fn every_relative_link_resolves() {
    let pages = markdown_files(Path::new(env!("CARGO_MANIFEST_DIR")));
    assert!(pages.iter().any(|page| page.ends_with("docs/README.md")), "the manual was not found");
    let mut broken = Vec::new();
    for page in &pages {
        let links = relative_links(&read(page)).into_iter().filter(|link| !resolves(page, link));
        broken.extend(links.map(|link| format!("{}: {link}", page.display())));
    }
    assert!(broken.is_empty(), "these links are broken:\n{}", broken.join("\n"));
}

#[test]
fn the_index_links_to_every_page() {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let index = docs.join("README.md");
    let linked = Vec::from_iter(relative_links(&read(&index)).iter().map(|link| docs.join(link)));
    let mut unlisted = markdown_files(&docs);
    unlisted.retain(|page| *page != index && !linked.contains(page));
    assert!(unlisted.is_empty(), "docs/README.md does not list {unlisted:?}");
}

#[test]
fn links_in_code_and_to_other_sites_are_skipped() {
    let text = "[a](a.md#b) `[c](d)` [`e`](e.md) [f](https://f.example)\n```\n[g](g.md)\n```\n![h](h.svg)";
    assert_eq!(relative_links(text), ["a.md#b", "e.md", "h.svg"]);
}

#[test]
fn anchors_are_spelled_as_on_github() {
    let text = "# The `-f` flag: what's read\n```sh\n# comment\n```\n## Limits\n### Limits";
    assert_eq!(anchors(text), ["the--f-flag-whats-read", "limits", "limits-1"]);
}

#[test]
fn a_missing_file_or_heading_does_not_resolve() {
    let readme = Path::new(env!("CARGO_MANIFEST_DIR")).join("README.md");
    let links = ["#nodegate", "#no-such-heading", "no-such-file.md", "docs/README.md#no-such-heading"];
    assert_eq!(links.map(|link| resolves(&readme, link)), [true, false, false, false]);
}

fn read(page: &Path) -> String {
    fs::read_to_string(page).unwrap_or_else(|error| panic!("cannot read {}: {error}", page.display()))
}

/// The Markdown files in `folder` and below it, apart from those in hidden folders and in Cargo's output.
fn markdown_files(folder: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(folder).expect("list a folder") {
        let entry = entry.expect("list a folder");
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.ends_with(".md") {
            pages.push(entry.path());
        } else if entry.path().is_dir() && !name.starts_with('.') && name != "target" {
            pages.extend(markdown_files(&entry.path()));
        }
    }
    pages
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    target.exists() && (anchor.is_empty() || anchors(&read(&target)).iter().any(|found| found == anchor))
}

/// The lines of `text` that are outside fenced code blocks.
fn prose(text: &str) -> impl Iterator<Item = &str> {
    text.split("```").step_by(2).flat_map(str::lines)
}

/// The destinations of the links and images in `text` that have no URL scheme.
fn relative_links(text: &str) -> Vec<String> {
    let outside_code_spans = String::from_iter(prose(text).flat_map(|line| line.split('`').step_by(2)));
    let links = outside_code_spans.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    links.filter(|link| !link.contains(':')).map(str::to_owned).collect()
}

/// The anchors that GitHub gives to the headings of `text`. A repeated heading gets a number.
fn anchors(text: &str) -> Vec<String> {
    let mut anchors = Vec::new();
    for heading in prose(text).filter(|line| line.starts_with('#')) {
        let mut base = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        base.retain(|character| character.is_alphanumeric() || "-_".contains(character));
        let mut candidates = [base.clone()].into_iter().chain((1..).map(|number| format!("{base}-{number}")));
        let unused = candidates.find(|candidate| !anchors.contains(candidate));
        anchors.extend(unused);
    }
    anchors
}
