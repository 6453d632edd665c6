//! Finds a place for each point's label that covers no point, no line and no other label.

use super::canvas::CHARACTER;

type Pixel = (i32, i32);

const HALF_HEIGHT: i32 = 7;
/// The distances from a point that are tried. Beyond the first, a line leads to the label.
const REACHES: [i32; 5] = [7, 20, 34, 50, 70];

#[derive(Clone, Copy)]
struct Area {
    from: Pixel,
    to: Pixel,
}

impl Area {
    fn around((x, y): Pixel, reach: i32) -> Area {
        Area { from: (x - reach, y - reach), to: (x + reach, y + reach) }
    }

    fn overlap(self, other: Area) -> i32 {
        let width = self.to.0.min(other.to.0) - self.from.0.max(other.from.0);
        let height = self.to.1.min(other.to.1) - self.from.1.max(other.from.1);
        width.max(0) * height.max(0)
    }
}

pub struct Place {
    pub centre: Pixel,
    /// Where a line from the point meets the label, if that is far off.
    pub leader: Option<Pixel>,
}

pub struct Labels {
    page: Area,
    /// Each with the cost of covering one of its pixels.
    taken: Vec<(Area, i32)>,
}

impl Labels {
    pub fn within(from: Pixel, to: Pixel) -> Labels {
        Labels { page: Area { from, to }, taken: Vec::new() }
    }

    pub fn avoid_point(&mut self, point: Pixel) {
        self.taken.push((Area::around(point, 6), 20));
    }

    pub fn avoid_line(&mut self, corners: &[Pixel]) {
        for &[from, to] in corners.array_windows() {
            let steps = ((to.0 - from.0).abs().max((to.1 - from.1).abs()) / 4).max(1);
            let along = |step: i32| (from.0 + (to.0 - from.0) * step / steps, from.1 + (to.1 - from.1) * step / steps);
            self.taken.extend((0..=steps).map(|step| (Area::around(along(step), 2), 2)));
        }
    }

    pub fn place(&mut self, point: Pixel, label: &str) -> Place {
        let half = CHARACTER * label.chars().count() as i32 / 2;
        let sides = [(1, 0), (-1, 0), (0, -1), (0, 1), (1, -1), (-1, -1), (1, 1), (-1, 1)];
        let option = |reach: i32, (right, down): Pixel| {
            let corner = (point.0 + right * reach, point.1 + down * reach * 3 / 4);
            let (x, y) = (corner.0 + right * half, corner.1 + down * HALF_HEIGHT);
            let area = Area { from: (x - half, y - HALF_HEIGHT), to: (x + half, y + HALF_HEIGHT) };
            let outside = area.overlap(area) - area.overlap(self.page);
            let covered: i32 = self.taken.iter().map(|&(other, cost)| cost * area.overlap(other)).sum();
            let place = Place { centre: (x, y), leader: (reach > REACHES[0]).then_some(corner) };
            (100 * outside + covered + 4 * reach, area, place)
        };
        let options = REACHES.into_iter().flat_map(|reach| sides.map(|side| option(reach, side)));
        let (_, area, place) = options.min_by_key(|option| option.0).expect("there are options");
        // Neighbours must not read as one word.
        let spaced = Area { from: (area.from.0 - CHARACTER, area.from.1), to: (area.to.0 + CHARACTER, area.to.1) };
        self.taken.push((spaced, 20));
        place
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_labels_of_a_crowd_in_a_corner_stay_apart_and_on_the_page() {
        let mut labels = Labels::within((0, 0), (400, 300));
        let points = [(380, 40), (384, 42), (378, 47), (390, 44)];
        points.into_iter().for_each(|point| labels.avoid_point(point));
        let centres = points.map(|point| labels.place(point, "ten letters").centre);
        for (index, (x, y)) in centres.into_iter().enumerate() {
            assert!((38..=362).contains(&x) && y >= HALF_HEIGHT, "{centres:?}");
            assert!(centres[..index].iter().all(|other| (other.0 - x).abs() >= 76 || (other.1 - y).abs() >= 14));
        }
    }
}
