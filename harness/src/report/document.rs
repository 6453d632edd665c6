//! A report's content, and its three forms: HTML, Markdown and terminal text.

use std::fmt::Write;
use std::path::Path;

use particle_engine::Result;

use super::chart::{Drawing, printable};

pub struct Document {
    pub title: String,
    pub headline: String,
    /// The verdict comes first.
    pub sections: Vec<Section>,
}

#[derive(Default)]
pub struct Section {
    pub title: &'static str,
    /// How to read the section.
    pub lead: &'static str,
    pub table: Table,
    pub notes: Vec<String>,
    pub plots: Vec<Plot>,
    /// Whether a terminal gets the table too.
    pub is_printed: bool,
}

pub struct Plot {
    /// The name of its files, without their endings.
    pub stem: String,
    pub drawing: Drawing,
}

impl Plot {
    pub fn new(stem: String, drawing: Option<Drawing>) -> Option<Self> {
        Some(Self { stem, drawing: drawing? })
    }

    /// Writes the SVG, and its numbers as CSV.
    pub fn write(&self, dir: &Path) -> Result<()> {
        crate::write(&dir.join(format!("{}.svg", self.stem)), &self.drawing.svg)?;
        crate::write(&dir.join(format!("{}.csv", self.stem)), &self.drawing.csv)
    }
}

/// Columns of text. An empty cell is a figure that is not known.
#[derive(Default)]
pub struct Table {
    head: Vec<&'static str>,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// Leaves out the columns that are empty throughout, and the rows that have only a name.
    pub fn new<const N: usize>(head: [&'static str; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        Self::with_columns(&head, rows.into_iter().map(Vec::from).collect())
    }

    pub(crate) fn with_columns(head: &[&'static str], mut rows: Vec<Vec<String>>) -> Self {
        rows.retain(|row| row[1..].iter().any(|cell| !cell.is_empty()));
        let columns: Vec<usize> =
            (0..head.len()).filter(|&column| rows.iter().any(|row| !row[column].is_empty())).collect();
        Self {
            head: columns.iter().map(|&column| head[column]).collect(),
            rows: rows.iter().map(|row| columns.iter().map(|&column| printable(&row[column])).collect()).collect(),
        }
    }

    pub fn text(&self) -> String {
        let head: Vec<String> = self.head.iter().map(|&name| name.into()).collect();
        let lines = || std::iter::once(&head).chain(&self.rows);
        let width = |column: usize| lines().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<usize> = (0..head.len()).map(width).collect();
        let line = |row: &Vec<String>| {
            let cells: String = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
            format!("{}\n", cells.trim_end())
        };
        lines().map(line).collect()
    }

    fn markdown(&self) -> String {
        let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let head =
            line(self.head.iter().map(|&name| name.into()).collect()) + &line(vec!["---".into(); self.head.len()]);
        let rows = self.rows.iter().map(|row| line(row.iter().map(|cell| markdown(cell)).collect()));
        if self.rows.is_empty() { String::new() } else { head + &rows.collect::<String>() + "\n" }
    }

    fn html(&self) -> String {
        let cell = |(text, column): (&String, &&str)| {
            let (class, shown) = match *column {
                "Verdict" | "Parity" if !text.is_empty() => {
                    ("", format!(r#"<span class="badge {0}">{0}</span>"#, html(text)))
                }
                _ => (if text.len() > 30 { r#" class="long""# } else { "" }, html(text)),
            };
            format!(r#"<td data-column="{column}"{class}>{shown}</td>"#)
        };
        let row =
            |row: &Vec<String>| format!("<tr>{}</tr>\n", row.iter().zip(&self.head).map(cell).collect::<String>());
        let head: String = self.head.iter().map(|name| format!("<th>{name}</th>")).collect();
        let rows: String = self.rows.iter().map(row).collect();
        if rows.is_empty() {
            rows
        } else {
            format!("<div class=\"scroll\"><table>\n<tr>{head}</tr>\n{rows}</table></div>\n")
        }
    }
}

impl Section {
    pub fn is_empty(&self) -> bool {
        self.table.rows.is_empty() && self.notes.is_empty() && self.plots.is_empty()
    }
}

impl Document {
    /// The tables that are printed, and the verdict's notes.
    pub fn text(&self) -> String {
        let printed = self.sections.iter().filter(|section| section.is_printed);
        let tables = String::from_iter(printed.map(|section| section.table.text() + "\n"));
        let notes = String::from_iter(self.sections[0].notes.iter().map(|note| format!("- {}\n", printable(note))));
        format!("{}\n\n{tables}{notes}", printable(&self.headline)).trim_end().into()
    }

    /// Without the plots, which would not come along into a pull request.
    pub fn markdown(&self) -> String {
        let mut page = format!("## {}\n\n**{}**\n\n", markdown(&self.title), markdown(&self.headline));
        for (index, section) in self.sections.iter().enumerate() {
            let notes: String = section.notes.iter().map(|note| format!("- {}\n", markdown(note))).collect();
            let body = format!("{}{notes}", section.table.markdown());
            let title = section.title;
            let lead = section.lead;
            let body = body.trim_end();
            match index {
                _ if body.is_empty() => Ok(()),
                0 => writeln!(page, "{body}\n\n{lead}\n"),
                _ => writeln!(page, "<details><summary>{title}</summary>\n\n{lead}\n\n{body}\n\n</details>"),
            }
            .ok();
        }
        page
    }

    pub fn html(&self) -> String {
        let title = html(&self.title);
        let headline = html(&self.headline);
        let style = include_str!("report.css");
        let numbered = || self.sections.iter().enumerate();
        let links: String =
            numbered().map(|(n, section)| format!("<a href=\"#s{n}\">{}</a> ", section.title)).collect();
        let mut page = format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>{title}</title>\n<style>\n{style}</style>\n\
             <h1>{title}</h1>\n<p class=\"headline\">{headline}</p>\n<nav>{links}</nav>\n"
        );
        for (n, section) in numbered() {
            let notes: String = section.notes.iter().map(|note| format!("<li>{}</li>\n", html(note))).collect();
            let plots: String = section.plots.iter().map(|plot| plot.drawing.svg.as_str()).collect();
            let title = section.title;
            let lead = section.lead;
            let table = section.table.html();
            page += &format!(
                "<section id=\"s{n}\">\n<h2>{title}</h2>\n<p class=\"lead\">{lead}</p>\n\
                 <div class=\"body\">{plots}\n{table}</div>\n<ul>{notes}</ul>\n</section>\n"
            );
        }
        page + "</html>\n"
    }
}

fn html(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn markdown(text: &str) -> String {
    let escape = |c: char| "\\`*_[]<>|~&$#".contains(c).then_some('\\').into_iter().chain([c]);
    printable(text).chars().flat_map(escape).collect()
}
