//! The two kinds of chart that reports are made of: labelled rows, and lines.

use plotters::coord::Shift;
use plotters::coord::ranged1d::Ranged;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

use super::numbers::number;
use plotters::style::text_anchor::{HPos, Pos, VPos};

pub use plotters::style::RGBColor as Colour;

/// Narrow enough to stay legible when a phone scales it down.
const WIDTH: i32 = 520;
const MARGIN: i32 = 14;
const ROW_HEIGHT: i32 = 44;
const LINE_HEIGHT: i32 = 18;
/// A generous width for one character of the text font.
const CHARACTER: i32 = 7;

const INK: Colour = Colour(33, 37, 41);
const GRID: Colour = Colour(222, 226, 230);
pub const GREY: Colour = Colour(108, 117, 125);
pub const BAND: Colour = Colour(211, 215, 220);
pub const GOOD: Colour = Colour(0, 135, 90);
pub const BAD: Colour = Colour(200, 60, 30);
/// Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
pub const PALETTE: [Colour; 9] = [
    Colour(0, 114, 178),
    Colour(230, 159, 0),
    Colour(0, 158, 115),
    Colour(204, 121, 167),
    Colour(86, 180, 233),
    Colour(213, 94, 0),
    Colour(60, 60, 60),
    Colour(110, 70, 170),
    Colour(160, 160, 90),
];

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

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Point {
    pub x: f64,
    pub y: f64,
    /// Drawn hollow.
    pub doubtful: bool,
}

impl From<(f64, f64)> for Point {
    fn from((x, y): (f64, f64)) -> Self {
        Self { x, y, doubtful: false }
    }
}

#[derive(Default)]
pub struct Lines {
    pub title: String,
    pub x_axis: String,
    pub y_axis: &'static str,
    /// At most one for each colour of the palette.
    pub series: Vec<(String, Vec<Point>)>,
    /// Names for x = 0, 1, 2 and so on, if x is not a quantity.
    pub categories: Vec<String>,
    pub from_zero: bool,
}

impl Rows {
    /// `None` if there is nothing to show.
    pub fn svg(&self) -> Option<String> {
        let ends = |mark: &Mark| match *mark {
            Mark::Band(from, to) | Mark::Bar(from, to, _) | Mark::Whisker(from, to, _) => [from, to],
            Mark::Dot(at, _) => [at, at],
        };
        let values = self.rows.iter().flat_map(|row| &row.marks).flat_map(ends).collect::<Vec<_>>();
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
                    let [from, to] = ends(mark).map(|value| x.pixel(value));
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

impl Lines {
    /// `None` if there is nothing to show. Values that span more than two decades get a logarithmic axis.
    pub fn svg(&self) -> Option<String> {
        const HEIGHT: i32 = 210;
        let points = || self.series.iter().flat_map(|series| &series.1);
        let (least, most) = range(points().map(|point| point.y).chain(self.from_zero.then_some(0.0)))?;
        let log = least > 0.0 && most > 100.0 * least;
        let x = Axis::over(points().map(|point| point.x), false, (66, WIDTH - 2 * MARGIN))?;
        let legend: Vec<_> = self.series.iter().map(|series| series.0.clone()).zip(PALETTE).collect();
        Some(draw(&self.title, &[], &legend, HEIGHT + 70, |canvas, top| {
            let (top, bottom) = (top + 24, top + 24 + HEIGHT);
            let Some(y) = Axis::over([least, most], log, (bottom, top)) else { return };
            canvas.text(self.y_axis, (MARGIN, top - 14), HPos::Left, GREY);
            for (value, label) in y.labelled_ticks() {
                canvas.line(vec![(x.pixels.0, y.pixel(value)), (x.pixels.1, y.pixel(value))], GRID, 1);
                canvas.text(&label, (x.pixels.0 - 6, y.pixel(value)), HPos::Right, GREY);
            }
            let mut ticks = x.labelled_ticks();
            if !self.categories.is_empty() {
                let step = self.categories.len().div_ceil(8);
                let room = (WIDTH - 80) / CHARACTER / self.categories.len().clamp(3, 8) as i32;
                let named = self.categories.iter().enumerate().step_by(step);
                ticks = named.map(|(place, name)| (place as f64, shorten(name, room))).collect();
            } else if points().all(|point| point.x.fract() == 0.0) {
                ticks.retain(|tick| tick.0.fract() == 0.0);
            }
            canvas.x_axis(&x, ticks, &self.x_axis, top, bottom);
            for ((_, points), colour) in self.series.iter().zip(PALETTE) {
                let place = |point: &Point| (x.pixel(point.x), y.pixel(point.y));
                canvas.line(points.iter().map(place).collect(), colour, 2);
                for point in points.iter().filter(|point| point.doubtful || points.len() <= 64) {
                    let radius = if point.doubtful || points.len() == 1 { 4 } else { 2 };
                    canvas.dot(place(point), radius, colour, if point.doubtful { WHITE } else { colour });
                }
            }
        }))
    }
}

/// Keeps both ends, since names in a sweep differ at the end.
fn shorten(text: &str, room: i32) -> String {
    let (characters, half): (Vec<char>, _) = (text.chars().collect(), room.max(4) as usize / 2);
    if characters.len() <= 2 * half + 1 {
        return text.into();
    }
    characters[..half].iter().chain(&['…']).chain(&characters[characters.len() - half..]).collect()
}

fn range(values: impl IntoIterator<Item = f64>) -> Option<(f64, f64)> {
    let finite = values.into_iter().filter(|value| value.is_finite());
    finite.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

struct Axis {
    /// The ends, as logarithms if `log`.
    low: f64,
    high: f64,
    log: bool,
    pixels: (i32, i32),
}

impl Axis {
    fn over(values: impl IntoIterator<Item = f64>, log: bool, pixels: (i32, i32)) -> Option<Self> {
        let (low, high) = range(values.into_iter().map(|value| if log { value.log10() } else { value }))?;
        let pad = 0.04 * if high - low > 1e-9 * high.abs() { high - low } else { high.abs().max(0.1) };
        Some(Self { low: if low == 0.0 && !log { 0.0 } else { low - pad }, high: high + pad, log, pixels })
    }

    fn pixel(&self, value: f64) -> i32 {
        let share = (if self.log { value.log10() } else { value } - self.low) / (self.high - self.low);
        self.pixels.0 + (share.clamp(0.0, 1.0) * f64::from(self.pixels.1 - self.pixels.0)).round() as i32
    }

    fn labelled_ticks(&self) -> Vec<(f64, String)> {
        let even = |low: f64, high: f64| RangedCoordf64::from(low..high).key_points(7);
        let decades = self.low.floor() as i32..=self.high.ceil() as i32;
        let ticks = match self.high - self.low {
            _ if !self.log => even(self.low, self.high),
            ..0.8 => even(10f64.powf(self.low), 10f64.powf(self.high)),
            ..2.6 => decades.flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power))).collect(),
            span => decades.step_by(1 + span as usize / 8).map(|power| 10f64.powi(power)).collect(),
        };
        let inside = |tick: &f64| !self.log || (self.low..=self.high).contains(&tick.log10());
        let label = |tick: f64| match tick.abs() {
            0.0 | 0.001..1e6 => format!("{tick:.6}").trim_end_matches('0').trim_end_matches('.').into(),
            _ => number(tick).replace(".0e", "e"),
        };
        ticks.into_iter().filter(inside).map(|tick| (tick, label(tick))).collect()
    }
}

/// Draws a title, a caption and a legend, then has `body` fill `height` pixels from the top that it is given.
fn draw(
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
        let width = 26 + CHARACTER * name.chars().count() as i32;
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

struct Canvas<'a>(DrawingArea<SVGBackend<'a>, Shift>);

impl<'a> Canvas<'a> {
    fn put<E>(&self, element: &E)
    where
        for<'e> &'e E: plotters::element::PointCollection<'e, (i32, i32)>,
        E: plotters::element::Drawable<SVGBackend<'a>>,
    {
        self.0.draw(element).expect("drawing into a string cannot fail");
    }

    fn text(&self, text: &str, at: (i32, i32), side: HPos, colour: Colour) {
        let style = ("sans-serif", 15.5).into_font().color(&colour).pos(Pos::new(side, VPos::Center));
        self.put(&Text::new(printable(text), at, style));
    }

    fn fill(&self, from: (i32, i32), to: (i32, i32), colour: Colour) {
        self.put(&Rectangle::new([from, to], colour.filled()));
    }

    fn line(&self, points: Vec<(i32, i32)>, colour: Colour, width: u32) {
        self.put(&PathElement::new(points, colour.stroke_width(width)));
    }

    fn dot(&self, at: (i32, i32), radius: i32, edge: Colour, inside: Colour) {
        self.put(&Circle::new(at, radius + 1, edge.filled()));
        if inside != edge {
            self.put(&Circle::new(at, radius - 1, inside.filled()));
        }
    }

    fn x_axis(&self, axis: &Axis, ticks: Vec<(f64, String)>, name: &str, top: i32, bottom: i32) {
        for (value, label) in ticks {
            let x = axis.pixel(value);
            let half = CHARACTER * label.chars().count() as i32 / 2;
            self.line(vec![(x, top), (x, bottom + 3)], GRID, 1);
            self.text(&label, (x.min(WIDTH - half), bottom + 13), HPos::Center, GREY);
        }
        self.text(name, ((axis.pixels.0 + axis.pixels.1) / 2, bottom + 32), HPos::Center, GREY);
    }
}
