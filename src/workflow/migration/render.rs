//! Writes a validation's report as Markdown, and as one HTML page that needs no other file.

use super::chart;
use super::report::Block;
use crate::compare::Row;
use crate::util::text;

const STYLE: &str = "body{font:16px/1.5 system-ui,sans-serif;max-width:62rem;margin:2rem auto;padding:0 1rem;color:#1b1f24;background:#fff}\
h2{margin:2rem 0 .5rem}table{border-collapse:collapse;display:block;overflow-x:auto}\
td,th{text-align:left;vertical-align:top;padding:.3rem 1rem .3rem 0;border-bottom:1px solid #ddd}td:last-child{overflow-wrap:anywhere;min-width:14rem}\
.verdict{padding:.7rem 1rem;border-left:6px solid;font-weight:600}.pass{background:#e6f4ea;border-color:#1a7f37}\
.fail{background:#fdecea;border-color:#c62828}.inconclusive{background:#fff6dd;border-color:#b58100}\
pre{background:#f3f4f6;padding:.5rem .8rem;overflow-x:auto}figure{margin:1.2rem 0}svg{max-width:100%;height:auto}";

fn escape(text: &str) -> String {
    text.replace(char::is_control, " ")
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

pub fn html(blocks: &[Block]) -> String {
    let row = |tag: &str, cells: &[String]| {
        format!(
            "<tr>{}</tr>\n",
            text::join(cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell))), "")
        )
    };
    let part = |block: &Block| match block {
        Block::Title(title) => format!("<title>{0}</title>\n<h1>{0}</h1>", escape(title)),
        Block::Heading(heading) => format!("<h2>{}</h2>", escape(heading)),
        Block::Verdict(verdict, words) => {
            format!("<p class=\"verdict {}\">{}</p>", verdict.word(), escape(words))
        }
        Block::Text(words) => format!("<p>{}</p>", escape(words)),
        Block::List(items) => {
            format!(
                "<ul>{}</ul>",
                text::join(items.iter().map(|item| format!("<li>{}</li>", escape(item))), "\n")
            )
        }
        Block::Command(line) => format!("<pre>{}</pre>", escape(line)),
        Block::Table(rows) => format!(
            "<table>\n{}{}</table>",
            row("th", &rows[0]),
            text::join(rows[1..].iter().map(|cells| row("td", cells)), "")
        ),
        Block::Curves(metric, sides) => chart::svg(metric).map_or_else(String::new, |svg| {
            let key = sides.iter().zip(chart::COLOURS).map(|(side, (r, g, b))| {
                format!(" &ensp;<span style=\"color:rgb({r},{g},{b})\">■</span> {}", escape(side))
            });
            format!(
                "<figure><figcaption><b>{}</b>{}</figcaption>\n{svg}</figure>",
                escape(&metric.name),
                key.collect::<String>()
            )
        }),
    };
    let head = "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width\">\n\
        <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">";
    format!(
        "{head}\n<style>{STYLE}</style>\n{}\n</html>\n",
        text::join(blocks.iter().map(part), "\n")
    )
}

pub fn markdown(blocks: &[Block]) -> String {
    let plain = |words: &str| {
        escape(words)
            .replace("&quot;", "\"")
            .chars()
            .flat_map(|c| "\\`*_[]|~".contains(c).then_some('\\').into_iter().chain([c]))
            .collect::<String>()
    };
    let row = |cells: &Vec<String>| {
        format!("| {} |", text::join(cells.iter().map(|cell| plain(cell)), " | "))
    };
    let part = |block: &Block| match block {
        Block::Title(title) => format!("# {}", plain(title)),
        Block::Heading(heading) => format!("## {}", plain(heading)),
        Block::Verdict(_, words) => format!("**{}**", plain(words)),
        Block::Text(words) => plain(words),
        Block::List(items) => {
            text::join(items.iter().map(|item| format!("- {}", plain(item))), "\n")
        }
        // An indented line is code whatever it holds, where a fence could be closed.
        Block::Command(line) => format!("    {}", line.replace(char::is_control, " ")),
        Block::Table(rows) => format!(
            "{}\n|{}\n{}",
            row(&rows[0]),
            "---|".repeat(rows[0].len()),
            text::join(rows[1..].iter().map(row), "\n")
        ),
        Block::Curves(metric, sides) => {
            let lines = sides.iter().zip(sparklines(metric)).map(|(side, line)| {
                format!("- `{line}` {} on {}", plain(&metric.name), plain(side))
            });
            text::join(lines, "\n")
        }
    };
    text::join(blocks.iter().map(part), "\n\n") + "\n"
}

/// Draws the first run of each side as a line of bars, both on the same scale.
fn sparklines(row: &Row) -> [String; 2] {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let values = || row.curves.iter().flatten().flatten().map(|point| point.1);
    let low = values().fold(f64::MAX, f64::min);
    let high = values().fold(f64::MIN, f64::max);
    row.curves.each_ref().map(|curves| {
        let curve = curves.first().map_or(&[][..], Vec::as_slice);
        let bars: String = curve
            .iter()
            .step_by(curve.len().div_ceil(40).max(1))
            .map(|(_, value)| BARS[((value - low) / (high - low) * 7.0) as usize % 8])
            .collect();
        if bars.is_empty() { "-".into() } else { bars }
    })
}
