//! A chart with a labelled row for each thing measured.

use plotters::style::WHITE;
use plotters::style::text_anchor::HPos;

use super::axis::Axis;
use super::canvas::{CHARACTER, Drawing, LINE_HEIGHT, MARGIN, WIDTH, draw, shorten};
use super::colours::{BAND, Colour, GREY, GRID, INK};
use crate::report::cells::{csv, figure, text};

const ROW_HEIGHT: i32 = 44;

pub enum Mark {
    /// Context behind the other marks.
    Band(f64, f64),
    Bar(f64, f64, Colour),
    Whisker(f64, f64, Colour),
    Dot(f64, Colour),
}

pub struct Row {
    pub label: String,
    /// The row's figure, in words.
    pub note: String,
    pub marks: Vec<Mark>,
}

#[derive(Default)]
pub struct Rows {
    pub title: String,
    /// Lines under the title, for a chart that must stand alone.
    pub caption: Vec<String>,
    pub axis: &'static str,
    pub legend: Vec<(String, Colour)>,
    pub rows: Vec<Row>,
    /// Makes the axis logarithmic, with a line at 1.
    pub ratios: bool,
}

impl Mark {
    fn ends(&self) -> [f64; 2] {
        match *self {
            Mark::Band(from, to) | Mark::Bar(from, to, _) | Mark::Whisker(from, to, _) => [from, to],
            Mark::Dot(at, _) => [at, at],
        }
    }

    fn kind_and_colour(&self) -> (&'static str, Colour) {
        match *self {
            Mark::Band(..) => ("band", BAND),
            Mark::Bar(.., colour) => ("bar", colour),
            Mark::Whisker(.., colour) => ("interval", colour),
            Mark::Dot(_, colour) => ("point", colour),
        }
    }
}

impl Rows {
    /// `None` if there is nothing to show.
    pub fn drawing(&self) -> Option<Drawing> {
        Some(Drawing { svg: self.svg()?, csv: self.csv() })
    }

    fn csv(&self) -> String {
        let mut lines = vec![["row", "mark", "legend", "from", "to", "unit"].map(String::from).to_vec()];
        for row in &self.rows {
            for mark in &row.marks {
                let (kind, colour) = mark.kind_and_colour();
                let key = self.legend.iter().find(|key| key.1 == colour).map_or("", |key| &key.0);
                let [from, to] = mark.ends().map(figure);
                lines.push(vec![text(&row.label), kind.into(), text(key), from, to, self.axis.into()]);
            }
        }
        csv(lines)
    }

    fn svg(&self) -> Option<String> {
        let values = self.rows.iter().flat_map(|row| &row.marks).flat_map(Mark::ends).collect::<Vec<_>>();
        values.first()?;
        let origin = if self.ratios { 1.0 } else { 0.0 };
        let x = Axis::over(values.into_iter().chain([origin]), self.ratios, (MARGIN + 8, WIDTH - MARGIN - 8))?;
        // Names in a sweep are long and differ anywhere, so the notes move down a line rather than cut them.
        let room = (WIDTH - 2 * MARGIN) / CHARACTER;
        let is_crowded = |row: &Row| (row.label.chars().count() + row.note.chars().count()) as i32 > room;
        let drop = if self.rows.iter().any(is_crowded) { LINE_HEIGHT - 2 } else { 0 };
        let height = self.rows.len() as i32 * (ROW_HEIGHT + drop);
        // The foot of a long chart is off the screen, so its scale is repeated at the head.
        let head = if self.rows.len() > 8 { LINE_HEIGHT } else { 0 };
        Some(draw(&self.title, &self.caption, &self.legend, head + height + 46, |canvas, top| {
            for (value, label) in x.labelled_ticks().into_iter().filter(|_| head > 0) {
                canvas.text(&label, (x.pixel(value), top + head / 2), HPos::Center, GREY);
            }
            let top = top + head;
            canvas.x_axis(&x, x.labelled_ticks(), self.axis, top, top + height);
            for (row, top) in self.rows.iter().zip((top..).step_by((ROW_HEIGHT + drop) as usize)) {
                let y = top + drop + 30;
                canvas.fill((0, top), (WIDTH, y - 10), WHITE);
                canvas.line(vec![(MARGIN, top), (WIDTH - MARGIN, top)], GRID, 1);
                canvas.text(&shorten(&row.label, room), (MARGIN, top + 12), HPos::Left, INK);
                canvas.text(&row.note, (WIDTH - MARGIN, top + drop + 12), HPos::Right, GREY);
                for mark in &row.marks {
                    let [from, to] = mark.ends().map(|value| x.pixel(value));
                    match *mark {
                        Mark::Band(..) => canvas.fill((from, y - 8), (to.max(from + 1), y + 8), BAND),
                        Mark::Bar(.., colour) => canvas.fill((from, y - 6), (to, y + 6), colour),
                        Mark::Whisker(.., colour) => canvas.line(vec![(from, y), (to, y)], colour, 2),
                        Mark::Dot(_, colour) => canvas.dot((from, y), 4, colour, colour),
                    }
                }
                if self.ratios {
                    canvas.line(vec![(x.pixel(1.0), y - 9), (x.pixel(1.0), y + 11)], INK, 1);
                }
            }
        }))
    }
}
