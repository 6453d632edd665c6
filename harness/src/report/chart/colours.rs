//! The colours of all charts.

pub use plotters::style::RGBColor as Colour;

pub const INK: Colour = Colour(33, 37, 41);
pub const GRID: Colour = Colour(222, 226, 230);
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
