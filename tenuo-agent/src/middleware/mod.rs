//! OpenShell's supervisor middleware contract, around the `authority`.

pub mod proto;
