//! Measurements, kept by round so that their spread shows.

use std::time::Instant;

#[derive(Clone, Default)]
pub struct Samples(Vec<Vec<f64>>);

/// Measures `N` sides in turn. The side that goes first changes with each round.
pub fn interleave<const N: usize>(rounds: usize, mut measure: impl FnMut(usize) -> Vec<f64>) -> [Samples; N] {
    let mut sides: [Samples; N] = std::array::from_fn(|_| Samples::default());
    turns(rounds, N).for_each(|side| sides[side].push(measure(side)));
    sides
}

/// Whose turn it is, for all of the rounds.
pub fn turns(rounds: usize, sides: usize) -> impl Iterator<Item = usize> {
    (0..rounds).flat_map(move |round| (0..sides).map(move |turn| (round + turn) % sides))
}

/// How long `work` takes, in seconds.
pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

impl From<f64> for Samples {
    fn from(value: f64) -> Self {
        Self(vec![vec![value]])
    }
}

impl Samples {
    pub fn push(&mut self, round: Vec<f64>) {
        self.0.push(round);
    }

    pub fn median(&self) -> f64 {
        quantile(self.0.concat(), 0.5)
    }

    /// `None` if there are too few samples to have one.
    pub fn p99(&self) -> Option<f64> {
        Some(self.0.concat()).filter(|all| all.len() >= 100).map(|all| quantile(all, 0.99))
    }

    /// Half the interquartile range of the rounds' medians, as a share of the median.
    pub fn spread(&self) -> Option<f64> {
        let medians = self.each(0.5).0.concat();
        let range = quantile(medians.clone(), 0.75) - quantile(medians, 0.25);
        (self.0.len() >= 3).then(|| range / 2.0 / self.median().abs())
    }

    /// One quantile of each round.
    pub fn each(&self, share: f64) -> Self {
        Self(self.0.iter().map(|round| vec![quantile(round.clone(), share)]).collect())
    }

    /// What each sample adds to the median of the same round of `base`.
    pub fn added_to(&self, base: &Self) -> Self {
        let less = |(round, base): (&Vec<f64>, f64)| round.iter().map(|value| value - base).collect();
        Self(self.0.iter().zip(base.each(0.5).0.concat()).map(less).collect())
    }
}

fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}
