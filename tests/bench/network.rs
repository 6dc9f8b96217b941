//! Compares the gateway with HAProxy, and measures the sidecar and the agent. docs/benchmarks.md has the method.

use std::{
    io::{Read, Write},
    net::{IpAddr, SocketAddr},
    process::{Command, Stdio},
    sync::atomic::Ordering,
    thread::sleep,
    time::Instant,
};

use kube::{Client, Config};

use crate::{
    Results, SETTLE,
    harness::{
        Operator, RUNTIME, Team, eventually, host_file,
        network::{self, ECHO, FLOOD, Sidecar, assert_echoes, client_hello, greet},
    },
    median,
};

const ROUNDS: usize = 21;
const NAME: &str = "a.bench.gw.test";
const BULK_MEBIBYTES: usize = 512;

/// Returns the median for each variant. The variants alternate, so that noise affects them equally.
fn medians<Variant, const N: usize>(
    rounds: usize,
    variants: &[Variant; N],
    mut measure: impl FnMut(&Variant) -> f64,
) -> [f64; N] {
    let rounds: Vec<[f64; N]> = (0..rounds).map(|_| variants.each_ref().map(&mut measure)).collect();
    std::array::from_fn(|index| median(rounds.iter().map(|round| round[index]).collect()))
}

/// Returns the median duration of `work`, in microseconds.
fn time(count: usize, mut work: impl FnMut()) -> f64 {
    let once = |_| {
        let started = Instant::now();
        work();
        started.elapsed().as_secs_f64() * 1e6
    };
    median((0..count).map(once).collect())
}

/// Returns the throughput in MiB per second.
fn throughput(mut stream: impl Read + Write) -> f64 {
    let (mut buffer, started) = (vec![0; 1 << 20], Instant::now());
    stream.write_all(&[FLOOD]).unwrap();
    (0..BULK_MEBIBYTES).for_each(|_| stream.read_exact(&mut buffer).unwrap());
    BULK_MEBIBYTES as f64 / started.elapsed().as_secs_f64()
}

fn round_trip(mut stream: impl Read + Write) -> f64 {
    stream.write_all(&[ECHO]).unwrap();
    let mut message = [0; 100];
    time(2000, || stream.write_all(&message).and_then(|()| stream.read_exact(&mut message)).unwrap())
}

pub fn measure(results: &mut Results) {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let limit = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    let team = Team::new("bench");
    let metadata = format!(
        "{{labels: {{matryoshka.onmetal.de/gateway: 'true'}}, annotations: {{matryoshka.onmetal.de/hosts: {NAME}}}}}"
    );
    let service = team.create("Service/a", &format!("metadata: {metadata}, spec: {{ports: [{{port: 7000}}]}}"));
    let server = (service["spec"]["clusterIP"].as_str().unwrap().parse::<IpAddr>().unwrap(), 7000).into();
    network::serve(server);
    tunnel(results, server);
    gateway(results, &team, server);
}

fn gateway(results: &mut Results, team: &Team, server: SocketAddr) {
    Operator::install(team, false);
    let (gateway, gateway_address) = network::gateway(team, &[]);
    let configuration = format!(
        "global\n maxconn 6000\n\
         defaults\n mode tcp\n timeout connect 5s\n timeout client 1h\n timeout server 1h\n\
         frontend all\n bind :7100\n tcp-request inspect-delay 10s\n\
          tcp-request content accept if {{ req.ssl_hello_type 1 }}\n use_backend a if {{ req.ssl_sni -i {NAME} }}\n\
         backend a\n server a {server}\n"
    );
    std::fs::write(host_file("haproxy.cfg"), configuration).unwrap();
    let mut haproxy =
        Command::new("haproxy").args(["-db", "-f", &host_file("haproxy.cfg")]).stdin(Stdio::null()).spawn().unwrap();
    let (variants, hello) = ([server, gateway_address, ([127, 0, 0, 1], 7100).into()], client_hello(NAME));
    let open = |variant: &SocketAddr| greet(*variant, &hello).unwrap().0;
    variants.iter().for_each(|variant| drop(eventually(|| greet(*variant, &hello).ok_or(variant))));
    sleep(SETTLE);

    let [_, of_gateway, of_haproxy] = medians(ROUNDS, &variants, |variant| throughput(open(variant)));
    results.report("Bulk throughput of the gateway", of_gateway, "MiB/s", None);
    results.report("  of HAProxy", of_haproxy, "MiB/s", None);
    results.report_at_least("  ratio", of_gateway / of_haproxy, 0.9);
    let trips = medians(ROUNDS, &variants, |variant| round_trip(open(variant)));
    let openings = medians(ROUNDS * 100, &variants, |variant| time(1, || drop(open(variant))));
    for (what, [direct, of_gateway, of_haproxy]) in
        [("a round trip", trips), ("a new connection's first response", openings)]
    {
        results.report(&format!("Latency that the gateway adds to {what}"), of_gateway - direct, "µs", None);
        results.report("  that HAProxy adds", of_haproxy - direct, "µs", None);
        results.report("  ratio", (of_gateway - direct) / (of_haproxy - direct), "times", Some(1.2));
    }
    haproxy.kill().and_then(|()| haproxy.wait()).unwrap();

    let mut idle: Vec<_> = (0..5000).map(|_| open(&gateway_address)).collect();
    idle.iter_mut().for_each(assert_echoes);
    sleep(SETTLE);
    assert_eq!(gateway.metric("gateway_open_connections"), 5000);
    results.report(
        "Memory of the gateway with 5,000 idle connections",
        gateway.resident_mebibytes(),
        "MiB",
        Some(64.0),
    );
}

fn tunnel(results: &mut Results, server: SocketAddr) {
    let sidecar = Sidecar::start(7443);
    let agent = sidecar.agent("matryoshka-agent", &["--listen=127.0.0.1:7444"]);
    assert_echoes(&mut eventually(|| sidecar.connect(server)));

    let client = |port: u16| {
        RUNTIME.block_on(async {
            let mut config = Config::infer().await.unwrap();
            config.cluster_url = format!("https://127.0.0.1:{port}").parse().unwrap();
            Client::try_from(config).unwrap()
        })
    };
    let get = |client: &Client| {
        let request = http::Request::get("/api/v1/namespaces/default").body(Vec::new()).unwrap();
        drop(RUNTIME.block_on(client.request_text(request)).unwrap());
    };
    let [direct, via_sidecar, via_agent] =
        medians(ROUNDS * 100, &[6443, 7443, 7444].map(client), |client| time(1, || get(client)));
    results.report("An API request, straight to the API server", direct, "µs", None);
    results.report("  more through the sidecar", via_sidecar - direct, "µs", None);
    results.report("  more through the agent and the sidecar", via_agent - direct, "µs", None);
    sleep(SETTLE * 6);
    results.report("Memory of the idle sidecar", sidecar.process.resident_mebibytes(), "MiB", Some(10.0));
    results.report("Memory of the idle agent", agent.resident_mebibytes(), "MiB", Some(10.0));

    let with_stalled = |stalled: usize, measure: fn(_) -> f64| {
        let _stalled: Vec<_> = (0..stalled).map(|_| sidecar.stall(server)).collect();
        // The streams stall only once every buffer on their path is full.
        let mut last = None;
        while last.replace(network::WRITES.load(Ordering::Relaxed)) != last {
            sleep(SETTLE / 10);
        }
        measure(sidecar.connect(server).unwrap())
    };
    let [alone, stalled] = medians(ROUNDS, &[0, 20], |stalled| with_stalled(*stalled, throughput));
    results.report("Throughput of a stream in the tunnel", alone, "MiB/s", None);
    results.report_at_least("  with 20 stalled streams", stalled / alone, 0.9);
    let [alone, stalled] = medians(ROUNDS, &[0, 20], |stalled| with_stalled(*stalled, round_trip));
    results.report("A round trip in the tunnel", alone, "µs", None);
    results.report("  with 20 stalled streams", stalled / alone, "times", Some(1.2));
    results.report("Memory of the sidecar after that", sidecar.process.resident_mebibytes(), "MiB", None);
}
