//! Turns results into Markdown and plots.

mod markdown;
mod plot;
mod units;

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::results::{Figures, RowResult};

/// Prints a row's table, and draws its plot in `folder`.
pub(crate) fn row(result: &RowResult, folder: &Path) -> Result<()> {
    let text = markdown::row(result);
    println!("{text}");
    let file = folder.join(&result.name);
    fs::write(file.with_extension("md"), text)?;
    if let Figures::Comparison(comparison) = &result.figures {
        let title = result.title.replace('`', "");
        plot::draw(&title, comparison, &file.with_extension("svg"))?;
        if let Some(percentiles) = comparison.percentiles() {
            plot::draw(&title, &percentiles, &file.with_extension("percentiles.svg"))?;
        }
    }
    Ok(())
}

/// Prints the table of targets, and writes it to `report.md` with all the rows after it.
pub(crate) fn summary(results: &[RowResult], folder: &Path) -> Result<()> {
    let targets = markdown::targets(results);
    targets.iter().for_each(|table| println!("{table}"));
    let sections: Vec<_> = targets.into_iter().chain(results.iter().map(markdown::row)).collect();
    Ok(fs::write(folder.join("report.md"), sections.join("\n"))?)
}
