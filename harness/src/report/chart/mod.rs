//! The two kinds of chart that reports are made of: labelled rows, and lines.

mod axis;
mod canvas;
mod colours;
mod labels;
mod lines;
mod rows;

pub use canvas::{Drawing, printable};
pub use colours::{BAD, BAND, Colour, GOOD, GREY, PALETTE};
pub use lines::{Guide, Lines, Point, Scale};
pub use rows::{Mark, Row, Rows};
