//! What the host has in use, which must not grow with the number of sandboxes that it has seen.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::Process;
use tenuo_tests::Lab;

use crate::maps;

/// Each figure, with how much it may vary without having grown.
pub type Sample = Vec<(String, u64, u64)>;

/// `pids` are those of `Soak::pids`.
pub fn sample(lab: &Lab, pids: &[u32]) -> Sample {
    let mut sample = Sample::new();
    for (name, pid) in ["agent", "replica 1", "replica 2", "middleware"].iter().zip(pids) {
        let process = Process::new(pid.cast_signed()).unwrap();
        sample.push((format!("{name}, KiB"), process.status().unwrap().rssanon.unwrap(), 1024));
        sample.push((format!("{name}, descriptors"), process.fd_count().unwrap() as u64, 2));
    }
    // Events have a budget, and a proof that a receipt names is evidence as the receipt is.
    let stored = paths(&lab.state_dir());
    let is_in = |path: &Path, folder: &str| path.parent().is_some_and(|dir| dir.ends_with(folder));
    let others = stored.iter().filter(|path| !is_in(path, "events") && !is_in(path, "proofs")).count();
    let unnamed = stored.iter().filter(|path| path.ends_with("proofs")).map(|dir| unnamed_proofs(dir)).sum();
    let counts = [
        ("map entries", maps::entries(lab), 0),
        ("pins", paths(&lab.pin_dir()).len(), 0),
        ("stored files", others, 2),
        ("proofs that no receipt names", unnamed, 2),
    ];
    sample.extend(counts.map(|(name, count, slack)| (name.into(), count as u64, slack)));
    sample
}

/// Compares the least of each figure in the second fifth of the run, when caches have filled, and in the last.
pub fn growth(samples: &[Sample]) -> Vec<String> {
    let fifths: Vec<_> = samples.chunks(samples.len().div_ceil(5).max(1)).collect();
    let judge = |(index, (name, _, slack)): (usize, &(String, u64, u64))| {
        let least: Vec<_> =
            fifths.iter().filter_map(|part| part.iter().map(|it| it[index].1).min()).collect();
        println!("{name}: {least:?}");
        let (early, late) = (least.get(1)?, least.last()?);
        (*late > early + slack).then(|| format!("{name} grew from {early} to {late}"))
    };
    samples.first().into_iter().flatten().enumerate().filter_map(judge).collect()
}

/// Those about the sandboxes that make no call.
fn unnamed_proofs(dir: &Path) -> usize {
    let is_silent = |path: &PathBuf| fs::read_to_string(path).is_ok_and(|proof| proof.contains("\"silent-"));
    paths(dir).into_iter().filter(is_silent).count()
}

fn paths(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| paths(&path).into_iter().chain([path])).collect()
}
