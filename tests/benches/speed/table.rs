//! Prints the results as a Markdown table, a row at a time.

use procfs::Current;

use crate::samples::Samples;

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Seconds,
    Bytes,
    /// The only one of which more is better.
    PerSecond,
    /// A share of one core, or of all.
    Share,
    Count,
}

#[derive(Clone, Copy)]
pub enum Target {
    None,
    /// This many times better than the comparison.
    Times(f64),
    /// At most 20% worse than the comparison.
    Flat,
    Under(f64),
    Over(f64),
}

pub struct Row<'a> {
    pub path: &'a str,
    pub unit: Unit,
    pub ours: &'a Samples,
    pub against: Option<(&'a str, &'a Samples)>,
}

pub fn print_head() {
    let cpu = procfs::CpuInfo::current().unwrap();
    let kernel = procfs::KernelVersion::current().unwrap();
    println!(
        "{}, {} cores, Linux {}.{}, load {:.1} at the start.\n",
        cpu.model_name(0).unwrap_or(std::env::consts::ARCH),
        std::thread::available_parallelism().unwrap(),
        kernel.major,
        kernel.minor,
        procfs::LoadAverage::current().unwrap().one,
    );
    println!("| Path | Median | p99 | Against | Median | p99 | Ratio | Target | Result |");
    println!("|---|--:|--:|---|--:|--:|--:|---|---|");
}

pub fn unmeasured(path: &str, why: &str) {
    println!("| {path} | | | | | | | | {why} |");
}

impl<'a> Row<'a> {
    pub fn new(path: &'a str, unit: Unit, ours: &'a Samples) -> Self {
        Self { path, unit, ours, against: None }
    }

    pub fn against(self, name: &'a str, theirs: &'a Samples) -> Self {
        Self { against: Some((name, theirs)), ..self }
    }

    pub fn print(self, target: Target) {
        let Self { path, unit, ours, against } = self;
        let median = ours.median();
        // What we add can be too small to measure, and so come out below zero.
        let ratio = against.map(|(_, theirs)| match unit {
            Unit::PerSecond => median / theirs.median(),
            _ => theirs.median() / median.max(0.0),
        });
        let (goal, is_met) = match target {
            Target::None => (String::new(), None),
            Target::Times(1.0) => ("no slower".into(), ratio.map(|ratio| ratio >= 1.0)),
            Target::Times(0.5) => ("at most double".into(), ratio.map(|ratio| ratio >= 0.5)),
            Target::Times(times) => (format!("{times}x"), ratio.map(|ratio| ratio >= times)),
            Target::Flat => ("within 20%".into(), ratio.map(|ratio| ratio * 1.2 >= 1.0)),
            Target::Under(limit) => (format!("under {}", unit.show(limit)), Some(median < limit)),
            Target::Over(limit) => (format!("over {}", unit.show(limit)), Some(median > limit)),
        };
        let result = match is_met {
            Some(true) => "met",
            Some(false) => "**missed**",
            None if goal.is_empty() => "",
            None => "skipped",
        };
        let theirs = against.map_or("| |".into(), |(name, it)| format!("{name} | {}", unit.cells(it)));
        let ratio = ratio.filter(|it| it.is_finite()).map(|it| format!("{it:.2}x")).unwrap_or_default();
        println!("| {path} | {} | {theirs} | {ratio} | {goal} | {result} |", unit.cells(ours));
    }
}

impl Unit {
    fn cells(self, samples: &Samples) -> String {
        let spread = samples.spread().map(|it| format!(" ±{:.0}%", 100.0 * it)).unwrap_or_default();
        let p99 = samples.p99().map(|it| self.show(it)).unwrap_or_default();
        format!("{}{spread} | {p99}", self.show(samples.median()))
    }

    fn show(self, value: f64) -> String {
        let (number, unit) = match self {
            Self::Seconds if value.abs() < 1e-6 => (value * 1e9, " ns"),
            Self::Seconds if value.abs() < 1e-3 => (value * 1e6, " µs"),
            Self::Seconds if value.abs() < 1.0 => (value * 1e3, " ms"),
            Self::Seconds => (value, " s"),
            Self::Bytes => (value / f64::from(1 << 20), " MiB"),
            Self::PerSecond => (value, "/s"),
            Self::Share => (value * 100.0, "%"),
            Self::Count => (value, ""),
        };
        format!("{number:.*}{unit}", usize::from(number.abs() < 100.0))
    }
}
