//! Secret keys. A child starts with a copy of its parent's memory, so a key is read only by the process
//! that signs with it, and only after that has forked its last child.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use nix::sys::signal::SigSet;
use tenuo::{PublicKey, SigningKey};

use super::error::{Result, SandboxError, Step};
use super::tether::Tether;
use crate::keys;
use crate::middleware::TokenIssuer;
use crate::userfile::{self, FileError};

/// Open and not yet read. It may be a pipe, which a child could not open by its name.
#[derive(Clone)]
pub struct KeyFile {
    pub(super) path: Arc<Path>,
    pub(super) file: Arc<File>,
}

impl KeyFile {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |source| SandboxError::config(FileError::Read { path: path.into(), source });
        Ok(Self { path: path.into(), file: File::open(path).map_err(failed)?.into() })
    }

    pub(super) fn read_text(&self, limit: u64) -> Result<String> {
        let bytes = userfile::read_opened(&*self.file, &self.path, limit).map_err(SandboxError::config)?;
        Ok(userfile::as_text(&self.path, &bytes).map_err(SandboxError::config)?.into())
    }

    fn read(&self) -> Result<SigningKey> {
        keys::read_opened_secret(&self.file, &self.path).map_err(SandboxError::config)
    }
}

/// What the keeper signs the tokens with that the proxy shows a middleware.
pub struct TokenSigner {
    pub id: String,
    pub key: Option<KeyFile>,
    /// Whether to make a key if none is given.
    pub required: bool,
}

impl TokenSigner {
    pub(super) fn load(&self) -> Result<Option<(TokenIssuer, PublicKey)>> {
        let key = match &self.key {
            Some(file) => file.read()?,
            None if self.required => SigningKey::generate(),
            None => return Ok(None),
        };
        let issuer =
            TokenIssuer::new(&self.id, &key).map_err(|error| SandboxError::Config(error.to_string()))?;
        Ok(Some((issuer, key.public_key())))
    }
}

/// A child that alone holds a key, uses it once, and ends.
pub struct KeyHolder(Tether);

impl KeyHolder {
    /// Without a `given` key, the one at `default` is read or made. `work` waits for [`Self::finish`].
    pub fn start(
        given: Option<KeyFile>,
        default: &Path,
        work: impl FnOnce(SigningKey) -> Result<()>,
    ) -> Result<(Self, PublicKey)> {
        let keep = Vec::from_iter(given.iter().map(|key| key.file.as_fd()));
        let mut child = Tether::start("issuer", &keep, |parent| {
            SigSet::empty().thread_set_mask().step("unblock signals")?;
            let made = || keys::read_or_create_secret(default).map_err(SandboxError::config);
            let key = given.as_ref().map_or_else(made, KeyFile::read)?;
            parent.send(&Result::<_>::Ok(key.public_key())).step("reach the caller")?;
            (&*parent.descriptor()).read_exact(&mut [0]).step("wait for the sandbox")?;
            parent.send(&work(key)).step("reach the caller")
        })?;
        let public = child.started()?;
        Ok((Self(child), public))
    }

    pub fn finish(mut self) -> Result<()> {
        self.0.proceed()?;
        self.0.started()
    }
}
