//! SVG plots: bars for a comparison and lines for a sweep, each with the range of its runs.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::units::{self, Unit, figure};
use crate::catalog::SUBJECT;
use crate::results::Comparison;

const WIDTH: u32 = 760;
const FONT: &str = "sans-serif";
const OURS: RGBColor = RGBColor(0x00, 0x72, 0xb2);
const OTHERS: RGBColor = RGBColor(0xb0, 0xb6, 0xbd);
/// Blue and orange stay apart for colour-blind readers.
const LINES: [RGBColor; 2] = [OURS, RGBColor(0xd5, 0x5e, 0x00)];
const GRID: RGBColor = RGBColor(0xe8, 0xe8, 0xe8);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub(super) fn draw(title: &str, comparison: &Comparison, file: &Path) -> Result<()> {
    let spreads: Vec<_> = comparison.cases.iter().filter_map(|case| case.spread).collect();
    let Some(highest) = spreads.iter().map(|spread| spread.max).reduce(f64::max) else {
        // A plot of an earlier run must not pass for one of this run.
        let _ = std::fs::remove_file(file);
        return Ok(());
    };
    let height = if comparison.axis.is_some() { 400 } else { 110 + 36 * spreads.len() as u32 };
    let area = SVGBackend::new(file, (WIDTH, height)).into_drawing_area();
    area.fill(&WHITE)?;
    let below_title = area.margin(10, 10, 10, 40).titled(title, (FONT, 20))?;
    let unit = Unit::of(comparison.metric, highest);
    let better = if comparison.metric.higher_is_better() { "higher" } else { "lower" };
    let scale = Scale {
        unit: unit.size,
        highest: highest / unit.size,
        name: format!("{}, {} ({better} is better)", units::name(comparison.metric), unit.name),
    };
    match &comparison.axis {
        Some(axis) => lines(&below_title, comparison, axis, &scale)?,
        None => bars(&below_title, comparison, &scale)?,
    }
    Ok(area.present()?)
}

/// The axis of the measured figure. It is linear and starts at zero.
struct Scale {
    unit: f64,
    highest: f64,
    name: String,
}

fn bars(area: &Area<'_>, comparison: &Comparison, scale: &Scale) -> Result<()> {
    let bars: Vec<_> =
        comparison.cases.iter().rev().filter_map(|case| Some((&case.name, case.spread?))).collect();
    let mut chart = ChartBuilder::on(area)
        .x_label_area_size(45)
        .y_label_area_size(170)
        .build_cartesian_2d(0.0..scale.highest * 1.2, 0.0..bars.len() as f64)?;
    (chart.configure_mesh().disable_y_mesh().disable_y_axis())
        .max_light_lines(0)
        .bold_line_style(GRID)
        .label_style((FONT, 15))
        .x_desc(&scale.name)
        .draw()?;

    let text = |side| TextStyle::from((FONT, 16)).pos(Pos::new(side, VPos::Center));
    let (left, top) = area.get_base_pixel();
    for (index, (name, spread)) in bars.into_iter().enumerate() {
        let y = index as f64 + 0.5;
        let [median, min, max] = [spread.median, spread.min, spread.max].map(|x| x / scale.unit);
        let colour = if name == SUBJECT { OURS } else { OTHERS };
        let plot = chart.plotting_area();
        plot.draw(&Rectangle::new([(0.0, y - 0.35), (median, y + 0.35)], colour.filled()))?;
        plot.draw(&PathElement::new([(min, y), (max, y)], BLACK))?;
        let value = figure(comparison.metric, spread.median);
        for (label, x, shift, side) in [(name, 0.0, -8, HPos::Right), (&value, max, 8, HPos::Left)]
        {
            let (x, y) = chart.backend_coord(&(x, y));
            area.draw_text(label, &text(side), (x - left + shift, y - top))?;
        }
    }
    Ok(())
}

/// The steps are evenly spaced, so that powers of two make a logarithmic axis.
fn lines(area: &Area<'_>, comparison: &Comparison, axis: &str, scale: &Scale) -> Result<()> {
    let steps = comparison.steps();
    let mut chart = ChartBuilder::on(area)
        .x_label_area_size(45)
        .y_label_area_size(70)
        .build_cartesian_2d(0..steps.len().max(2) - 1, 0.0..scale.highest * 1.1)?;
    // Light lines are hidden, not limited to none: on an integer axis plotters then never returns.
    (chart.configure_mesh().max_light_lines(1).light_line_style(TRANSPARENT).bold_line_style(GRID))
        .label_style((FONT, 15))
        .x_labels(steps.len())
        .x_label_formatter(&|&index| steps.get(index).map(u32::to_string).unwrap_or_default())
        .x_desc(axis)
        .y_desc(&scale.name)
        .draw()?;

    for (name, colour) in comparison.series().into_iter().zip(LINES.into_iter().cycle()) {
        let points = || {
            let steps = steps.iter().enumerate();
            steps.filter_map(|(index, &step)| Some((index, comparison.point(name, step)?)))
        };
        chart.draw_series(points().map(|(x, spread)| {
            PathElement::new([(x, spread.min / scale.unit), (x, spread.max / scale.unit)], colour)
        }))?;
        let medians = points().map(|(x, spread)| (x, spread.median / scale.unit));
        let style = colour.filled().stroke_width(2);
        (chart.draw_series(LineSeries::new(medians, style).point_size(3))?)
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    (chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft))
        .label_font((FONT, 16))
        .background_style(WHITE)
        .draw()?;
    Ok(())
}
