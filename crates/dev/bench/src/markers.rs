//! The generated blocks of a Markdown file. Each lies between `<!-- results: NAME -->` and `<!-- end: NAME -->`.

use std::fmt::Display;
use std::ops::Range;

use anyhow::{Context, Result};

/// The position in `text` of everything between the two markers of the block `name`.
pub fn find(text: &str, name: impl Display) -> Result<Range<usize>> {
    let (begin, end) = (format!("<!-- results: {name} -->"), format!("<!-- end: {name} -->"));
    let start = text.find(&begin).map(|at| at + begin.len());
    let block = start.and_then(|start| Some(start..start + text[start..].find(&end)?));
    block.with_context(|| {
        format!("there is no place for the results of {name}; add the lines {begin} and {end}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "a<!-- results: iam -->b<!-- end: iam -->c<!-- end: scale --><!-- results: scale -->";

    #[test]
    fn a_block_is_only_what_lies_between_its_own_markers() {
        assert_eq!(&TEXT[find(TEXT, "iam").unwrap()], "b");
    }

    #[test]
    fn markers_in_the_wrong_order_are_an_error_that_names_them() {
        assert!(find(TEXT, "scale").unwrap_err().to_string().contains("<!-- end: scale -->"));
    }
}
