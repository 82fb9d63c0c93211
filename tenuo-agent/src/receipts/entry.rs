//! One line of a log: Tenuo's receipt of a decision, or tenuo-openshell's receipt of a result.

use aws_lc_rs::signature::Ed25519KeyPair;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tenuo::receipt::{RECEIPT_VERSION, Receipt, ReceiptPayload};
use tenuo::{PublicKey, SIGNATURE_CONTEXT, Signature, SigningKey};

use super::{Label, ReceiptError};

const RESULT_KIND: &str = "tenuo-openshell-result-v1";

/// Above the longest receipt that Tenuo's limit on a chain allows.
pub const MAX_LINE_BYTES: u64 = 1 << 20;

/// SHA-256 of an entry's decoded bytes.
pub type Hash = [u8; 32];

/// An entry whose signature is good.
#[derive(Debug)]
pub struct Entry {
    pub payload: Payload,
    pub signer: PublicKey,
    pub hash: Hash,
}

#[derive(Debug)]
pub enum Payload {
    Decision(ReceiptPayload),
    Result(ResultPayload),
}

/// What came back for an allowed call.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResultPayload {
    pub version: u8,
    pub authorizer_id: String,
    pub timestamp: i64,
    pub sandbox_id: String,
    pub openshell_request_id: String,
    pub request_id: String,
    pub tool: String,
    pub warrant_id: String,
    #[serde(default, skip_serializing_if = "Option::is_none", with = "serde_bytes")]
    pub request_receipt_hash: Option<Hash>,
    pub status_code: u32,
    pub body_mode: BodyMode,
    pub outcome: Delivery,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decision_code: Option<String>,
    pub result_bytes: u64,
    #[serde(default, skip_serializing_if = "Option::is_none", with = "serde_bytes")]
    pub result_sha256: Option<Hash>,
    #[serde(default, skip_serializing_if = "Option::is_none", with = "serde_bytes")]
    pub prev_receipt_hash: Option<Hash>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BodyMode {
    WholeBody,
    Stream,
    Headers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Delivery {
    Delivered,
    Blocked,
    /// The stream ended early. Part of the result may have arrived.
    Incomplete,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ResultReceipt {
    kind: String,
    #[serde(with = "serde_bytes")]
    payload: Vec<u8>,
    signer_key: PublicKey,
    signature: Signature,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadEntry {
    #[error("it is not a receipt")]
    Form,
    #[error("its signature or content is not valid")]
    Signature,
    #[error("its format is that of a newer tenuo-agent; upgrade this one")]
    Newer,
}

impl Entry {
    /// Verifies a line: hex, base64, or the `{"receipt": hex}` that Tenuo's SDKs write.
    pub fn read(line: &[u8]) -> Result<Self, BadEntry> {
        Some(Self::verify(line)?).filter(|it| !Label::is_newer(it.authorizer_id())).ok_or(BadEntry::Newer)
    }

    fn verify(line: &[u8]) -> Result<Self, BadEntry> {
        #[derive(Deserialize)]
        struct Wrapped {
            receipt: String,
        }
        let wrapped = line.starts_with(b"{").then(|| serde_json::from_slice::<Wrapped>(line).ok()).flatten();
        let text = wrapped.as_ref().map_or(line, |line| line.receipt.as_bytes());
        let bytes =
            const_hex::decode(text).or_else(|_| BASE64_STANDARD.decode(text)).or(Err(BadEntry::Form))?;
        let hash = Sha256::digest(&bytes).into();
        if let Some(receipt) = whole::<Receipt>(&bytes) {
            if receipt.receipt_version > RECEIPT_VERSION {
                return Err(BadEntry::Newer);
            }
            let payload = receipt.verify_signature().or(Err(BadEntry::Signature))?;
            return Ok(Self { payload: Payload::Decision(payload), signer: receipt.signer_key, hash });
        }
        let receipt = whole::<ResultReceipt>(&bytes).ok_or(BadEntry::Form)?;
        if receipt.kind != RESULT_KIND {
            let is_newer = receipt.kind.starts_with(RESULT_KIND.trim_end_matches('1'));
            return Err(if is_newer { BadEntry::Newer } else { BadEntry::Form });
        }
        let signed = receipt.signer_key.verify(&result_preimage(&receipt.payload), &receipt.signature);
        let payload = whole::<ResultPayload>(&receipt.payload).filter(|it| signed.is_ok() && it.version == 1);
        Ok(Self {
            payload: Payload::Result(payload.ok_or(BadEntry::Signature)?),
            signer: receipt.signer_key,
            hash,
        })
    }

    pub fn previous(&self) -> Option<Hash> {
        match &self.payload {
            Payload::Decision(payload) => payload.prev_receipt_hash,
            Payload::Result(payload) => payload.prev_receipt_hash,
        }
    }

    pub fn label(&self) -> Label {
        Label::read(self.authorizer_id())
    }

    fn authorizer_id(&self) -> &str {
        match &self.payload {
            Payload::Decision(payload) => payload.authorizer_id.as_deref().unwrap_or_default(),
            Payload::Result(payload) => &payload.authorizer_id,
        }
    }

    pub fn sequence(&self) -> Option<u64> {
        self.label().get(Label::SEQUENCE)?.parse().ok()
    }
}

/// Whether `bytes` could be what a crash left of a line: its start, or the zeros of unwritten blocks.
pub fn is_torn(bytes: &[u8]) -> bool {
    // Each line starts with CBOR's mark for a map of four, in hex.
    let written = bytes.split(|&b| b == 0).next().unwrap_or_default();
    written.iter().zip(b"a4").all(|(a, b)| a == b) && written.iter().all(u8::is_ascii_hexdigit)
}

/// Signs as `tenuo::SigningKey::sign` does, in half the time.
pub struct Signer {
    pair: Ed25519KeyPair,
    pub public: PublicKey,
}

impl Signer {
    pub fn new(key: &SigningKey) -> Result<Self, ReceiptError> {
        let pair =
            Ed25519KeyPair::from_seed_unchecked(&key.secret_key_bytes()).or(Err(ReceiptError::Signing))?;
        Ok(Self { pair, public: key.public_key() })
    }

    pub fn sign(&self, message: &[u8]) -> Option<Signature> {
        let signature = self.pair.try_sign(&[SIGNATURE_CONTEXT, message].concat()).ok()?;
        Signature::from_bytes(signature.as_ref().try_into().ok()?).ok()
    }

    /// The line for `payload` as the entry after `previous`, with its newline, and its hash.
    pub fn seal(&self, payload: Payload, label: Label, previous: Option<Hash>) -> Option<(Vec<u8>, Hash)> {
        let signer_key = self.public.clone();
        let bytes = match payload {
            Payload::Decision(mut payload) => {
                (payload.authorizer_id, payload.prev_receipt_hash) = (Some(label.into()), previous);
                let payload = cbor(&payload, payload.warrant_chain.len())?;
                let signature = self.sign(&Receipt::signing_preimage(RECEIPT_VERSION, &payload))?;
                let size = payload.len();
                cbor(&Receipt { receipt_version: RECEIPT_VERSION, payload, signer_key, signature }, size)?
            }
            Payload::Result(mut payload) => {
                (payload.authorizer_id, payload.prev_receipt_hash) = (label.into(), previous);
                let payload = cbor(&payload, 0)?;
                let signature = self.sign(&result_preimage(&payload))?;
                cbor(&ResultReceipt { kind: RESULT_KIND.into(), payload, signer_key, signature }, 0)?
            }
        };
        let mut line = vec![b'\n'; 2 * bytes.len() + 1];
        const_hex::encode_to_slice(&bytes, &mut line[..2 * bytes.len()]).ok()?;
        Some((line, Sha256::digest(&bytes).into()))
    }
}

fn result_preimage(payload: &[u8]) -> Vec<u8> {
    [RESULT_KIND.as_bytes(), payload].concat()
}

fn cbor(value: &impl Serialize, bulk: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(bulk + 768);
    ciborium::into_writer(value, &mut bytes).ok().map(|()| bytes)
}

/// Decodes CBOR that has nothing after it.
fn whole<T: serde::de::DeserializeOwned>(mut bytes: &[u8]) -> Option<T> {
    ciborium::from_reader(&mut bytes).ok().filter(|_| bytes.is_empty())
}
