//! Ed25519 key files, in each form that Tenuo's tools and OpenSSL write.
//!
//! A key is 32 raw bytes, 64 hex digits, base64 or PEM. No error shows any part of a key.

use std::borrow::Cow;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tenuo::{PublicKey, SigningKey};

use crate::userfile::{self, FileError};

const MAX_FILE_BYTES: u64 = 16 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{path} does not hold a usable key")]
    Content { path: PathBuf, source: InvalidKey },
    #[error(transparent)]
    Text(#[from] InvalidKey),
    #[error("{0} exists, and a key is never overwritten; choose another name")]
    Exists(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidKey {
    #[error("expected an Ed25519 key as 64 hex digits, 32 raw bytes, base64 or PEM")]
    Form,
    #[error("it is empty; check the command that was to write it")]
    Empty,
    #[error("it is neither 32 raw bytes nor text; save a key in hex, base64 or PEM as UTF-8")]
    NotText,
    #[error("the key has {0} hex digits instead of 64; check that it was copied whole")]
    HexLength(usize),
    #[error("this is not a valid Ed25519 public key; check that it is not the secret one")]
    NotAPoint,
    #[error("this looks like a secret key; give its public key, which `keygen` prints")]
    Secret,
    #[error("this is a public key, and the secret one is needed")]
    Public,
    #[error("the PEM block is not an unencrypted Ed25519 key")]
    Pem,
    #[error("it is not in PEM; give the gateway's jwt/public.pem")]
    NotPem,
}

/// How a new secret key is stored.
#[derive(Clone, Copy, Debug)]
pub enum Encoding {
    /// 64 hex digits and a newline, for an operator's keys.
    Hex,
    /// 32 bytes, for holder and receipt keys.
    Raw,
}

/// Reads a secret key file.
pub fn read_secret(path: &Path) -> Result<SigningKey, KeyError> {
    secret_in(path, &userfile::read(path, MAX_FILE_BYTES)?)
}

/// Reads a secret key from a file or pipe that was opened earlier, as `path`.
pub fn read_opened_secret(file: &File, path: &Path) -> Result<SigningKey, KeyError> {
    secret_in(path, &userfile::read_opened(file, path, MAX_FILE_BYTES)?)
}

/// In hex the two halves of a key look alike, and a public key used as a secret is a secret that everyone has.
fn secret_in(path: &Path, bytes: &[u8]) -> Result<SigningKey, KeyError> {
    let looks_public = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("pub"));
    let key = if looks_public { Err(InvalidKey::Public) } else { decode_secret(bytes) };
    key.map_err(|source| KeyError::Content { path: path.into(), source })
}

/// Makes a secret key in a new file that only its owner can read.
pub fn create_secret(path: &Path, encoding: Encoding) -> Result<SigningKey, KeyError> {
    let key = SigningKey::generate();
    let bytes = match encoding {
        Encoding::Hex => format!("{}\n", const_hex::encode(key.secret_key_bytes())).into_bytes(),
        Encoding::Raw => key.secret_key_bytes().into(),
    };
    create(path, &bytes, 0o600)?;
    Ok(key)
}

/// Reads a secret key file, or makes it of raw bytes. Processes that race to make it get the same key.
pub fn read_or_create_secret(path: &Path) -> Result<SigningKey, KeyError> {
    if !path.exists() {
        match create_secret(path, Encoding::Raw) {
            Err(KeyError::Exists(_)) => {}
            result => return result,
        }
    }
    read_secret(path)
}

/// Reads a public key file.
pub fn read_public(path: &Path) -> Result<PublicKey, KeyError> {
    let bytes = userfile::read(path, MAX_FILE_BYTES)?;
    let is_secret = looks_secret(path) || path.canonicalize().is_ok_and(|target| looks_secret(&target));
    let key = if is_secret { Err(InvalidKey::Secret) } else { decode_public(&bytes) };
    key.map_err(|source| KeyError::Content { path: path.into(), source })
}

/// Reads a public key at a path that another user controls, and could point at a secret. Only PEM says
/// which half it holds.
pub fn read_public_pem(path: &Path) -> Result<PublicKey, KeyError> {
    let bytes = userfile::read(path, MAX_FILE_BYTES)?;
    let text = as_text(&bytes).ok().filter(|text| text.contains("-----BEGIN"));
    let key = text.ok_or(InvalidKey::NotPem).and_then(|text| parse_public(&text));
    key.map_err(|source| KeyError::Content { path: path.into(), source })
}

/// Writes a public key, as hex, to a new file.
pub fn create_public(path: &Path, key: &PublicKey) -> Result<(), KeyError> {
    create(path, format!("{}\n", to_hex(key)).as_bytes(), 0o644)
}

/// A public key written out in a policy or a message.
pub fn parse_public(text: &str) -> Result<PublicKey, InvalidKey> {
    let text = text.trim();
    if text.contains("PRIVATE KEY-----") {
        return Err(InvalidKey::Secret);
    }
    if text.contains("-----BEGIN") {
        return PublicKey::from_pem(&pem_block(text)).map_err(|_| InvalidKey::Pem);
    }
    PublicKey::from_bytes(&text_bytes(text)?).map_err(|_| InvalidKey::NotAPoint)
}

/// A public key on the command line: the key itself, or the name of its file.
pub fn public_argument(argument: &str) -> Result<PublicKey, KeyError> {
    let path = Path::new(argument.trim_prefix('@'));
    match parse_public(argument) {
        Err(_) if path.exists() => read_public(path),
        Err(InvalidKey::Form) => read_public(path),
        parsed => Ok(parsed?),
    }
}

pub fn public_arguments(arguments: &[String]) -> Result<Vec<PublicKey>, KeyError> {
    arguments.iter().map(|argument| public_argument(argument)).collect()
}

/// A public key as 64 lower-case hex digits.
pub fn to_hex(key: &PublicKey) -> String {
    const_hex::encode(key.to_bytes())
}

fn decode_secret(bytes: &[u8]) -> Result<SigningKey, InvalidKey> {
    if let Some(raw) = raw_bytes(bytes) {
        return Ok(SigningKey::from_bytes(raw));
    }
    let text = as_text(bytes)?;
    if text.contains("PUBLIC KEY-----") && !text.contains("PRIVATE KEY-----") {
        return Err(InvalidKey::Public);
    }
    if text.contains("-----BEGIN") {
        return SigningKey::from_pem(&pem_block(&text)).map_err(|_| InvalidKey::Pem);
    }
    Ok(SigningKey::from_bytes(&text_bytes(&text)?))
}

fn decode_public(bytes: &[u8]) -> Result<PublicKey, InvalidKey> {
    match raw_bytes(bytes) {
        Some(raw) => PublicKey::from_bytes(raw).map_err(|_| InvalidKey::NotAPoint),
        None => parse_public(&as_text(bytes)?),
    }
}

/// 32 bytes, unless they are half of a key in hex.
fn raw_bytes(bytes: &[u8]) -> Option<&[u8; 32]> {
    bytes.try_into().ok().filter(|_| !bytes.trim_ascii().iter().all(u8::is_ascii_hexdigit))
}

fn as_text(bytes: &[u8]) -> Result<Cow<'_, str>, InvalidKey> {
    let text = userfile::as_text(Path::new(""), bytes).map_err(|_| InvalidKey::NotText)?;
    if text.trim().is_empty() { Err(InvalidKey::Empty) } else { Ok(text) }
}

fn text_bytes(text: &str) -> Result<[u8; 32], InvalidKey> {
    let compact: String = text.split_whitespace().collect();
    let digits = compact.strip_prefix("0x").or(compact.strip_prefix("0X")).unwrap_or(&compact);
    let bytes = if !digits.is_empty() && digits.bytes().all(|b| b.is_ascii_hexdigit()) {
        const_hex::decode(digits)
            .ok()
            .filter(|key| key.len() == 32)
            .ok_or(InvalidKey::HexLength(digits.len()))?
    } else {
        STANDARD.decode(&compact).map_err(|_| InvalidKey::Form)?
    };
    bytes.try_into().map_err(|_| InvalidKey::Form)
}

/// The first PEM block, without the indentation and blank lines that pasting adds.
fn pem_block(text: &str) -> String {
    let mut block = String::new();
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    for line in lines.skip_while(|line| !line.starts_with("-----BEGIN")) {
        block.extend([line, "\n"]);
        if line.starts_with("-----END") {
            break;
        }
    }
    block
}

/// In hex the two halves of a pair look alike, and a secret taken for a public key would be published in
/// a policy or a warrant. So a private file named `*.key` is not read as public.
fn looks_secret(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.ends_with(".key")
        && !name.contains("pub")
        && fs::metadata(path).is_ok_and(|file| file.permissions().mode() & 0o077 == 0)
}

/// Makes a file that appears whole or not at all, and replaces none.
fn create(path: &Path, bytes: &[u8], mode: u32) -> Result<(), KeyError> {
    let mut folders = DirBuilder::new();
    folders.recursive(true).mode(if mode == 0o600 { 0o700 } else { 0o755 });
    let written =
        folders.create(userfile::folder_of(path)).and_then(|()| userfile::create(path, bytes, mode));
    written.map_err(|source| match source.kind() {
        io::ErrorKind::AlreadyExists if path.symlink_metadata().is_ok() => KeyError::Exists(path.into()),
        _ => FileError::Write { path: path.into(), source }.into(),
    })
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    fn saved_forms(bytes: [u8; 32], pem: &str) -> Vec<Vec<u8>> {
        let hex = const_hex::encode(bytes);
        let text = [
            format!("\u{feff} {} \r\n\r\n", hex.to_uppercase()),
            format!("0x{hex}"),
            STANDARD.encode(bytes),
            format!("# issuer\r\n  {}", pem.replace('\n', " \r\n  ")),
            pem.into(),
            hex,
        ];
        text.map(String::into_bytes).into_iter().chain([bytes.into()]).collect()
    }

    #[test]
    fn every_form_gives_the_same_key() {
        let secret = SigningKey::from_bytes(&[7; 32]);
        let public = secret.public_key();
        for form in saved_forms(secret.secret_key_bytes(), &secret.to_pem()) {
            assert_eq!(decode_secret(&form).unwrap().public_key(), public);
        }
        for form in saved_forms(public.to_bytes(), &public.to_pem()) {
            assert_eq!(decode_public(&form).unwrap(), public);
        }
    }

    #[test]
    fn the_wrong_half_or_a_cut_key_is_named() {
        let secret = SigningKey::generate();
        assert_eq!(parse_public(&secret.to_pem()), Err(InvalidKey::Secret));
        assert_eq!(decode_secret(secret.public_key().to_pem().as_bytes()).unwrap_err(), InvalidKey::Public);
        assert_eq!(decode_secret(&[b'a'; 32]).unwrap_err(), InvalidKey::HexLength(32));
        assert_eq!(decode_secret(b"").unwrap_err(), InvalidKey::Empty);
    }

    #[test]
    fn a_new_key_is_private_kept_and_never_taken_for_a_public_one() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("keys/issuer.key");
        let key = create_secret(&path, Encoding::Hex).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_matches!(create_secret(&path, Encoding::Raw), Err(KeyError::Exists(_)));
        assert_eq!(read_or_create_secret(&path).unwrap().public_key(), key.public_key());
        let link = dir.path().join("public.pem");
        std::os::unix::fs::symlink(&path, &link).unwrap();
        for refusal in [path, link].map(|path| public_argument(path.to_str().unwrap())) {
            assert_matches!(refusal, Err(KeyError::Content { source: InvalidKey::Secret, .. }));
        }
    }
}
