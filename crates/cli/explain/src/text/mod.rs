//! A report as a person reads it.

mod paths;
mod tree;

use ops::terminal::{Page, Style, counted, short_list};

use crate::Report;
use crate::report::{Group, Kernel, KernelState, Severity};

/// The most groups, and differences of one kernel, that are written out. JSON has all.
const MOST_SHOWN: usize = 10;

impl Report {
    /// Writes the trees, and then what is wrong, assumed or unknown.
    pub fn write(&self, page: &mut Page<'_>) {
        page.styled(0, Style::Strong, format_args!("Connections to {}", self.target));
        for group in self.groups.iter().take(MOST_SHOWN) {
            page.blank();
            page.styled(0, Style::Strong, heading(group));
            if let Some(example) = &group.shown_for {
                page.styled(
                    0,
                    Style::Faint,
                    format_args!("Shown for {example}; each of the others has its own endpoints."),
                );
            }
            tree::write(page, "", &paths::of_group(group, &self.target));
        }
        if let Some(rest @ [_, ..]) = self.groups.get(MOST_SHOWN..) {
            let names = short_list(rest.iter().flat_map(|group| &group.nodes));
            page.blank();
            page.line(
                0,
                format_args!(
                    "Not shown: {} of {names}. Use --node or -o json.",
                    counted(rest.len(), "more group")
                ),
            );
        }
        section(page, "Problems", &self.problems, |page, problem| {
            let (style, label) = match problem.severity {
                Severity::Critical => (Style::Bad, "critical"),
                Severity::Warning => (Style::Warning, "warning "),
                Severity::Note => (Style::Plain, "note    "),
            };
            page.labelled(2, style, label, &problem.message);
            problem.fix.iter().for_each(|fix| page.paragraph(11, fix));
            problem.command.iter().for_each(|command| page.command(13, command));
        });
        let alike: Vec<_> = self
            .kernels
            .chunk_by(|one, next| (one.state, &one.details) == (next.state, &next.details))
            .collect();
        section(page, "In the kernel", &alike, |page, kernels| write_kernels(page, kernels));
        section(page, "Assumed", &self.assumed, |page, assumption| page.line(2, assumption));
        section(page, "Not checked", &self.not_checked, |page, gap| page.line(2, gap));
    }
}

fn heading(group: &Group) -> String {
    let nodes = short_list(&group.nodes);
    match group.proxy.program {
        Some(program) => format!("On {nodes} ({program}, {} mode)", group.proxy.mode),
        None => format!("On {nodes}"),
    }
}

fn section<T>(page: &mut Page<'_>, title: &str, entries: &[T], write: impl Fn(&mut Page<'_>, &T)) {
    if !entries.is_empty() {
        page.blank();
        page.styled(0, Style::Strong, title);
        entries.iter().for_each(|entry| write(page, entry));
    }
}

fn write_kernels(page: &mut Page<'_>, kernels: &[Kernel]) {
    let (style, label, summary) = match kernels[0].state {
        KernelState::Agrees => (Style::Good, "agrees  ", "holds the routes above"),
        KernelState::Differs => {
            (Style::Bad, "differs ", "see the log of the nodegate pod there, and `nodegate doctor`")
        }
        KernelState::Changing => (Style::Warning, "changing", "the routes kept changing; ask again"),
        KernelState::NotChecked => (Style::Warning, "unknown ", "not checked"),
    };
    let names = Vec::from_iter(kernels.iter().map(|kernel| kernel.node.as_str())).join(", ");
    page.labelled(2, style, label, format_args!("{names}: {summary}"));
    let details = &kernels[0].details;
    details.iter().take(MOST_SHOWN).for_each(|detail| page.line(11, detail));
    if details.len() > MOST_SHOWN {
        page.line(11, format_args!("and {} more, which -o json lists", details.len() - MOST_SHOWN));
    }
}
