//! A chart of points, which lines join and which may have intervals and labels.

use plotters::style::WHITE;
use plotters::style::text_anchor::HPos;

use super::axis::{Axis, range};
use super::canvas::{CHARACTER, Canvas, Drawing, MARGIN, WIDTH, draw, shorten};
use super::colours::{Colour, GREY, GRID, PALETTE};
use super::labels::Labels;
use crate::report::cells::{csv, figure, optional, text};

const LEFT: i32 = 66;
const HEIGHT: i32 = 210;
const HEIGHT_WITH_LABELS: i32 = 320;
const LABEL_CHARACTERS: i32 = 30;

#[derive(Clone, Default, PartialEq)]
pub struct Point {
    pub x: f64,
    pub y: f64,
    pub x_interval: Option<[f64; 2]>,
    pub y_interval: Option<[f64; 2]>,
    pub label: String,
    /// Drawn hollow.
    pub doubtful: bool,
}

impl From<(f64, f64)> for Point {
    fn from((x, y): (f64, f64)) -> Self {
        Self { x, y, ..Self::default() }
    }
}

/// A dashed line to read the points against, such as a limit.
#[derive(Clone)]
pub struct Guide {
    pub name: String,
    pub corners: Vec<(f64, f64)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Scale {
    /// Logarithmic if the values span more than two decades.
    #[default]
    Fitted,
    FromZero,
    /// Both axes are.
    Logarithmic,
}

#[derive(Default)]
pub struct Lines {
    pub title: String,
    /// Lines under the title, for a chart that must stand alone.
    pub caption: Vec<String>,
    pub x_axis: String,
    pub y_axis: &'static str,
    /// At most one for each colour of the palette.
    pub series: Vec<(String, Vec<Point>)>,
    pub guides: Vec<Guide>,
    /// Names for x = 0, 1, 2 and so on, if x is not a quantity.
    pub categories: Vec<String>,
    pub scale: Scale,
    /// Whether a series is only points, with no line through them.
    pub is_scattered: bool,
}

/// Both axes.
struct Frame {
    x: Axis,
    y: Axis,
}

impl Frame {
    fn pixel(&self, x: f64, y: f64) -> (i32, i32) {
        (self.x.pixel(x), self.y.pixel(y))
    }
}

impl Lines {
    /// `None` if there is nothing to show.
    pub fn drawing(&self) -> Option<Drawing> {
        self.points().next()?;
        Some(Drawing { svg: self.svg()?, csv: self.csv() })
    }

    fn points(&self) -> impl Iterator<Item = &Point> {
        self.series.iter().flat_map(|series| &series.1)
    }

    fn csv(&self) -> String {
        let head = ["series", "label", &self.x_axis, "x_low", "x_high", self.y_axis, "y_low", "y_high"];
        let ends = |interval: Option<[f64; 2]>| [0, 1].map(|end| optional(interval.map(|ends| figure(ends[end]))));
        let line = |name: &str, point: &Point| {
            let x = self.categories.get(point.x as usize).map_or_else(|| figure(point.x), |category| text(category));
            let [x_low, x_high] = ends(point.x_interval);
            let [y_low, y_high] = ends(point.y_interval);
            vec![text(name), text(&point.label), x, x_low, x_high, figure(point.y), y_low, y_high]
        };
        let mut lines = vec![head.map(text).to_vec()];
        for (name, points) in &self.series {
            lines.extend(points.iter().map(|point| line(name, point)));
        }
        for guide in &self.guides {
            lines.extend(guide.corners.iter().map(|&corner| line(&guide.name, &corner.into())));
        }
        csv(lines)
    }

    /// All that an axis must reach. An interval of few rounds can be vast, so it gets limited room.
    fn reach(&self, of_point: fn(&Point) -> (f64, Option<[f64; 2]>), of_corner: fn(&(f64, f64)) -> f64) -> Vec<f64> {
        let mut values = Vec::from_iter(self.points().map(|point| of_point(point).0));
        values.extend(self.guides.iter().flat_map(|guide| &guide.corners).map(of_corner));
        let (least, most) = range(values.iter().copied()).unwrap_or_default();
        let room = if most == 0.0 { f64::INFINITY } else { (most - least).max(0.5 * most.abs()) };
        let ends = self.points().flat_map(|point| of_point(point).1).flatten();
        values.extend(ends.map(|end| end.clamp(least - room, most + room)));
        values
    }

    fn svg(&self) -> Option<String> {
        let mut xs = self.reach(|point| (point.x, point.x_interval), |corner| corner.0);
        xs.extend(self.categories.last().map(|_| [-0.3, self.categories.len() as f64 - 0.7]).into_iter().flatten());
        let ys = self.reach(|point| (point.y, point.y_interval), |corner| corner.1);
        let (least, most) = range(ys.into_iter().chain((self.scale == Scale::FromZero).then_some(0.0)))?;
        let is_log = self.scale == Scale::Logarithmic;
        let x = Axis::over(xs, is_log, (LEFT, WIDTH - 2 * MARGIN))?;
        let height = if self.points().any(|point| !point.label.is_empty()) { HEIGHT_WITH_LABELS } else { HEIGHT };
        let legend = Vec::from_iter(self.series.iter().map(|series| series.0.clone()).zip(PALETTE));
        Some(draw(&self.title, &self.caption, &legend, height + 70, |canvas, top| {
            let is_wide = least > 0.0 && most > 100.0 * least;
            if let Some(y) = Axis::over([least, most], is_log || is_wide, (top + 24 + height, top + 24)) {
                let frame = Frame { x, y };
                self.draw_axes(canvas, &frame);
                self.draw_data(canvas, &frame);
            }
        }))
    }

    fn draw_axes(&self, canvas: &Canvas, Frame { x, y }: &Frame) {
        let (bottom, top) = y.pixels;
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
        } else if self.points().all(|point| point.x.fract() == 0.0) {
            ticks.retain(|tick| tick.0.fract() == 0.0);
        }
        canvas.x_axis(x, ticks, &self.x_axis, top, bottom);
    }

    fn draw_data(&self, canvas: &Canvas, frame: &Frame) {
        let mut labels = Labels::within((LEFT + 2, frame.y.pixels.1 - 6), (WIDTH - 2, frame.y.pixels.0));
        let mut names: Vec<((i32, i32), &str, Colour)> = Vec::new();
        for ((_, points), colour) in self.series.iter().zip(PALETTE) {
            let pixels = Vec::from_iter(points.iter().map(|point| frame.pixel(point.x, point.y)));
            if !self.is_scattered {
                labels.avoid_line(&pixels);
                canvas.line(pixels.clone(), colour, 2);
            }
            for (point, &at) in points.iter().zip(&pixels).filter(|(point, _)| point.doubtful || points.len() <= 64) {
                let across = point.x_interval.map(|ends| ends.map(|x| frame.pixel(x, point.y)));
                let upright = point.y_interval.map(|ends| ends.map(|y| frame.pixel(point.x, y)));
                for ends in across.into_iter().chain(upright) {
                    labels.avoid_line(&ends);
                    canvas.line(ends.into(), colour, 1);
                }
                let is_large = point.doubtful || points.len() == 1 || !point.label.is_empty();
                canvas.dot(at, if is_large { 4 } else { 2 }, colour, if point.doubtful { WHITE } else { colour });
                labels.avoid_point(at);
                names.push((at, &point.label, colour));
            }
        }
        for guide in &self.guides {
            let pixels = Vec::from_iter(guide.corners.iter().map(|&(x, y)| frame.pixel(x, y)));
            labels.avoid_line(&pixels);
            let longest = pixels.array_windows().max_by_key(|[from, to]| (to.0 - from.0).abs() + (to.1 - from.1).abs());
            let middle = longest.map(|[from, to]| (from.0.midpoint(to.0), from.1.midpoint(to.1)));
            names.extend(middle.map(|at| (at, guide.name.as_str(), GREY)));
            canvas.dashes(pixels, GREY);
        }
        for (at, name, colour) in names.into_iter().filter(|name| !name.1.is_empty()) {
            let name = shorten(name, LABEL_CHARACTERS);
            let place = labels.place(at, &name);
            place.leader.inspect(|&end| canvas.line(vec![at, end], GREY, 1));
            canvas.text(&name, place.centre, HPos::Center, colour);
        }
    }
}
