//! The live view. It fits eight GPUs in 80 by 24, and gives any more room to their history.

use std::collections::{BTreeMap, VecDeque};

use futures_util::StreamExt;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Paragraph, Row, Sparkline, Table, Wrap};

use super::feed::{Frame, Frames};
use super::text;
use crate::cli::ui::signals;
use crate::monitor::Reading;
use crate::run::Interrupts;
use crate::util::{OrFail, Result, env_var};

/// How many readings of each GPU are kept.
const HISTORY_LENGTH: usize = 600;
/// The widths of the columns after the name and the history.
const WIDTHS: [u16; 6] = [4, 10, 5, 9, 4, 9];

/// Each GPU's utilization and memory, as percentages, oldest first.
type History = BTreeMap<u32, VecDeque<[Option<f64>; 2]>>;

/// Shows the live view until the user quits or the run is over. Returns the last frame.
pub async fn show(mut frame: Frame, mut frames: Frames<'_>) -> Result<Frame> {
    let (keys, mut pressed) = tokio::sync::mpsc::unbounded_channel();
    let mut interrupts = signals::listen().subscribe();
    let mut history = History::new();
    let mut terminal = ratatui::try_init()
        .or_fail("the terminal cannot show the live view", "use --once or --csv")?;
    std::thread::spawn(move || while event::read().is_ok_and(|event| keys.send(event).is_ok()) {});
    remember(&mut history, &frame);
    let outcome = loop {
        if terminal.draw(|screen| draw(screen, &frame, &history)).is_err() || frame.is_over {
            break Ok(());
        }
        tokio::select! {
            _ = interrupts.wait_for(Interrupts::any) => break Ok(()),
            Some(event) = pressed.recv() => if is_quit(&event) { break Ok(()) },
            next = frames.next() => match next.transpose() {
                Ok(Some(next)) => {
                    frame = next;
                    remember(&mut history, &frame);
                }
                ended => break ended.map(drop),
            },
        }
    };
    let _ = ratatui::try_restore();
    outcome.map(|()| frame)
}

fn is_quit(event: &Event) -> bool {
    let Event::Key(key) = event else { return false };
    matches!(
        (key.code, key.modifiers),
        (KeyCode::Char('q') | KeyCode::Esc, _) | (KeyCode::Char('c'), KeyModifiers::CONTROL)
    )
}

fn remember(history: &mut History, frame: &Frame) {
    for gpu in &frame.gpus {
        let past = history.entry(gpu.index).or_default();
        past.push_back([gpu.utilization_pct, gpu.memory_pct()]);
        past.drain(..past.len().saturating_sub(HISTORY_LENGTH));
    }
}

fn coloured(colour: Color) -> Style {
    if env_var("NO_COLOR").is_some() { Style::new() } else { Style::new().fg(colour) }
}

fn colour_of(gpu: &Reading) -> Style {
    coloured(match gpu.utilization_pct {
        None => Color::Reset,
        Some(..5.0) => Color::Red,
        Some(..50.0) => Color::Yellow,
        Some(_) => Color::Green,
    })
}

/// The last `width` values of one counter: 0 for utilization, 1 for memory.
fn recent(history: &History, gpu: &Reading, counter: usize, width: u16) -> Vec<Option<u64>> {
    let past = history
        .get(&gpu.index)
        .into_iter()
        .flatten()
        .map(|moment| moment[counter].map(|percent| percent as u64));
    let past: Vec<Option<u64>> = past.collect();
    past[past.len().saturating_sub(width.into())..].to_vec()
}

fn draw(screen: &mut ratatui::Frame, frame: &Frame, history: &History) {
    let area = screen.area();
    let count = frame.gpus.len() as u16;
    let findings: Vec<Line> = frame
        .findings
        .iter()
        .map(|finding| Line::styled(finding.message.clone(), coloured(Color::Yellow)))
        .collect();
    let finding_rows: u16 =
        findings.iter().map(|line| (line.width() as u16).div_ceil(area.width.max(1))).sum();
    let processes = text::processes(frame);
    let columns = (area.width / 40).max(1);
    let heights = [
        2,
        count + 1,
        finding_rows.max(1) + 1,
        (processes.len() as u16).div_ceil(columns).clamp(1, 8) + 1,
    ]
    .map(Constraint::Length);
    let [top, readings, found, running, rest] =
        Layout::vertical([heights[0], heights[1], heights[2], heights[3], Constraint::Fill(1)])
            .areas(area);

    screen.render_widget(Line::from("q quits").dim().right_aligned(), top);
    screen.render_widget(
        Paragraph::new(vec![
            Line::from(text::headline(frame)).bold(),
            text::money(frame).unwrap_or_default().into(),
        ]),
        top,
    );
    draw_readings(screen, readings, frame, history);
    let findings =
        if findings.is_empty() { vec![Line::from("none so far").dim()] } else { findings };
    screen.render_widget(
        Paragraph::new(findings).wrap(Wrap { trim: true }).block(section("Findings ")),
        found,
    );
    let is_unknown = frame.gpus.iter().all(|gpu| gpu.processes.is_none());
    let processes = if processes.is_empty() {
        vec![if is_unknown { "unknown" } else { "none" }.to_owned()]
    } else {
        processes
    };
    let rows = processes.chunks(columns.into()).map(|row| Row::new(row.to_vec()));
    screen.render_widget(
        Table::new(rows, vec![Constraint::Fill(1); columns.into()]).block(section("Processes ")),
        running,
    );

    if count > 0 && rest.height >= 3 * count {
        draw_charts(screen, rest, frame, history);
    }
}

fn section(title: &str) -> Block<'_> {
    Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(title)
}

/// Draws the history of each GPU's utilization and memory, side by side.
fn draw_charts(screen: &mut ratatui::Frame, area: Rect, frame: &Frame, history: &History) {
    let count = frame.gpus.len() as u16;
    let height = Constraint::Length((area.height / count).min(10));
    let strips = Layout::vertical(vec![height; count.into()]).split(area);
    for (gpu, strip) in frame.gpus.iter().zip(strips.iter()) {
        let halves: [Rect; 2] =
            Layout::horizontal([Constraint::Fill(1); 2]).spacing(2).areas(*strip);
        let charts = [("busy", colour_of(gpu)), ("memory", coloured(Color::Cyan))];
        for (counter, (name, style)) in charts.into_iter().enumerate() {
            let block = section("").title(format!("GPU {} {name} ", gpu.index));
            let chart = Sparkline::default()
                .data(recent(history, gpu, counter, halves[counter].width))
                .max(100)
                .absent_value_symbol("?")
                .style(style);
            screen.render_widget(&block, halves[counter]);
            screen.render_widget(chart, block.inner(halves[counter]));
        }
    }
}

fn draw_readings(screen: &mut ratatui::Frame, area: Rect, frame: &Frame, history: &History) {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    if frame.gpus.is_empty() {
        return screen.render_widget(Line::from("no reading yet").dim(), area);
    }
    let spare = area.width.saturating_sub(WIDTHS.iter().sum::<u16>() + 3 + 8);
    let name_width = frame
        .gpus
        .iter()
        .map(|gpu| text::name(gpu).len() as u16)
        .max()
        .unwrap_or(0)
        .clamp(4, (spare / 2).max(4));
    let extra = if area.width >= 120 { 20 } else { 0 };
    let history_width = spare.saturating_sub(name_width + extra);
    let rows = frame.gpus.iter().map(|gpu| {
        let bar = |percent: Option<u64>| {
            percent.map_or('?', |percent| BARS[(percent as usize * 7).div_ceil(100).min(7)])
        };
        let past: String = recent(history, gpu, 0, history_width).into_iter().map(bar).collect();
        let [busy, memory, temperature, power, clock, throttle] = text::counters(gpu);
        let right = |cell: String| Line::from(cell).right_aligned();
        let start = [
            right(gpu.index.to_string()),
            text::name(gpu).into(),
            Line::styled(past, colour_of(gpu)).right_aligned(),
            right(busy).style(colour_of(gpu)),
        ];
        Row::new(
            start
                .into_iter()
                .chain([memory, temperature, power, clock].map(right))
                .chain([throttle.into()]),
        )
    });
    let mut widths = [&[3, name_width, history_width][..], &WIDTHS].concat();
    widths[8] += extra;
    let titles = ["GPU", "NAME", "HISTORY", "BUSY", "MEMORY", "TEMP", "POWER", "MHz", "THROTTLE"];
    let header = titles.into_iter().map(|title| {
        if ["NAME", "THROTTLE"].contains(&title) {
            Line::from(title)
        } else {
            Line::from(title).right_aligned()
        }
    });
    screen.render_widget(Table::new(rows, widths).header(Row::new(header).bold()), area);
}
