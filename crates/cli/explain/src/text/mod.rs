//! Renders a report as text.

mod paths;
mod tree;

use terminal::{Page, Style, counted, short_list};

use crate::report::{Group, Kernel, KernelState, Problem, Report, Severity};

/// The most groups, and differences of one kernel, that are written out. JSON has all.
pub const MAX_SHOWN: usize = 10;

impl Report {
    /// Writes the trees, and then what is wrong, assumed or unknown.
    pub fn write(&self, page: &mut Page) {
        page.styled(0, Style::Strong, format_args!("Connections to {}", self.target));
        for group in self.groups.iter().take(MAX_SHOWN) {
            page.blank();
            page.styled(0, Style::Strong, heading(group));
            if let Some(example) = &group.shown_for {
                let note = format!("Shown for {example}; each of the others has its own endpoints.");
                page.styled(0, Style::Faint, note);
            }
            tree::write(page, "", &paths::of_group(group, &self.target));
        }
        if let Some(rest @ [_, ..]) = self.groups.get(MAX_SHOWN..) {
            let names = short_list(rest.iter().flat_map(|group| &group.nodes));
            page.blank();
            let count = counted(rest.len(), "more group");
            page.line(0, format_args!("Not shown: {count} of {names}. Use --node or -o json."));
        }
        section(page, "Problems", &self.problems, write_problem);
        let alike = self.kernels.chunk_by(|one, next| one.state == next.state && one.details == next.details);
        section(page, "In the kernel", &Vec::from_iter(alike), |page, kernels| write_kernels(page, kernels));
        section(page, "Assumed", &self.assumed, |page, assumption| page.line(2, assumption));
        section(page, "Not checked", &self.not_checked, |page, gap| page.line(2, gap));
    }
}

pub fn write_problem(page: &mut Page, problem: &Problem) {
    let (style, label) = match problem.severity {
        Severity::Critical => (Style::Bad, "critical"),
        Severity::Warning => (Style::Warning, "warning "),
        Severity::Note => (Style::Plain, "note    "),
    };
    page.labelled(2, style, label, &problem.message);
    problem.fix.iter().for_each(|fix| page.paragraph(11, fix));
    problem.command.iter().for_each(|command| page.verbatim(13, command));
}

fn heading(group: &Group) -> String {
    let nodes = short_list(&group.nodes);
    match group.proxy.program {
        Some(program) => format!("On {nodes} ({program}, {} mode)", group.proxy.mode),
        None => format!("On {nodes}"),
    }
}

pub fn section<T>(page: &mut Page, title: &str, entries: &[T], write: impl Fn(&mut Page, &T)) {
    if !entries.is_empty() {
        page.blank();
        page.styled(0, Style::Strong, title);
        entries.iter().for_each(|entry| write(page, entry));
    }
}

fn write_kernels(page: &mut Page, kernels: &[Kernel]) {
    let (style, label, summary) = match kernels[0].state {
        KernelState::Agrees => (Style::Good, "agrees  ", "has the routes above"),
        KernelState::Differs => {
            (Style::Bad, "differs ", "see the log of the nodegate pod there, and `nodegate doctor`")
        }
        KernelState::Changing => (Style::Warning, "changing", "the routes kept changing; ask again"),
        KernelState::NotChecked => (Style::Warning, "unknown ", "not checked"),
    };
    let names = Vec::from_iter(kernels.iter().map(|kernel| kernel.node.as_str())).join(", ");
    page.labelled(2, style, label, format_args!("{names}: {summary}"));
    let details = &kernels[0].details;
    details.iter().take(MAX_SHOWN).for_each(|detail| page.line(11, detail));
    if details.len() > MAX_SHOWN {
        page.line(11, format_args!("and {} more, which -o json lists", details.len() - MAX_SHOWN));
    }
}
