//! Checks that `matryoshka` and kubectl treat each kubeconfig and environment the same way.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use serde_json::{Value, json};

use crate::harness::{ANY_PORTS, Operator, Process, Team, assert_contains, eventually, host_file, shell, until, yaml};

/// The host cluster's API server, at an address that is not exempt from proxies.
const REMOTE_SERVER: &str = "server: 'https://192.0.2.80:6443', tls-server-name: kubernetes";
const LOCAL_SERVER: &str = "server: 'https://127.0.0.1:6443'";
const AS_ALICE: &str = "client-certificate: alice.crt, client-key: alice.key";
const MATRYOSHKA: &str = env!("CARGO_BIN_EXE_matryoshka");
const CLOSED_PROXY: &str = "http://127.0.0.1:9";

/// A directory with the CA, and the certificate of a user without permissions. The API server's Forbidden error shows
/// which user made a request.
struct Fixture {
    team: Team,
    directory: String,
    servers: Vec<Child>,
}

impl Fixture {
    fn new(namespace: &str) -> Self {
        let directory = host_file(namespace);
        shell(&format!(
            "ip address replace 192.0.2.80 dev lo; . scripts/pki.sh
             mkdir {directory}; cd {directory}; cp ../ca.{{crt,key}} .; new_certificate alice /CN=alice"
        ));
        Self { team: Team::new(namespace), directory, servers: Vec::new() }
    }

    fn shell(&self, script: &str) -> String {
        shell(&format!("cd {}; {script}", self.directory))
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(format!("{}/{name}", self.directory), content).unwrap();
    }

    fn kubeconfig(&self, cluster: &str, user: &str) -> String {
        format!(
            "apiVersion: v1\nkind: Config\ncurrent-context: c\n\
             contexts: [{{name: c, context: {{cluster: c, user: u, namespace: {}}}}}]\n\
             clusters: [{{name: c, cluster: {{{cluster}}}}}]\nusers: [{{name: u, user: {{{user}}}}}]\n",
            self.team.namespace
        )
    }

    fn configure(&self, cluster: &str, user: &str) {
        self.write("config", self.kubeconfig(&format!("certificate-authority: ca.crt, {cluster}"), user));
    }

    fn token(&self, account: &str) -> String {
        self.team.try_create(&format!("ServiceAccount/{account}"), "").ok();
        self.team.kubectl(&format!("create token {account}"))
    }

    /// Runs a command outside the directory, to test relative paths. `$D` is the directory.
    fn output(&self, variables: &str, command: &str) -> String {
        shell(&format!(
            "cd /; D={}; env KUBECONFIG=$D/config {variables} {command} 2>&1 </dev/null || true",
            self.directory
        ))
    }

    /// Returns the kubectl command and the `matryoshka` command that list control planes.
    fn list_commands(&self) -> [String; 2] {
        [format!("kubectl get --raw {}", self.team.path("ControlPlane")), format!("{MATRYOSHKA} list")]
    }

    /// Asserts that both commands reach the server as this user, or with `None` that neither reaches it.
    #[track_caller]
    fn assert_user(&self, variables: &str, expected: Option<&str>) {
        for command in self.list_commands() {
            let output = self.output(variables, &command);
            let user = output.split_once("User \"").map(|(_, rest)| rest.split('"').next().unwrap());
            let name = user.map(|user| user.rsplit(':').next().unwrap());
            assert_eq!(name, expected, "{variables} {command}: {output}");
        }
    }

    /// Asserts that both commands reach the server, and that each increases the proxy's request count.
    #[track_caller]
    fn assert_proxied(&self, variables: &str, count: impl Fn() -> usize) {
        for command in self.list_commands() {
            let before = count();
            assert_contains(&self.output(variables, &command), "User \"alice\"");
            until(&count, |now| *now > before);
        }
    }

    fn serve(&mut self, port: u16, command: &str) {
        let mut words = command.split(' ');
        let mut server = Command::new(words.next().unwrap());
        self.servers.push(server.args(words).current_dir(&self.directory).stderr(Stdio::null()).spawn().unwrap());
        eventually(|| TcpStream::connect(("127.0.0.1", port)));
    }

    /// Starts an HTTP proxy, and returns its URL including the required login.
    fn start_proxy(&mut self, port: u16) -> String {
        let log = format!("LogFile \"{}/proxy.log\"", self.directory);
        self.write(
            "proxy.conf",
            format!("Port {port}\nListen 127.0.0.1\nTimeout 600\nBasicAuth me pass-word\n{log}\n"),
        );
        self.serve(port, "tinyproxy -d -c proxy.conf");
        format!("http://me:pass%2Dword@127.0.0.1:{port}")
    }

    /// Returns the addresses that clients requested from the proxy.
    fn proxied(&self) -> Vec<String> {
        let log = fs::read_to_string(format!("{}/proxy.log", self.directory)).unwrap();
        let requests = log.lines().filter(|line| line.contains("Request (file descriptor"));
        requests.map(|line| line.rsplit(' ').nth(1).unwrap().into()).collect()
    }

    /// Puts TLS in front of a port, with the API server's certificate.
    fn start_tls(&mut self, port: u16, behind: u16) {
        let options = "bind=127.0.0.1,fork,verify=0,cert=../apiserver.crt,key=../apiserver.key";
        self.serve(port, &format!("socat OPENSSL-LISTEN:{port},{options} TCP:127.0.0.1:{behind}"));
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        for server in &mut self.servers {
            server.kill().and_then(|()| server.wait()).unwrap();
        }
    }
}

/// Handles each connection in its own thread, and returns the port.
fn listen(answer: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static) -> u16 {
    let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(answer));
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let answer = answer.clone();
            thread::spawn(move || answer(stream));
        }
    });
    port
}

/// Starts a SOCKS 5 proxy to the API server that requires a login. Returns its port and a count of accepted clients.
fn start_socks() -> (u16, Arc<AtomicUsize>) {
    fn take(stream: &mut TcpStream, length: u8) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length.into()];
        stream.read_exact(&mut bytes).map(|()| bytes)
    }
    let count = Arc::new(AtomicUsize::new(0));
    let accepted = count.clone();
    let port = listen(move |mut client| {
        let methods = take(&mut client, 2)?[1];
        take(&mut client, methods)?;
        client.write_all(&[5, 2])?;
        assert_eq!(take(&mut client, 9)?, b"\x01\x02me\x04p@ss");
        client.write_all(&[1, 0])?;
        assert_eq!(take(&mut client, 10)?, [5, 1, 0, 1, 192, 0, 2, 80, 0x19, 0x2b]);
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
        accepted.fetch_add(1, Ordering::Relaxed);
        let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, 6443))?;
        let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
        thread::spawn(move || io::copy(&mut from, &mut to));
        io::copy(&mut server, &mut client).map(drop)
    });
    (port, count)
}

#[test]
fn proxies_are_chosen_and_used_as_by_kubectl() {
    let mut fixture = Fixture::new("proxies");
    let proxy = fixture.start_proxy(18880);
    fixture.start_tls(18881, 18880);
    let count = || fixture.proxied().len();

    fixture.configure(LOCAL_SERVER, AS_ALICE);
    fixture.assert_user(&format!("HTTPS_PROXY={CLOSED_PROXY} NO_PROXY=127.0.0.1"), Some("alice"));
    fixture.assert_user(&format!("HTTPS_PROXY={CLOSED_PROXY}"), Some("alice"));
    fixture.configure(REMOTE_SERVER, AS_ALICE);
    fixture.assert_proxied(&format!("HTTPS_PROXY={proxy} https_proxy={CLOSED_PROXY}"), count);
    fixture.assert_proxied(&format!("HTTPS_PROXY= https_proxy={}", proxy.trim_start_matches("http://")), count);
    fixture.assert_user(&format!("HTTP_PROXY={CLOSED_PROXY} ALL_PROXY={CLOSED_PROXY}"), Some("alice"));
    for (list, is_direct) in [
        ("NO_PROXY='a, *'", true),
        ("no_proxy=,192.0.2.0/24,", true),
        ("NO_PROXY=192.0.2.80:6443", true),
        ("NO_PROXY=192.0.2.80:443", false),
        ("NO_PROXY=kubernetes,.2.80 no_proxy='*'", false),
    ] {
        fixture.assert_user(&format!("HTTPS_PROXY={CLOSED_PROXY} {list}"), is_direct.then_some("alice"));
    }

    let (socks, accepted) = start_socks();
    let through = |url: &str| fixture.configure(&format!("{REMOTE_SERVER}, proxy-url: '{url}'"), AS_ALICE);
    for url in [proxy.clone(), proxy.replace("http:", "https:").replace("18880", "18881")] {
        through(&url);
        fixture.assert_proxied(&format!("HTTPS_PROXY={CLOSED_PROXY} NO_PROXY='*'"), count);
    }
    through(&format!("socks5://me:p%40ss@127.0.0.1:{socks}"));
    fixture.assert_proxied("", || accepted.load(Ordering::Relaxed));
    through(&proxy.replace("pass%2D", "wrong"));
    fixture.assert_user("", None);
    let refusal = fixture.output("", &fixture.list_commands()[1]);
    assert!(refusal.contains("the proxy at 127.0.0.1:18880") && !refusal.contains("wrongword"), "{refusal}");
}

#[test]
fn files_are_found_and_read_as_by_kubectl() {
    let fixture = Fixture::new("kubeconfig-files");
    let plain = fixture.kubeconfig(&format!("{LOCAL_SERVER}, certificate-authority: ca.crt"), AS_ALICE);
    let utf16 = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let wrapped = json!(fixture.shell("base64 ca.crt"));
    let blanks = "token: '', as: '', client-key-data: '', exec: null";
    for content in [
        format!("\u{feff}{plain}").replace('\n', "\r\n").into_bytes(),
        format!("{:#}", yaml(&plain)).replace("  ", "\t").into(),
        utf16,
        format!("current-context: other\nusers: []\n{plain}").into(),
        fixture.kubeconfig(&format!("{LOCAL_SERVER}, certificate-authority-data: {wrapped}"), AS_ALICE).into(),
        fixture.kubeconfig(&format!("{LOCAL_SERVER}, insecure-skip-tls-verify: true, proxy-url: ''"), AS_ALICE).into(),
        plain.replace(AS_ALICE, &format!("{AS_ALICE}, {blanks}")).into(),
    ] {
        fixture.write("config", content);
        fixture.assert_user("", Some("alice"));
    }
    fixture.configure(&format!("{LOCAL_SERVER}, tls-server-name: other.test"), AS_ALICE);
    fixture.assert_user("", None);

    fixture.shell("mkdir other .kube; touch empty; cp ca.crt alice.* .kube");
    fixture.write("other/token", fixture.token("bob"));
    fixture.write("other/first", "{current-context: '', users: [{name: u, user: {tokenFile: token}}]}");
    ["config", ".kube/config"].iter().for_each(|name| fixture.write(name, &plain));
    fixture.assert_user("KUBECONFIG=$D/missing::$D/empty:$D/other/first:$D/config", Some("bob"));
    fixture.assert_user("KUBECONFIG=.$D/config:$D/other/first", Some("alice"));
    fixture.assert_user("KUBECONFIG= HOME=$D", Some("alice"));
    for (flags, words) in [
        ("--kubeconfig '' --context ''", "User \"alice\""),
        ("--kubeconfig $D/missing", "--kubeconfig: couldn't read "),
        ("--kubeconfig $D/empty", "no kubeconfig has a current context"),
        ("--context other", "--context: there is no context \"other\""),
    ] {
        assert_contains(&fixture.output("", &format!("{MATRYOSHKA} list {flags}")), words);
    }
}

#[test]
fn every_kind_of_credential_works_as_with_kubectl() {
    let fixture = Fixture::new("credentials");
    fixture.write("token", fixture.token("bob"));
    fixture.shell(
        "openssl ecparam -name prime256v1 -genkey -out old.key
         openssl req -new -key old.key -subj /CN=old | openssl x509 -req -CA ca.crt -CAkey ca.key -out old.crt",
    );
    let admin = "client-certificate: ../admin.crt, client-key: ../admin.key";
    for (user, name) in [
        ("tokenFile: token".into(), "bob"),
        ("tokenFile: token, token: outdated".into(), "bob"),
        ("client-certificate: old.crt, client-key: old.key".into(), "old"),
        (format!("{admin}, as: carol, as-uid: '1', as-groups: [a], as-user-extra: {{a.test/b: [c]}}"), "carol"),
    ] {
        fixture.configure(LOCAL_SERVER, &user);
        fixture.assert_user("", Some(name));
    }

    fixture.write("plugin", "#!/bin/sh\ncd \"${0%/*}\"; echo \"$KUBERNETES_EXEC_INFO\" >>calls; cat \"$1$END\"\n");
    fixture.shell("chmod +x plugin");
    let exec = |command: &str| {
        format!(
            "exec: {{apiVersion: client.authentication.k8s.io/v1, command: {command}, args: [ans], env: [{{name: END, value: wer}}],
               interactiveMode: IfAvailable, provideClusterInfo: true, installHint: Ask Dave}}"
        )
    };
    let [pem, key] = ["cat alice.crt", "cat alice.key"].map(|command| fixture.shell(command));
    let certificate = json!({"clientCertificateData": pem, "clientKeyData": key});
    for (command, status, name) in
        [("./plugin", json!({"token": fixture.token("bob")}), "bob"), ("plugin", certificate, "alice")]
    {
        fixture.write("answer", exec_credential(status));
        fixture.write("calls", "");
        fixture.configure(
            &format!("{LOCAL_SERVER}, extensions: [{{name: client.authentication.k8s.io/exec, extension: {{a: b}}}}]"),
            &exec(command),
        );
        fixture.assert_user("PATH=$D:$PATH", Some(name));
        let calls: Vec<Value> = fixture.shell("grep . calls").lines().map(yaml).collect();
        assert_eq!(calls, [calls[0].clone(), calls[0].clone()]);
    }
    fixture.configure(LOCAL_SERVER, &exec("absent"));
    fixture.list_commands().iter().for_each(|command| assert_contains(&fixture.output("", command), "Ask Dave"));
}

fn exec_credential(status: Value) -> String {
    json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}).to_string()
}

#[test]
fn an_oidc_token_is_renewed_and_saved_for_kubectl() {
    let mut fixture = Fixture::new("oidc");
    // A service account's token is a JWT that the API server accepts. Each refresh token is valid only once.
    let (token, used) = (fixture.token("bob"), Arc::new(AtomicUsize::new(0)));
    let uses = used.clone();
    let port = listen(move |stream| {
        let mut reader = BufReader::new(&stream);
        let head: Vec<String> =
            reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let form = io::read_to_string(reader.take(length.unwrap_or(0)))?;
        let has = |field: &str| form.split('&').any(|each| each == field);
        let (status, answer) = if head.first().is_some_and(|line| line.contains(" /.well-known/openid-configuration "))
        {
            (200, json!({"token_endpoint": "https://127.0.0.1:18882/token"}))
        } else if has("client_id=id") && has(&format!("refresh_token=r{}", uses.load(Ordering::Relaxed))) {
            let next = format!("r{}", uses.fetch_add(1, Ordering::Relaxed) + 1);
            (200, json!({"access_token": "a", "id_token": token, "refresh_token": next}))
        } else {
            (400, json!({}))
        };
        write!(&stream, "HTTP/1.0 {status} -\r\nContent-Type: application/json\r\n\r\n{answer}")
    });
    fixture.start_tls(18882, port);
    let issuer =
        format!("idp-issuer-url: 'https://127.0.0.1:18882', idp-certificate-authority: {}", host_file("ca.crt"));
    fixture.configure(
        LOCAL_SERVER,
        &format!("auth-provider: {{name: oidc, config: {{{issuer}, client-id: id, refresh-token: r0}}}}"),
    );
    let [kubectl, matryoshka] = fixture.list_commands();
    let expire = "kubectl config set-credentials u --auth-provider-arg id-token=e30.eyJleHAiOjF9.e30";
    for (renewals, command) in (1..).zip([&matryoshka, &kubectl, &matryoshka]) {
        assert_contains(&fixture.output("", command), ":bob\"");
        fixture.assert_user("", Some("bob"));
        assert_eq!(used.load(Ordering::Relaxed), renewals);
        assert_contains(&fixture.output("", expire), "set");
    }
}

#[test]
fn a_websocket_passes_through_a_proxy() {
    let _lock = crate::NODES.lock();
    let mut fixture = Fixture::new("proxied-websocket");
    let (proxy, team) = (fixture.start_proxy(18883), &fixture.team);
    fixture.configure(
        &format!("{REMOTE_SERVER}, proxy-url: '{proxy}'"),
        "client-certificate: ../admin.crt, client-key: ../admin.key",
    );
    // The API server accepts the websocket first, and then reports through it that the node has no kubelet.
    let kubelet = "addresses: [{type: InternalIP, address: 127.0.0.1}], daemonEndpoints: {kubeletEndpoint: {Port: 9}}";
    team.create("Node/proxied-websocket", &format!("status: {{{kubelet}}}"));
    let _operator = Operator::start(team);
    team.create("Etcd/e", "spec: {storage: {ephemeral: true}}");
    team.until("Pod/e-0", Value::is_object);
    team.try_create("Binding/e-0", "target: {name: proxied-websocket}").unwrap();
    team.patch("Pod/e-0", "metadata: {labels: {matryoshka.onmetal.de/serving: 'true'}}");
    let running = "{name: etcd, image: i, imageID: i, ready: true, restartCount: 0, state: {running: {}}}";
    team.patch("Pod/e-0/status", &format!("status: {{phase: Running, containerStatuses: [{running}]}}"));
    let output = fixture.output("", &format!("{MATRYOSHKA} etcdctl e -- version"));
    team.delete("Node/proxied-websocket");
    assert!(output.contains("couldn't run etcdctl in pod e-0: ") && output.contains("127.0.0.1:9"), "{output}");
    assert!(!fixture.proxied().is_empty());
}

#[test]
fn the_operator_uses_a_proxy_only_for_the_host_cluster_and_replaces_a_rejected_token() {
    let mut fixture = Fixture::new("proxied-operator");
    let (proxy, team) = (fixture.start_proxy(18884), &fixture.team);
    Operator::install(team, true);
    fixture.write("answer", exec_credential(json!({"token": "refused"})));
    let exec = "apiVersion: client.authentication.k8s.io/v1, interactiveMode: Never, command: cat";
    fixture.configure(REMOTE_SERVER, &format!("exec: {{{exec}, args: [{}/answer]}}", fixture.directory));
    let flags = [format!("--kubeconfig={}/config", fixture.directory), format!("--namespace={}", team.namespace)];
    let lease = "--leader-election-id=proxied-operator.ac80ddf4.onmetal.de";
    let arguments = [&["operator", "--leader-elect", lease, &flags[0], &flags[1]], &ANY_PORTS[..]].concat();
    let operator =
        Process::spawn_with(arguments, ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"].map(|name| (name, &proxy)));
    until(|| operator.log(), |log| log.contains("Unauthorized"));
    fixture.write("answer", exec_credential(json!({"token": fixture.token("matryoshka")})));
    operator.await_line("ready");

    shell("ip address replace 192.0.2.81 dev lo");
    let member = TcpListener::bind("192.0.2.81:2379").unwrap();
    member.set_nonblocking(true).unwrap();
    team.create("Etcd/e", "spec: {storage: {ephemeral: true}}");
    team.until("Pod/e-0", Value::is_object);
    team.patch("Pod/e-0/status", "status: {phase: Running, podIP: 192.0.2.81, podIPs: [{ip: 192.0.2.81}]}");
    eventually(|| member.accept());
    team.create("ControlPlane/a", "spec: {version: 1.34.3, etcd: {external: {servers: ['http://192.0.2.81:2379']}}}");
    let tenant = || {
        team.start_pods();
        team.get("ControlPlane/a")["status"].to_string()
    };
    until(tenant, |status| status.contains("Network is unreachable"));
    let mut addresses = fixture.proxied();
    addresses.dedup();
    assert_eq!(addresses, ["192.0.2.80:6443"]);
}
