//! The watches on the API server.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::future::ready;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{BoxStream, SelectAll};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::watcher;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::cluster::{self, Event, Object};
use super::{Config, Error};
use crate::text::error_chain;

/// The server ends each watch after this long, so one that stays silent for longer has broken.
const WATCH_SECONDS: u32 = 30;

/// Each event comes with the number of its watch.
pub type Events = BoxStream<'static, Result<(usize, Event), Error>>;

pub async fn connection(config: &Config) -> Result<kube::Config, Error> {
    let mut connection = match &config.kubeconfig {
        Some(path) => {
            let file = Kubeconfig::read_from(path)?;
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
        }
        None => kube::Config::incluster()?,
    };
    connection.connect_timeout = Some(Duration::from_secs(5));
    connection.read_timeout = Some(Duration::from_secs(2 * u64::from(WATCH_SECONDS)));
    // The client's own retries would hide a failing server for minutes.
    connection.default_retry = false;
    Ok(connection)
}

/// Named namespaces are watched one by one, which needs no right outside them.
pub fn watch(connection: kube::Config, config: &Config) -> Result<SelectAll<Events>, Error> {
    let client = Client::try_from(connection)?;
    let names: Option<BTreeSet<_>> = config.namespaces.iter().map(|name| name.exact()).collect();
    let scopes = names.map_or(vec![None], |names| names.into_iter().map(Some).collect());
    let with = |labels: &str| watcher::Config::default().timeout(WATCH_SECONDS).labels(labels);
    let mut all = SelectAll::new();
    for scope in scopes {
        // Supervisors may run on any node. Pods of other layouts have no label to select them by.
        let others = with(&format!("!{}", cluster::ROLE)).fields(&format!("spec.nodeName={}", config.node()));
        all.push(one::<Pod>(&client, scope, with(cluster::ROLE), all.len(), Object::of_pod));
        all.push(one::<Pod>(&client, scope, others, all.len(), Object::of_pod));
        all.push(one::<Service>(&client, scope, with(cluster::MANAGED), all.len(), Object::of_service));
    }
    Ok(all)
}

fn one<K>(
    client: &Client,
    namespace: Option<&str>,
    selection: watcher::Config,
    number: usize,
    read: fn(&K) -> Option<Object>,
) -> Events
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    K: Clone + Debug + DeserializeOwned + Send + 'static,
{
    let api = match namespace {
        Some(name) => Api::namespaced(client.clone(), name),
        None => Api::all(client.clone()),
    };
    let convert = move |event: watcher::Result<watcher::Event<K>>| {
        let uid = |object: &K| object.uid().unwrap_or_default();
        let event = match event {
            Ok(watcher::Event::Init) => Event::Listing,
            Ok(watcher::Event::InitDone) => Event::Listed,
            Ok(watcher::Event::Apply(it) | watcher::Event::InitApply(it)) => Event::Set(uid(&it), read(&it)),
            Ok(watcher::Event::Delete(it)) => Event::Set(uid(&it), None),
            // The server has forgotten where the watch was, and the watcher lists again.
            Err(watcher::Error::WatchError(status)) if status.code == 410 => return None,
            Err(error) => return Some(Err(explain(error))),
        };
        Some(Ok((number, event)))
    };
    watcher(api, selection).filter_map(move |event| ready(convert(event))).boxed()
}

/// The client's errors repeat their causes, so only the innermost says something new.
fn explain(error: watcher::Error) -> Error {
    use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => match error {
            kube::Error::Api(status) if status.is_forbidden() => Error::Forbidden(status.message),
            kube::Error::Api(status) => Error::Watch(status.message),
            other => Error::Watch(error_chain(std::error::Error::source(&other).unwrap_or(&other)).0),
        },
        other => Error::Watch(other.to_string()),
    }
}
