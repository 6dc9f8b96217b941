//! Tests the sidecar and the agent, with the test cluster's API server standing in for the tenant's.

use std::{
    io::{Read, Write},
    net::SocketAddr,
    time::{Duration, Instant},
};

use crate::harness::{
    assert_contains, eventually, host_file,
    network::{FLOOD, Sidecar, assert_echoes, audited_sources, serve},
    shell, until,
};

#[test]
fn only_the_agents_own_account_gets_a_tunnel() {
    let (sidecar, target) = (Sidecar::start(7501), SocketAddr::from(([192, 0, 2, 71], 7000)));
    serve(target);
    let _other = sidecar.agent("default", &[]);
    sidecar.process.await_line("refused an agent: its token is not that of this tenant's agent");
    assert_contains(&sidecar.connect(target).unwrap_err(), "502 no node agent is connected");

    let _agent = sidecar.agent("matryoshka-agent", &[]);
    assert_echoes(&mut eventually(|| sidecar.connect(target)));
    assert_contains(&sidecar.connect("192.0.2.71:1").unwrap_err(), "couldn't reach 192.0.2.71:1: Connection refused");
    assert_contains(&sidecar.connect("127.0.0.1:6443").unwrap_err(), "loopback and link-local addresses are refused");
}

#[test]
fn only_a_nodes_own_agent_carries_the_connections_to_its_address() {
    let _lock = crate::NODES.lock();
    let (sidecar, target) = (Sidecar::start(7506), SocketAddr::from(([192, 0, 2, 76], 7000)));
    serve(target);
    let set_node = |name: &str, address: &str| {
        shell(&format!(
            "kubectl apply -f - <<<'{{apiVersion: v1, kind: Node, metadata: {{name: {name}}}}}'
             kubectl patch node {name} --subresource status --type merge --patch 'status: {{addresses: [{{type: InternalIP, address: {address}}}]}}'"
        ))
    };
    let agent_of = |node: &str| {
        sidecar.agent(&format!("matryoshka-agent --bound-object-kind Node --bound-object-name {node}"), &[])
    };
    let await_refusal =
        |words: &str| until(|| sidecar.connect(target).err(), |it| it.as_ref().is_some_and(|it| it.contains(words)));
    set_node("victim", "192.0.2.76");
    set_node("rogue", "192.0.2.77");
    let _rogue = agent_of("rogue");
    await_refusal("no node agent is connected from node victim");
    let _victim = agent_of("victim");
    assert_echoes(&mut eventually(|| sidecar.connect(target)));
    set_node("rogue", "192.0.2.76");
    await_refusal("the Nodes rogue and victim both have the address");
    shell("kubectl delete nodes victim rogue");
}

#[test]
fn a_url_on_a_private_host_is_dialled_only_by_an_agent_unless_it_is_listed() {
    let socket = host_file("url-7507");
    let sidecar = Sidecar::with_arguments(7507, &["--url-socket", &socket, "--direct-host=10.77.0.1:7001"]);
    let [listed, private, public] = ["10.77.0.1:7001", "10.77.0.1:7002", "192.0.2.78:7000"];
    [listed, private, public].iter().for_each(|address| serve(address.parse().unwrap()));
    let connect = |target| {
        eventually(|| {
            Some(Sidecar::connect_at(&socket, target))
                .filter(|it| !format!("{it:?}").contains("No such file"))
                .ok_or(())
        })
    };
    assert_echoes(&mut connect(listed).unwrap());
    assert_echoes(&mut connect(public).unwrap());
    assert_contains(&connect(private).unwrap_err(), "no node agent is connected");
    let _agent = sidecar.agent("matryoshka-agent", &[]);
    assert_echoes(&mut eventually(|| connect(private)));
    assert_contains(&connect("localhost:6443").unwrap_err(), "loopback and link-local addresses are refused");
}

#[test]
fn an_agent_finds_a_service_by_its_name() {
    let sidecar = Sidecar::start(7504);
    let address = shell(
        "{ kubectl create namespace auth
           kubectl -n auth create service clusterip dex --tcp 5556
           kubectl -n auth create role agent --verb get --resource services
           kubectl -n auth create rolebinding agent --role agent --serviceaccount kube-system:matryoshka-agent; } >&2
         kubectl -n auth get service dex -o 'jsonpath={.spec.clusterIP}'",
    );
    serve(SocketAddr::new(address.trim().parse().unwrap(), 5556));
    let _agent = sidecar.agent("matryoshka-agent", &[]);
    assert_echoes(&mut eventually(|| sidecar.connect("dex.auth.svc:5556")));
    assert_contains(&sidecar.connect("absent.auth.svc:5556").unwrap_err(), "the API server answered 404");
}

#[test]
fn stalled_streams_block_no_other_and_the_tunnel_recovers_when_either_end_restarts() {
    let (mut sidecar, target) = (Sidecar::start(7502), "[2001:db8::72]:7000".parse().unwrap());
    serve(target);
    let mut agent = sidecar.agent("matryoshka-agent", &[]);
    sidecar.process.await_line("an agent connected");
    let _stalled: Vec<_> = (0..20).map(|_| sidecar.stall(target)).collect();
    let mut stream = sidecar.connect(target).unwrap();
    stream.write_all(&[FLOOD]).and_then(|()| stream.read_exact(&mut vec![0; 20 << 20])).unwrap();

    agent.respawn();
    assert_echoes(&mut eventually(|| sidecar.connect(target)));
    sidecar.process.respawn();
    assert_echoes(&mut eventually(|| sidecar.connect(target)));
}

#[test]
fn clients_and_pods_reach_the_api_and_the_audit_log_tells_them_apart() {
    let sidecar = Sidecar::with_arguments(7503, &["--alias-clients"]);
    shell("ip address add 192.0.2.73 dev lo; $MATRYOSHKA helper add-address 192.0.0.64; $MATRYOSHKA helper add-address 192.0.0.64"
        .replace("$MATRYOSHKA", env!("CARGO_BIN_EXE_matryoshka"))
        .as_str());
    let agent = sidecar.agent("matryoshka-agent", &["--listen=192.0.0.64:7000"]);
    agent.port();
    for (name, address, source) in
        [("direct", "192.0.2.73:7503", "192.0.2.73"), ("pod", "192.0.0.64:7000", "127.0.0.1")]
    {
        let answer = shell(&format!(
            "curl --silent --user-agent {name} --cacert $HOST_DIRECTORY/ca.crt --connect-to ::{address} --json {{}} \
               --oauth2-bearer $(kubectl create token default) https://kubernetes/apis/authentication.k8s.io/v1/selfsubjectreviews"
        ));
        assert_contains(&answer, "system:serviceaccount:default:default");
        let sources = until(|| audited_sources(name), |sources| sources.len() == 1);
        let alias = sources[0].trim_matches(['[', ']']);
        until(|| sidecar.process.log(), |log| log.lines().any(|line| line.contains(alias) && line.contains(source)));
    }
}

#[test]
fn only_the_operator_can_pause_the_clients_and_not_for_long() {
    let _sidecar = Sidecar::start(7505);
    // Prints how many bytes the sidecar answers, and the status of a request that follows at once.
    let pause_as = |user: &str| {
        shell(&format!(
            ". scripts/pki.sh; cd $HOST_DIRECTORY; new_certificate pauser /CN={user}
             exec 3< <(openssl s_client -quiet -connect 127.0.0.1:7505 -alpn matryoshka-pause/1 -cert pauser.crt -key pauser.key \\
               </dev/null 2>/dev/null)
             head -c 1 <&3 | wc -c
             curl --silent --insecure --max-time 60 --output /dev/null --write-out '%{{http_code}}' https://127.0.0.1:7505/livez"
        ))
    };
    assert_eq!(pause_as("somebody"), "0\n200");
    let started = Instant::now();
    assert_eq!(pause_as("matryoshka:operator"), "1\n200");
    assert!(started.elapsed() >= Duration::from_secs(3), "the request wasn't held until the pause ran out");
}
