//! Draws a tree.

use terminal::{Page, Style};

pub struct Branch {
    pub style: Style,
    pub text: String,
    pub children: Vec<Branch>,
}

impl Branch {
    pub fn leaf(style: Style, text: impl ToString) -> Self {
        Self { style, text: text.to_string(), children: Vec::new() }
    }
}

/// Writes `branches` after `margin`, which holds the vertical lines of their ancestors.
pub fn write(page: &mut Page, margin: &str, branches: &[Branch]) {
    for (index, branch) in branches.iter().enumerate() {
        let (fork, stem) =
            if index + 1 == branches.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        let inner = format!("{margin}{stem}");
        let below = if branch.children.is_empty() { "  " } else { "│ " };
        page.hanging([&format!("{margin}{fork}"), &format!("{inner}{below}")], branch.style, &branch.text);
        write(page, &inner, &branch.children);
    }
}
