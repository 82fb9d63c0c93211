//! A workload's environment.

use std::collections::BTreeMap;
use std::env;

use super::spec::{PLACEHOLDER, Spec};
use super::{PROXY, account, inside};
use crate::confine::User;

/// These describe the caller's terminal and language, and hold no secret.
const INHERITED: [&str; 7] = ["TERM", "COLORTERM", "NO_COLOR", "LANG", "LC_ALL", "LC_CTYPE", "TZ"];

const PROXY_VARIABLES: [&str; 7] =
    ["ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "all_proxy", "http_proxy", "https_proxy", "grpc_proxy"];

const BUNDLE_VARIABLES: [&str; 5] =
    ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"];

pub(super) fn build(spec: &Spec, user: User) -> BTreeMap<String, String> {
    let mut all = BTreeMap::new();
    let mut set =
        |names: &[&str], value: &str| all.extend(names.iter().map(|&name| (name.into(), value.into())));
    for name in INHERITED {
        env::var(name).iter().for_each(|value| set(&[name], value));
    }
    set(&["PATH"], "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    set(&["HOME"], inside::HOME);
    set(&["USER", "LOGNAME"], &account::name(user));
    set(&["OPENSHELL_SANDBOX", "NODE_USE_ENV_PROXY"], "1");
    set(&["TENUO_SANDBOX_ID"], spec.id.as_str());
    set(&PROXY_VARIABLES, &format!("http://{PROXY}"));
    set(&["NO_PROXY", "no_proxy"], "127.0.0.1,localhost,::1");
    set(&BUNDLE_VARIABLES, inside::CA_BUNDLE);
    set(&["NODE_EXTRA_CA_CERTS", "DENO_CERT"], inside::CA);
    for variable in &spec.environment {
        set(&[&variable.name], &variable.value);
    }
    for credential in &spec.credentials {
        set(&[&credential.variable], &format!("{PLACEHOLDER}{}", credential.variable));
    }
    all.entry("PATH".into()).and_modify(|path: &mut String| *path = format!("{}:{path}", inside::BIN));
    all
}
