//! A workload's bytes to the proxy. The oracles are a second reading of the stream, and the `url` crate.
//!
//! The first byte gives the size of each read, and, if it is odd, puts the requests inside a tunnel.

use std::cell::RefCell;
use std::error::Error;

use http::request::Parts;
use http::{Method, Request, Response};
use http_body_util::BodyExt;
use httparse::Status::Complete;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use tenuo_agent::hop_by_hop::end_to_end;
use tenuo_agent::sandbox::proxy::framing;
use tenuo_agent::sandbox::proxy::{Destination, credentials};
use tenuo_agent::sandbox::{Credential, rules};
use tokio::io::AsyncWriteExt;
use url::Url;

use super::{Check, Target, seed};

pub const TARGET: Target = Target {
    name: "http",
    words: "Content-Length: Transfer-Encoding: chunked Host: Connection: \r\n \n HTTP/1.0 CONNECT http:// https://
        a.test :443 :80 [::1] @ /../ /./ // %2e %2F %5c %25 %3b %00 \\ ; ? # openshell:resolve:env:KEY
        openshell%3Aresolve%3Aenv%3AKEY",
    seeds,
    start,
};

/// It would add segments to a path, if it were not escaped.
const SECRET: &str = "s3/../cret";

fn seeds() -> Vec<Vec<u8>> {
    let post = "POST /a HTTP/1.1\r\nHost: a.test\r\n";
    let chunks = "Transfer-Encoding: chunked\r\n\r\n2;x\r\nab\r\n0\r\nA: b\r\n\r\n";
    let key = "openshell:resolve:env:KEY";
    let basic = "Authorization: Basic bWU6b3BlbnNoZWxsOnJlc29sdmU6ZW52OktFWQ==";
    vec![
        seed(200, "GET http://A.test:80/a/../%62/./c//d%2B?q=%2f HTTP/1.1\r\nHost: a.test\r\n\r\n"),
        seed(6, "CONNECT [::1]:443 HTTP/1.1\r\nHost: [::1]:443\r\n\r\n"),
        seed(
            7,
            format!("{post}Content-Length: 2\r\nConnection: x\r\nX: 1\r\n\r\nab{post}{chunks}{post}\r\n"),
        ),
        seed(201, format!("{post}Content-Length: 2\r\n{chunks}")),
        seed(201, format!("GET /{key}?k={key} HTTP/1.0\r\nX: {key}\r\n{basic}\r\n\r\n")),
    ]
}

struct Taken {
    head: Parts,
    to: Destination,
    body: Vec<u8>,
}

fn start() -> Check {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let credential = (Credential::open("api:KEY").unwrap(), SECRET.into());
    Box::new(move |input| {
        let Some((&first, mut stream)) = input.split_first() else { return false };
        let tunnel = (first % 2 == 1).then(|| Destination { host: "a.test".into(), port: 443, tls: true });
        let taken = runtime.block_on(serve(stream, usize::from(first) + 1, tunnel.as_ref()));
        for request in &taken {
            let Some(rest) = read_again(stream, request) else { break };
            stream = rest;
        }
        let is_any_taken = !taken.is_empty();
        taken.into_iter().for_each(|request| check_what_is_sent(request, &credential));
        is_any_taken
    })
}

/// The requests that get as far as the policy.
async fn serve(stream: &[u8], read_size: usize, tunnel: Option<&Destination>) -> Vec<Taken> {
    let (reader, mut writer) = tokio::io::duplex(read_size);
    let (watched, suspicion) = framing::watch(tokio::io::join(reader, tokio::io::sink()));
    let taken = RefCell::new(Vec::new());
    let (list, suspicion) = (&taken, &suspicion);
    let service = hyper::service::service_fn(move |request: Request<Incoming>| async move {
        let to = framing::check(request.headers(), suspicion).and(Destination::of(&request, tunnel));
        let (to, (head, body)) = (to.map_err(|refusal| refusal.reason())?, request.into_parts());
        let body = body.collect().await?.to_bytes().into();
        list.borrow_mut().push(Taken { head, to, body });
        Ok::<_, Box<dyn Error + Send + Sync>>(Response::new(String::new()))
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    let served = server.half_close(true).serve_connection(TokioIo::new(watched), service);
    let _ = tokio::join!(async move { writer.write_all(stream).await }, served);
    taken.into_inner()
}

/// Compares the stream's first request, and gives what follows. `None` if its chunks are unusual.
fn read_again<'a>(stream: &'a [u8], taken: &Taken) -> Option<&'a [u8]> {
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut head = httparse::Request::new(&mut headers);
    let mut rest = &stream[head.parse(stream).unwrap().unwrap()..];
    assert_eq!(head.method.unwrap(), taken.head.method);
    let values = |name: &str| -> Vec<_> {
        let named = head.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
        named.map(|header| String::from_utf8_lossy(header.value).trim().to_lowercase()).collect()
    };
    let mut body = Vec::new();
    let mut take = |rest: &'a [u8], length| {
        body.extend_from_slice(&rest[..length]);
        &rest[length..]
    };
    match (&values("content-length")[..], &values("transfer-encoding")[..]) {
        ([], []) => {}
        ([length, ..], []) => rest = take(rest, length.split(',').next()?.trim().parse().unwrap()),
        ([], [only]) if only == "chunked" => loop {
            let Ok(Complete((line, length))) = httparse::parse_chunk_size(rest) else { return None };
            rest = take(&rest[line..], length as usize);
            if length == 0 {
                let end = rest.windows(4).position(|bytes| bytes == b"\r\n\r\n");
                rest = rest.strip_prefix(b"\r\n").or_else(|| Some(&rest[end? + 4..]))?;
                break;
            }
            rest = rest.strip_prefix(b"\r\n").unwrap();
        },
        framing => panic!("a request with two lengths was taken: {framing:?}"),
    }
    assert_eq!(body, taken.body);

    if taken.head.method != Method::CONNECT {
        let server = |authority: &str| Url::parse(&format!("{}://{authority}/", taken.to.scheme())).ok();
        let named = values("host").into_iter().chain(taken.head.uri.authority().map(ToString::to_string));
        for other in named.filter_map(|named| server(&named)) {
            assert_eq!(Some(other), server(&taken.to.authority()));
        }
    }
    Some(rest)
}

fn check_what_is_sent(Taken { mut head, to, .. }: Taken, credential: &(Credential, String)) {
    head.headers = end_to_end(head.headers);
    assert!(!head.headers.contains_key("connection") && !head.headers.contains_key("transfer-encoding"));
    let Ok(target) = rules::Target::parse(head.uri.path(), head.uri.query()) else { return };
    let sent = target.for_upstream();
    let (path, query) = sent.split_once('?').map_or((&*sent, None), |(path, query)| (path, Some(query)));
    assert_eq!(rules::Target::parse(path, query).as_ref(), Ok(&target));

    // A server has nothing left to resolve, and reads the names that the rules saw.
    let resolved = |path: &str| Url::parse(&format!("http://a.test{path}")).unwrap().path().to_owned();
    let names =
        |path: &str| -> Vec<Vec<u8>> { path.split('/').map(|it| percent_decode_str(it).collect()).collect() };
    assert_eq!((&*resolved(path), names(path)), (path, names(target.path())));
    if !head.uri.path().contains("//") && !head.uri.path().contains('\\') {
        assert_eq!(names(&resolved(head.uri.path())), names(path));
    }

    let asked = head.clone();
    if credentials::attach(&[credential], to.tls, &target, &mut head).is_ok() {
        assert_eq!(names(&resolved(head.uri.path())).len(), names(path).len());
        assert!(to.tls || (head.headers == asked.headers && head.uri == *sent));
    }
}
