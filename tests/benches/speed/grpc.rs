//! Calls over gRPC, as supervisors make them, to `tenuo-agent run` and to the stock server.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use tenuo_agent::middleware::proto::supervisor_middleware_client::SupervisorMiddlewareClient;
use tenuo_agent::middleware::{self, proto};
use tenuo_tests::{Background, Lab, Run, Valkey, Workload, eventually, tools};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};

use crate::agent::{self, Setup};
use crate::calls::{self, Calls, Kind};
use crate::samples::{Samples, turns};
use crate::table::{Row, Target, Unit};
use crate::usage::Family;
use crate::{Options, stock};

const SANDBOXES: usize = 8;
const ROUNDS: usize = 30;
const VALKEY: &str = "redis://127.0.0.1:6379";

pub fn embedded(lab: &Lab, options: &Options) {
    let servers = Servers::start(lab, None);
    let (rounds, calls) = (options.scaled(ROUNDS), servers.calls(1));
    let cpu = |path: &str, [ours, stock]: &[Figures; 2], times| {
        Row::new(path, Unit::Seconds, &ours.cpu).against("stock", &stock.cpu).print(Target::Times(times));
    };
    // A sandbox's first 1,000 events are written one by one. Later ones, at this rate, are merged.
    let alone = servers.compare(&calls, 1, options.scaled(14), 512);
    cpu("gRPC, CPU per call, depth 1, an event for each call", &alone, 2.5);
    servers.sides[0].round(&servers.runtime, calls.take(1000 * SANDBOXES), 8);

    let alone = servers.compare(&calls, 1, rounds, 512);
    cpu("gRPC, CPU per call, depth 1", &alone, 2.5);
    for (depth, times) in [(3, 4.0), (8, 6.0)] {
        let figures = servers.compare(&servers.calls(depth), 1, rounds / 2, 512);
        cpu(&format!("gRPC, CPU per call, depth {depth}"), &figures, times);
    }
    let [ours, stock] = alone.map(|it| it.latency);
    Row::new("gRPC, 1 caller, p50", Unit::Seconds, &ours).against("stock", &stock).print(Target::Times(2.0));
    let [ours, stock] = [ours, stock].map(|it| it.each(0.99));
    Row::new("gRPC, 1 caller, p99", Unit::Seconds, &ours).against("stock", &stock).print(Target::Times(2.0));
    servers.rates("gRPC", &calls, rounds);
}

pub fn with_valkey(lab: &Lab, options: &Options) {
    if !tools::repo("target/tools/valkey").exists() {
        return crate::table::unmeasured("With Valkey", "skipped: micromamba is needed to install Valkey");
    }
    let _valkey = Valkey::on_loopback(lab);
    let servers = Servers::start(lab, Some(VALKEY));
    let calls = servers.calls(1);

    let mut admin = redis::Client::open(VALKEY).unwrap().get_connection().unwrap();
    let [ours, stock] = servers.sides.each_ref().map(|side| {
        redis::cmd("CONFIG").arg("RESETSTAT").exec(&mut admin).unwrap();
        side.round(&servers.runtime, calls.take(1000), 1);
        let stats: redis::InfoDict = redis::cmd("INFO").arg("stats").query(&mut admin).unwrap();
        // With one caller, the store reads once for each round trip.
        Samples::from(stats.get::<f64>("total_reads_processed").unwrap() / 1000.0)
    });
    let path = "With Valkey, round trips per call";
    Row::new(path, Unit::Count, &ours).against("stock", &stock).print(Target::Under(1.1));
    servers.sides[0].round(&servers.runtime, calls.take(1000 * SANDBOXES), 8);
    servers.rates("With Valkey", &calls, options.scaled(ROUNDS));
}

struct Servers {
    /// Ours, and the stock one.
    sides: [Server; 2],
    setup: Setup,
    runtime: Runtime,
    _sandboxes: Vec<Workload>,
}

struct Server {
    supervisors: Vec<Supervisor>,
    family: Family,
    _process: Background,
}

/// One sandbox's connection and token.
#[derive(Clone)]
struct Supervisor {
    client: SupervisorMiddlewareClient<Channel>,
    bearer: AsciiMetadataValue,
    sandbox_id: String,
}

#[derive(Default)]
struct Figures {
    latency: Samples,
    cpu: Samples,
    rate: Samples,
}

impl Servers {
    fn start(lab: &Lab, valkey: Option<&str>) -> Self {
        let (setup, runtime) = (Setup::write(lab, SANDBOXES), crate::runtime());
        let sandboxes: Vec<_> = (0..SANDBOXES).map(|_| agent::workload()).collect();
        for (number, sandbox) in sandboxes.iter().enumerate() {
            sandbox.fence(lab, &calls::sandbox_id(number), "--topology loopback");
        }
        let store = valkey.map(|url| format!("replay_redis_url = {url:?}\nallow_plaintext_replay = true"));
        let ours = setup.run(lab, &store.unwrap_or_default());
        let stock = lab.command(std::env::current_exe().unwrap()).arg(stock::ROLE).args(valkey).start();
        let sides = [(ours, agent::PORT), (stock, stock::PORT)].map(|(process, port)| {
            eventually("the server to listen", || TcpStream::connect(("127.0.0.1", port)).ok());
            let endpoint = Endpoint::from_shared(format!("https://127.0.0.1:{port}")).unwrap();
            let endpoint = endpoint.tls_config(setup.gateway.client_tls()).unwrap();
            let connect = |sandbox_id: String| Supervisor {
                client: SupervisorMiddlewareClient::new(runtime.block_on(endpoint.connect()).unwrap()),
                bearer: setup.gateway.bearer(Some(&sandbox_id.parse().unwrap())).unwrap(),
                sandbox_id,
            };
            let supervisors = (0..SANDBOXES).map(calls::sandbox_id).map(connect).collect();
            Server { supervisors, family: Family::of(process.pid()), _process: process }
        });
        Self { sides, setup, runtime, _sandboxes: sandboxes }
    }

    /// Calls whose chains both servers have seen.
    fn calls(&self, depth: usize) -> Calls<'_> {
        let calls = self.setup.issuer.calls(Kind::Plain, depth);
        for side in &self.sides {
            side.round(&self.runtime, calls.take(256), 1);
        }
        calls
    }

    fn rates(&self, name: &str, calls: &Calls<'_>, rounds: usize) {
        for callers in [8, 64] {
            let [ours, stock] = self.compare(calls, callers, rounds, 1024).map(|it| it.rate);
            let path = format!("{name}, calls a second, {callers} callers");
            Row::new(&path, Unit::PerSecond, &ours).against("stock", &stock).print(Target::Times(2.0));
        }
    }

    fn compare(&self, calls: &Calls<'_>, callers: usize, rounds: usize, count: usize) -> [Figures; 2] {
        let mut sides: [Figures; 2] = Default::default();
        for side in turns(rounds, 2) {
            let (server, figures, bodies) = (&self.sides[side], &mut sides[side], calls.take(count));
            let (cpu, start) = (server.family.cpu_seconds(), Instant::now());
            figures.latency.push(server.round(&self.runtime, bodies, callers));
            figures.rate.push(vec![count as f64 / start.elapsed().as_secs_f64()]);
            // The last events are written after the last answer.
            std::thread::sleep(Duration::from_millis(30));
            figures.cpu.push(vec![(server.family.cpu_seconds() - cpu) / count as f64]);
        }
        sides
    }
}

impl Server {
    /// Shares the bodies out among the callers, and gives the time of each call.
    fn round(&self, runtime: &Runtime, mut bodies: Vec<Vec<u8>>, callers: usize) -> Vec<f64> {
        let (mut tasks, share) = (JoinSet::new(), bodies.len() / callers);
        for caller in 0..callers {
            let (mut supervisors, bodies) =
                (self.supervisors.clone(), bodies.split_off(bodies.len() - share));
            let task = async move {
                let mut times = Vec::with_capacity(share);
                for (turn, body) in bodies.into_iter().enumerate() {
                    times.push(supervisors[(caller + turn * callers) % SANDBOXES].call(body).await);
                }
                times
            };
            tasks.spawn_on(task, runtime.handle());
        }
        runtime.block_on(tasks.join_all()).concat()
    }
}

impl Supervisor {
    async fn call(&mut self, body: Vec<u8>) -> f64 {
        let header =
            |(name, value): (&str, &str)| proto::HttpHeader { name: name.into(), value: value.into() };
        let mut request = tonic::Request::new(proto::HttpRequestEvaluation {
            phase: proto::SupervisorMiddlewarePhase::PreCredentials.into(),
            context: Some(proto::RequestContext {
                request_id: self.sandbox_id.clone(),
                sandbox_id: self.sandbox_id.clone(),
                ..Default::default()
            }),
            config: None,
            target: Some(proto::HttpRequestTarget {
                scheme: "https".into(),
                host: calls::HOST.into(),
                port: calls::PORT,
                method: "POST".into(),
                path: calls::PATH.into(),
                query: String::new(),
            }),
            headers: calls::HEADERS.map(header).into(),
            body: body.into(),
            middleware_name: middleware::NAME.into(),
        });
        request.metadata_mut().insert("authorization", self.bearer.clone());
        let start = Instant::now();
        let result = self.client.evaluate_http_request(request).await.unwrap().into_inner();
        let took = start.elapsed().as_secs_f64();
        assert_eq!(result.decision(), proto::Decision::Allow, "{}", result.reason);
        took
    }
}
