//! One metric's curves as SVG. Only numbers go into it, so nothing in it needs escaping.

use plotters::prelude::*;

use super::report::figure;
use crate::compare::Row;

/// The colours of the baseline and the candidate. People with red-green colour blindness can tell them apart.
pub const COLOURS: [(u8, u8, u8); 2] = [(120, 128, 140), (0, 114, 178)];

pub fn svg(row: &Row) -> Option<String> {
    let points = || row.curves.iter().flatten().flatten();
    let low = points().map(|point| point.1).reduce(f64::min)?;
    let high = points().map(|point| point.1).reduce(f64::max)?;
    let margin = ((high - low) * 0.06).max(high.abs().max(low.abs()) * 1e-3).max(1e-12);
    let first = points().map(|point| point.0).fold(0.0, f64::min);
    let last = points().map(|point| point.0).fold(1.0, f64::max);
    let mut drawn = String::new();
    if [high, low, first, last].iter().all(|end| end.abs() < 1e100) {
        let area = SVGBackend::with_string(&mut drawn, (720, 260)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(12)
            .x_label_area_size(36)
            .y_label_area_size(64)
            .build_cartesian_2d(first..last + (last - first) * 0.04, low - margin..high + margin)
            .ok()?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(1)
            .light_line_style(TRANSPARENT)
            .x_label_formatter(&|at| figure(Some(*at)))
            .bold_line_style(BLACK.mix(0.08))
            .axis_style(BLACK.mix(0.3))
            .label_style(("sans-serif", 15))
            .y_labels(6)
            .x_labels(last.clamp(2.0, 8.0) as usize + 1);
        mesh.y_label_formatter(&|value| figure(Some(*value)))
            .x_desc(row.axis.label())
            .draw()
            .ok()?;
        // The baseline's line is wider, so that it shows behind a candidate that matches it.
        for ((curves, (red, green, blue)), width) in row.curves.iter().zip(COLOURS).zip([5, 2]) {
            for curve in curves {
                let style = RGBColor(red, green, blue).stroke_width(width);
                chart
                    .draw_series(
                        LineSeries::new(curve.iter().copied(), style)
                            .point_size(if curve.len() < 3 { 3 } else { 0 }),
                    )
                    .ok()?;
            }
        }
    }
    Some(drawn)
}
