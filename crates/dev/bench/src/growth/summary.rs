//! Combines the tables of all shapes into one for each proxy, with a row for each shape and a column for each measure.

use crate::chart::{Bar, Panel};
use crate::comparison::Targets;
use crate::contender::Contender;
use crate::scale::measures::{
    AFTER_WRITE, CHANGE, CONNECT, ELEMENT_REPAIR, KERNEL_MEMORY, LONGEST_TRANSACTION, PEAK_MEMORY,
    RECOVERY_MEMORY, RESTART, START, START_API_AND_DNS, START_CPU,
};
use crate::table::{NOT_MEASURED, Row, Table, grid};

pub const CHANGE_CPU: &str = "CPU for each slice change";

/// Each column's heading, and the row that it takes from every shape's table.
const COLUMNS: [(&str, &str); 13] = [
    ("Start until API and DNS answer", START_API_AND_DNS),
    ("Start until all answer", START),
    ("CPU to start", START_CPU),
    ("Change until traffic moves", CHANGE),
    ("Of that, after the write", AFTER_WRITE),
    ("CPU per change", CHANGE_CPU),
    ("Peak resident memory", PEAK_MEMORY),
    ("Kernel memory", KERNEL_MEMORY),
    ("TCP connect", CONNECT),
    ("Longest transaction", LONGEST_TRANSACTION),
    ("Restart", RESTART),
    ("Repair of one element", ELEMENT_REPAIR),
    ("Peak memory in the restart and repairs", RECOVERY_MEMORY),
];

pub fn markdown(tables: &[Table], targets: Targets) -> Vec<String> {
    let (shapes, others): (Vec<_>, Vec<_>) = tables.iter().partition(|table| table.size.is_some());
    let contenders = shapes.first().map_or(&[][..], |table| &table.contenders);
    let mut blocks = Vec::new();
    for contender in contenders {
        let cell = |row: Option<&Row>| row.map_or(NOT_MEASURED.to_owned(), |row| row.cell(contender));
        blocks.push(by_shape(&format!("Growth: {contender}"), &shapes, cell));
    }
    if contenders.len() > 1 {
        let cell = |row: Option<&Row>| row.map(|row| row.comparison_text(targets)).unwrap_or_default();
        blocks.push(by_shape("Growth: nodegate against the best peer", &shapes, cell));
    }
    blocks.extend(others.into_iter().map(|table| table.markdown(targets)));
    blocks
}

fn by_shape(title: &str, shapes: &[&Table], cell: impl Fn(Option<&Row>) -> String) -> String {
    let line = |table: &&Table| {
        let cells = COLUMNS.map(|(_, measure)| cell(table.row(measure)));
        [&[table.title.clone(), table.size.unwrap_or(0).to_string()][..], &cells].concat()
    };
    let headings = [&["Services + endpoints"][..], &COLUMNS.map(|(heading, _)| heading)].concat();
    format!("### {title}\n\n{}", grid(&headings, shapes.iter().map(line)))
}

pub fn panels(tables: &[Table]) -> Vec<Panel<'_>> {
    let shapes = || tables.iter().filter(|table| table.size.is_some());
    let panel = |title| {
        let bars = shapes().filter_map(|table| {
            let reading = table.row(title)?.median(Contender::Nodegate.title())?;
            Some(Bar { label: &table.title, reading, is_nodegate: true })
        });
        Some(Panel { title, unit: shapes().find_map(|table| table.row(title))?.unit, bars: bars.collect() })
    };
    [START, PEAK_MEMORY, CHANGE, CONNECT].into_iter().filter_map(panel).collect()
}
