//! The nodes whose proofs a middleware replica believes.

use std::collections::HashMap;
use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use tenuo::PublicKey;
use tokio_util::task::AbortOnDropHandle;

use crate::keys;
use crate::trouble::Trouble;

const REREAD: Duration = Duration::from_secs(1);

pub struct Nodes {
    pub keys: Vec<PublicKey>,
    /// A folder with a file for each further key. Hidden files, as in a ConfigMap's volume, are passed over.
    pub dir: Option<PathBuf>,
}

type Problem = Box<dyn Error + Send + Sync>;

impl Nodes {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.dir.is_none()
    }

    /// The keys that can be read now, and one reason if any cannot.
    pub fn read(&self) -> (Vec<PublicKey>, Result<(), Problem>) {
        let (mut found, mut result) = (self.keys.clone(), Ok(()));
        let Some(dir) = &self.dir else { return (found, result) };
        let entries = match fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
            Ok(entries) => entries,
            Err(error) => return (found, Err(format!("cannot list {}: {error}", dir.display()).into())),
        };
        for entry in entries.iter().filter(|entry| !entry.file_name().to_string_lossy().starts_with('.')) {
            match keys::read_public(&entry.path()) {
                Ok(key) => found.push(key),
                Err(error) => result = Err(error.into()),
            }
        }
        (found, result)
    }

    /// Runs `follow` for each key, for as long as the key is listed.
    pub async fn keep<F>(self, follow: impl Fn(PublicKey) -> F) -> !
    where
        F: Future<Output = !> + Send + 'static,
    {
        let (mut tasks, mut trouble) = (HashMap::new(), Trouble::new("reading the node keys"));
        loop {
            let (listed, result) = tokio::task::block_in_place(|| self.read());
            trouble.report_any(result.as_ref().copied().map_err(|error| &**error as _));
            let mut earlier = std::mem::take(&mut tasks);
            for key in listed {
                tasks.entry(key.to_bytes()).or_insert_with_key(|bytes| {
                    earlier.remove(bytes).unwrap_or_else(|| AbortOnDropHandle::new(tokio::spawn(follow(key))))
                });
            }
            drop(earlier);
            tokio::time::sleep(REREAD).await;
        }
    }
}
