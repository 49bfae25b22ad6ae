//! The answer of `explain --all`. Its JSON is version 1: a field may be added, but not changed.

use serde::Serialize;
use terminal::{Page, Style, counted};

use crate::report::{Outcome, Problem, Report, Severity};
use crate::text::{MAX_SHOWN, section, write_problem};

/// The broken Services. Serialize it for JSON, or [`write`](Self::write) it for a person.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    version: u32,
    /// How many Services were checked.
    services: usize,
    broken: Vec<Broken>,
    /// Those that concern no one Service.
    problems: Vec<Problem>,
    assumed: Vec<String>,
    not_checked: Vec<String>,
    /// How many Services have endpoints that are unknown.
    undecided: usize,
}

#[derive(Serialize)]
struct Broken {
    service: String,
    problems: Vec<Problem>,
}

impl Overview {
    pub(super) fn new(cluster: Report, reports: impl Iterator<Item = (String, Report)>) -> Self {
        let Report { problems, assumed, not_checked, .. } = cluster;
        let mut this = Self {
            version: 1,
            services: 0,
            broken: Vec::new(),
            problems,
            assumed,
            not_checked,
            undecided: 0,
        };
        for (service, Report { mut problems, assumed, not_checked, is_incomplete, .. }) in reports {
            problems.retain(|problem| problem.severity != Severity::Note);
            this.services += 1;
            this.undecided += usize::from(is_incomplete);
            this.broken.extend((!problems.is_empty()).then_some(Broken { service, problems }));
            this.assumed.extend(assumed);
            this.not_checked.extend(not_checked);
        }
        this.broken.sort_by_key(|it| it.problems[0].severity);
        this
    }

    /// Summarises it.
    pub fn outcome(&self) -> Outcome {
        match self.undecided {
            _ if !self.broken.is_empty() || self.problems.iter().any(|it| it.severity != Severity::Note) => {
                Outcome::Trouble
            }
            0 => Outcome::Fine,
            _ => Outcome::Unknown,
        }
    }

    /// Writes each broken Service, the worst first, and then what is assumed or unknown.
    pub fn write(&self, page: &mut Page) {
        let (services, broken) = (counted(self.services, "Service"), self.broken.len());
        let undecided = match self.undecided {
            0 => String::new(),
            count => format!(", cannot tell for {count}"),
        };
        page.styled(0, Style::Strong, format_args!("Checked {services}: {broken} broken{undecided}"));
        self.broken.iter().for_each(|it| section(page, &it.service, &it.problems, write_problem));
        section(page, "Problems of the cluster", &self.problems, write_problem);
        for (title, sentences) in [("Assumed", &self.assumed), ("Not checked", &self.not_checked)] {
            section(page, title, &sentences[..sentences.len().min(MAX_SHOWN)], |page, it| page.line(2, it));
            if let hidden @ 1.. = sentences.len().saturating_sub(MAX_SHOWN) {
                page.line(2, format_args!("and {hidden} more, which -o json lists"));
            }
        }
        if let Some(Broken { service, .. }) = self.broken.first() {
            page.blank();
            page.line(
                0,
                format_args!("To see where a Service's connections go: `nodegate explain {service}`"),
            );
        }
    }
}
