//! The tables of all the shapes, turned so that a column shows how one measure grows.

use crate::chart::{Bar, Panel};
use crate::contender::Contender;
use crate::scale::measures::{
    CHANGE, CONNECT, ELEMENT_REPAIR, ESSENTIALS, KERNEL_MEMORY, LONGEST_TRANSACTION, PEAK_MEMORY, RESTART,
    START, START_CPU,
};
use crate::table::{NOT_MEASURED, Row, Table, grid};

pub const CHANGE_CPU: &str = "CPU for each slice change";

const COLUMNS: [(&str, &str); 11] = [
    ("API and DNS answer", ESSENTIALS),
    ("All answer", START),
    ("CPU until then", START_CPU),
    ("Change", CHANGE),
    ("CPU a change", CHANGE_CPU),
    ("Peak resident", PEAK_MEMORY),
    ("Kernel memory", KERNEL_MEMORY),
    ("Connect", CONNECT),
    ("Longest transaction", LONGEST_TRANSACTION),
    ("Restart", RESTART),
    ("Repair", ELEMENT_REPAIR),
];

pub fn markdown(tables: &[Table]) -> Vec<String> {
    let (shapes, others): (Vec<_>, Vec<_>) = tables.iter().partition(|table| table.size.is_some());
    let contenders = shapes.first().map_or(&[][..], |table| &table.contenders);
    let mut blocks = Vec::new();
    for contender in contenders {
        let cell = |row: Option<&Row>| row.map_or(NOT_MEASURED.to_owned(), |row| row.cell(contender));
        blocks.push(by_shape(&format!("Growth: {contender}"), &shapes, cell));
    }
    if contenders.len() > 1 {
        let cell = |row: Option<&Row>| row.map(|row| row.verdict.text.clone()).unwrap_or_default();
        blocks.push(by_shape("Growth: nodegate against the best peer", &shapes, cell));
    }
    blocks.extend(others.into_iter().map(Table::markdown));
    blocks
}

fn by_shape(title: &str, shapes: &[&Table], cell: impl Fn(Option<&Row>) -> String) -> String {
    let line = |table: &&Table| {
        let cells = COLUMNS.map(|(_, measure)| cell(table.row(measure)));
        [&[table.title.clone(), table.size.unwrap_or(0).to_string()][..], &cells].concat()
    };
    let headings = [&["Services + endpoints"][..], &COLUMNS.map(|(heading, _)| heading)].concat();
    grid(title, &headings, shapes.iter().map(line))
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
