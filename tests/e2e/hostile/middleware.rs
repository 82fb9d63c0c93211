//! Bad input at the middleware. The benchmark's `neighbour` group times the same inputs.

use futures_util::future::join_all;
use tenuo_tests::hostile::{GATED_TOOL, Holder, INPUTS, TOOL};
use tenuo_tests::{Lab, Shared, Supervisor, eventually, memory};
use tonic::Code;

use super::runtime;

#[test]
fn each_input_gets_its_answer_in_little_memory_and_the_neighbour_is_served() {
    let lab = Lab::new();
    let ids: Vec<_> = (0..=INPUTS.len()).map(|number| format!("box-{number}")).collect();
    let shared = Shared::start(&lab, &ids);
    let (holder, child) = (Holder::new(&shared.issuer), shared.agent.child());
    runtime().block_on(async {
        let neighbour = shared.supervisor(&ids[INPUTS.len()]);
        for (input, id) in INPUTS.iter().zip(&ids) {
            let hostile = shared.supervisor(id);
            let (answer, detail) = hostile.ask(hostile.evaluation((input.make)(&holder, 0))).await.unwrap();
            assert!(
                answer == input.answer && detail.contains(input.detail),
                "{}: {answer}: {detail}",
                input.name
            );
            assert_eq!(neighbour.ask(neighbour.evaluation(holder.plain(TOOL))).await.unwrap().0, "allow");
        }
        let huge = neighbour.ask(neighbour.evaluation(vec![0; 6 << 20])).await;
        assert_eq!(huge.unwrap_err().code(), Code::OutOfRange);
    });
    let peak = memory::peak_mib(child);
    println!("peak: {peak} MiB");
    assert!(peak < 128, "{peak} MiB");
}

#[test]
#[ignore = "takes a while"]
fn endlessly_fresh_chains_stay_under_the_memory_cap() {
    let lab = Lab::new();
    let shared = Shared::start(&lab, &["box"]);
    let (holder, child) = (Holder::new(&shared.issuer), shared.agent.child());
    let input = INPUTS.iter().find(|input| input.name.contains("fill the cache")).unwrap();
    runtime().block_on(async {
        // Kept, each would take about 2.5 MiB.
        let (hostile, mut checked) = (shared.supervisor("box"), 0);
        while checked < 150 {
            let (answer, _) = hostile.ask(hostile.evaluation((input.make)(&holder, 0))).await.unwrap();
            assert!([input.answer, "tenuo_rate_limited"].contains(&&*answer), "{answer}");
            checked += usize::from(answer == input.answer);
        }
    });
    let peak = memory::peak_mib(child);
    println!("peak: {peak} MiB");
    assert!(peak < 256, "{peak} MiB");
}

#[test]
fn a_flood_of_approval_requests_keeps_nothing_and_the_neighbour_is_served_meanwhile() {
    let lab = Lab::new();
    let shared = Shared::start(&lab, &["box", "neighbour"]);
    let (holder, child) = (Holder::new(&shared.issuer), shared.agent.child());
    runtime().block_on(async {
        let (hostile, neighbour) = (shared.supervisor("box"), shared.supervisor("neighbour"));
        let request = hostile.evaluation(holder.plain(GATED_TOOL));
        let flood = join_all((0..32).map(|_| async {
            for _ in 0..16 {
                let (answer, _) = hostile.ask(request.clone()).await.unwrap();
                assert!(["tenuo_approval_required", "tenuo_rate_limited"].contains(&&*answer), "{answer}");
            }
        }));
        let (_, served) = tokio::join!(flood, neighbour.ask(neighbour.evaluation(holder.plain(TOOL))));
        assert_eq!(served.unwrap().0, "allow");
    });
    assert!(memory::peak_mib(child) < 128);
}

#[test]
#[ignore = "waits for a timeout"]
fn requests_that_never_end_are_cut_off_and_a_strangers_are_not_even_read() {
    let lab = Lab::new();
    let shared = Shared::start(&lab, &["box", "neighbour"]);
    let (holder, child) = (Holder::new(&shared.issuer), shared.agent.child());
    runtime().block_on(async {
        let (hostile, neighbour) = (shared.supervisor("box"), shared.supervisor("neighbour"));
        let mut stranger = shared.supervisor("box");
        stranger.bearer = "Bearer none".parse().unwrap();
        assert_eq!(stranger.stall(stranger.evaluation(Vec::new())).await, Code::Unauthenticated);

        let request = hostile.evaluation(vec![b' '; 256 << 10]);
        let stalled = join_all((0..256).map(|_| hostile.stall(request.clone())));
        let (ends, served) = tokio::join!(stalled, neighbour.ask(neighbour.evaluation(holder.plain(TOOL))));
        assert_eq!(served.unwrap().0, "allow");
        assert!(ends.iter().all(|code| *code == Code::Cancelled), "{ends:?}");
    });
    let peak = memory::peak_mib(child);
    println!("peak: {peak} MiB");
    assert!(peak < 256, "{peak} MiB");
}

#[test]
fn connections_past_the_limit_on_threads_are_served_and_leave_nothing_behind() {
    let lab = Lab::new();
    let shared = Shared::start(&lab, &["box"]);
    let call = Holder::new(&shared.issuer).plain(TOOL);
    let child = procfs::process::Process::new(shared.agent.child().cast_signed()).unwrap();
    let threads = || threads(shared.agent.child());
    let descriptors = child.fd_count().unwrap();
    runtime().block_on(async {
        let supervisors: Vec<_> = (0..300).map(|_| shared.supervisor("box")).collect();
        for supervisor in &supervisors {
            assert_eq!(supervisor.ask(supervisor.evaluation(call.clone())).await.unwrap().0, "allow");
        }
        assert!((64..300).contains(&threads()), "{}", threads());
    });
    println!("peak: {} MiB", memory::peak_mib(shared.agent.child()));
    eventually("their end", || (threads() == 0 && child.fd_count().unwrap() <= descriptors).then_some(()));
}

#[test]
#[ignore = "waits for a timeout"]
fn a_connection_that_shows_no_good_token_loses_its_thread() {
    let lab = Lab::new();
    let shared = Shared::start(&lab, &["box"]);
    let (call, child) = (Holder::new(&shared.issuer).plain(TOOL), shared.agent.child());
    // Its connections answer pings while this thread waits.
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _entered = runtime.enter();
    let (known, mut stranger) = (shared.supervisor("box"), shared.supervisor("box"));
    stranger.bearer = "Bearer none".parse().unwrap();
    let ask = |caller: &Supervisor| runtime.block_on(caller.ask(caller.evaluation(call.clone())));
    assert_eq!(ask(&known).unwrap().0, "allow");
    assert_eq!(ask(&stranger).unwrap_err().code(), Code::Unauthenticated);
    eventually("only the known caller's to be left", || (threads(child) == 1).then_some(()));

    stranger.bearer = known.bearer.clone();
    eventually("it to connect again", || ask(&stranger).ok());
}

#[test]
fn a_caller_without_tls_is_explained_in_the_log() {
    let lab = Lab::new();
    let mut shared = Shared::start(&lab, &["box"]);
    let mut plain = std::net::TcpStream::connect("127.0.0.1:50051").unwrap();
    std::io::Write::write_all(&mut plain, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
    shared.agent.process.wait_for("with an https:// endpoint");
}

/// Those that serve connections.
fn threads(pid: u32) -> usize {
    let all = procfs::process::Process::new(pid.cast_signed()).unwrap().tasks().unwrap();
    all.flatten().filter(|task| task.stat().is_ok_and(|it| it.comm == "calls")).count()
}
