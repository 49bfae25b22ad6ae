//! Bar charts as SVG: a panel for each measure, each with its own linear scale from zero.

use crate::reading::Reading;
use crate::unit::Unit;

const WIDTH: usize = 830;
const LABEL_WIDTH: usize = 400;
const LONGEST_BAR: f64 = 340.0;
const LINE_HEIGHT: usize = 20;

pub struct Panel<'a> {
    pub title: &'a str,
    pub unit: Unit,
    pub bars: Vec<Bar<'a>>,
}

pub struct Bar<'a> {
    pub label: &'a str,
    pub reading: Reading,
    pub is_nodegate: bool,
}

pub fn svg(title: &str, panels: &[Panel<'_>]) -> String {
    let (mut body, mut y) = (String::new(), LINE_HEIGHT + 8);
    body += &text(12, y, r#"font-size="16" font-weight="bold""#, &format!("{title} (shorter is better)"));
    for Panel { title, unit, bars } in panels {
        y += LINE_HEIGHT * 3 / 2;
        body += &text(12, y, r#"font-weight="bold""#, title);
        let largest = bars.iter().map(|bar| bar.reading.value).fold(f64::MIN_POSITIVE, f64::max);
        for Bar { label, reading, is_nodegate } in bars {
            y += LINE_HEIGHT;
            let length = (reading.value / largest * LONGEST_BAR).max(1.0) as usize;
            let (top, colour) = (y - 12, if *is_nodegate { "#0969da" } else { "#8c959f" });
            body += &text(LABEL_WIDTH - 8, y, r#"text-anchor="end""#, label);
            body += &format!(
                "<rect x=\"{LABEL_WIDTH}\" y=\"{top}\" width=\"{length}\" height=\"15\" fill=\"{colour}\"/>\n"
            );
            body += &text(LABEL_WIDTH + length + 6, y, r#"text-anchor="start""#, &unit.text(*reading));
        }
    }
    let (height, title) = (y + LINE_HEIGHT, escaped(title));
    // The chart has a white background so that it stays readable on a dark page.
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" viewBox=\"0 0 {WIDTH} {height}\" \
         font-family=\"sans-serif\" font-size=\"13\" fill=\"#1f2328\">\n<title>{title}</title>\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{body}</svg>\n"
    )
}

fn text(x: usize, y: usize, attributes: &str, content: &str) -> String {
    format!("<text x=\"{x}\" y=\"{y}\" {attributes}>{}</text>\n", escaped(content))
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_are_in_proportion_and_labels_stay_text() {
        let bar = |label, seconds: f64| Bar { label, reading: seconds.into(), is_nodegate: false };
        let bars = vec![bar("<one>", 1.0), bar("four", 4.0)];
        let chart = svg("Title", &[Panel { title: "Time", unit: Unit::Seconds, bars }]);
        for part in [r#"width="85""#, r#"width="340""#, ">&lt;one&gt;<", ">4.00 s<"] {
            assert!(chart.contains(part), "{part} in {chart}");
        }
    }
}
