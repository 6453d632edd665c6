//! The page of a chart: its title, caption and legend, and the shapes on it.

use plotters::coord::Shift;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::axis::Axis;
use super::colours::{Colour, GREY, GRID, INK};

/// Narrow enough to stay legible in a paper's column, or on a phone.
pub const WIDTH: i32 = 520;
pub const MARGIN: i32 = 14;
pub const LINE_HEIGHT: i32 = 18;
/// A generous width for one character of the text font.
pub const CHARACTER: i32 = 7;

/// A chart, and its numbers.
pub struct Drawing {
    pub svg: String,
    pub csv: String,
}

/// Keeps both ends, since names in a sweep differ at the end.
pub fn shorten(text: &str, room: i32) -> String {
    let (characters, half): (Vec<char>, _) = (text.chars().collect(), room.max(4) as usize / 2);
    if characters.len() <= 2 * half + 1 {
        return text.into();
    }
    characters[..half].iter().chain(&['…']).chain(&characters[characters.len() - half..]).collect()
}

/// Draws a title, a caption and a legend, then has `body` fill `height` pixels from the top that it is given.
pub fn draw(
    title: &str,
    caption: &[String],
    legend: &[(String, Colour)],
    height: i32,
    body: impl FnOnce(&Canvas, i32),
) -> String {
    let mut x = WIDTH;
    let mut y = 22 + LINE_HEIGHT * caption.len() as i32;
    let mut keys = Vec::new();
    for (name, colour) in legend {
        let name = shorten(name, (WIDTH - 4 * MARGIN) / CHARACTER);
        let width = 34 + CHARACTER * name.chars().count() as i32;
        if x + width > WIDTH {
            (x, y) = (MARGIN, y + LINE_HEIGHT);
        }
        keys.push((name, *colour, x, y));
        x += width;
    }
    let mut svg = String::new();
    let top = y + 14;
    let canvas = Canvas(SVGBackend::with_string(&mut svg, (WIDTH as u32, (top + height) as u32)).into_drawing_area());
    canvas.fill((0, 0), (WIDTH, top + height), WHITE);
    let bold = ("sans-serif", 17, FontStyle::Bold).into_font().color(&INK);
    canvas.put(&Text::new(printable(&shorten(title, 58)), (MARGIN, 10), bold));
    for (line, y) in caption.iter().zip((22 + LINE_HEIGHT..).step_by(LINE_HEIGHT as usize)) {
        canvas.text(&shorten(line, (WIDTH - 2 * MARGIN) / CHARACTER), (MARGIN, y), HPos::Left, GREY);
    }
    for (name, colour, x, y) in keys {
        canvas.fill((x, y - 5), (x + 10, y + 5), colour);
        canvas.text(&name, (x + 15, y), HPos::Left, INK);
    }
    body(&canvas, top);
    // Dropping the back end closes the document.
    drop(canvas);
    // What the back end repeats on every element is half of the file.
    let font = r#" font-family="sans-serif" font-size="12.5""#;
    let idle = [font, r#" opacity="1""#, r#" stroke="none""#, r#" stroke-width="1""#, r#" text-anchor="start""#];
    idle.iter().fold(svg, |svg, attribute| svg.replace(attribute, "")).replacen("<svg", &format!("<svg{font}"), 1)
}

/// XML has no way to write most control characters, nor the last two of the first plane. A terminal obeys the former.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ")
}

pub struct Canvas<'a>(DrawingArea<SVGBackend<'a>, Shift>);

impl<'a> Canvas<'a> {
    fn put<E>(&self, element: &E)
    where
        for<'e> &'e E: plotters::element::PointCollection<'e, (i32, i32)>,
        E: plotters::element::Drawable<SVGBackend<'a>>,
    {
        self.0.draw(element).expect("drawing into a string cannot fail");
    }

    pub fn text(&self, text: &str, at: (i32, i32), side: HPos, colour: Colour) {
        let style = ("sans-serif", 15.5).into_font().color(&colour).pos(Pos::new(side, VPos::Center));
        self.put(&Text::new(printable(text), at, style));
    }

    pub fn fill(&self, from: (i32, i32), to: (i32, i32), colour: Colour) {
        self.put(&Rectangle::new([from, to], colour.filled()));
    }

    pub fn line(&self, points: Vec<(i32, i32)>, colour: Colour, width: u32) {
        self.put(&PathElement::new(points, colour.stroke_width(width)));
    }

    pub fn dashes(&self, points: Vec<(i32, i32)>, colour: Colour) {
        self.put(&DashedPathElement::new(points, 5, 4, colour.stroke_width(1)));
    }

    pub fn dot(&self, at: (i32, i32), radius: i32, edge: Colour, inside: Colour) {
        self.put(&Circle::new(at, radius + 1, edge.filled()));
        if inside != edge {
            self.put(&Circle::new(at, radius - 1, inside.filled()));
        }
    }

    pub fn x_axis(&self, axis: &Axis, ticks: Vec<(f64, String)>, name: &str, top: i32, bottom: i32) {
        for (value, label) in ticks {
            let x = axis.pixel(value);
            let half = CHARACTER * label.chars().count() as i32 / 2;
            self.line(vec![(x, top), (x, bottom + 3)], GRID, 1);
            self.text(&label, (x.min(WIDTH - half), bottom + 13), HPos::Center, GREY);
        }
        self.text(name, ((axis.pixels.0 + axis.pixels.1) / 2, bottom + 32), HPos::Center, GREY);
    }
}
