//! Renders bootstrap data in the `cloud-config` format.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};
use serde_saphyr::LitString;

use super::{HEADER, MIRRORED_REGISTRY, Member, Plan, from_secret, mirror_login, root_file, trimmed_text};
use crate::{
    api::{
        etcdadm::{BootFile, Encoding, User},
        problem::Problem,
        version::Version,
    },
    hosts::{quote, quote_for_systemd, to_toml},
    render::{inputs::Inputs, versions::OLDEST_ETCD},
    util::encoding::{to_yaml, without_nulls},
};

/// Builds etcdadm with Go, which verifies the module's checksum. etcdadm's own releases have no checksums.
const INSTALL: [&str; 2] = [
    "command -v etcdadm || command -v go || { apt-get update && apt-get install -y golang-go; } || yum install -y golang",
    "command -v etcdadm || HOME=/root GOBIN=/usr/local/bin go install sigs.k8s.io/etcdadm@v0.1.5",
];
/// The user data holds the CA's key, so only root may reach the clouds' metadata services. These are routing rules,
/// because an image may have no firewall program. They leave the DNS and NTP servers at the same addresses alone.
const CLOSE_METADATA: &str = "for address in 169.254.169.254 100.100.100.200 fd00:ec2::254 fd20:ce::254 fe80::a9fe:a9fe; do \
    case $address in *:*) family=-6 ;; *) family=-4 ;; esac; \
    ip $family rule add priority 90 to $address iif lo uidrange 0-0 lookup main; \
    ip $family rule add priority 91 to $address ipproto 6 dport 80 prohibit; done";
/// The systemd timer and service that renew a member's certificates.
pub const RENEWAL_UNIT: &str = "etcd-renew-certificates";
const RENEWAL_SCRIPT: &str = "/etc/etcd/renew-certificates.sh";
const MARK_SUCCESS: &str = "echo success >/run/cluster-api/bootstrap-success.complete";
const RESTART_CONTAINERD: &str = "systemctl daemon-reload && systemctl try-restart containerd";

/// Jinja runs before YAML is parsed, so quotes within `{{ }}` must stay unescaped. That needs a literal block.
#[derive(Serialize)]
#[serde(untagged)]
enum Command {
    Plain(String),
    Template(LitString),
}

#[derive(Serialize)]
struct Commands {
    runcmd: Vec<Command>,
}

impl Plan<'_> {
    /// Validates the spec, and returns the fields that have no effect.
    pub(super) fn check_cloud_config(&self) -> Result<Vec<String>, Problem> {
        let is_mode = |text: &str| u32::from_str_radix(text, 8).is_ok_and(|mode| mode <= 0o7777);
        for (index, file) in self.spec.files.iter().flatten().enumerate() {
            let refusal = |field, advice| Err(Problem::invalid(format!("spec.files[{index}].{field}"), advice));
            if !file.path.starts_with('/') {
                return refusal("path", "must be absolute");
            } else if file.content.is_some() && file.content_from.is_some() {
                return refusal("contentFrom", "set either contentFrom or content, not both");
            } else if !file.permissions.as_deref().is_none_or(is_mode) {
                return refusal("permissions", "must be octal, such as \"0640\"");
            } else if file.encoding == Some(Encoding::Gzip) && file.content.is_some() {
                return refusal("encoding", "content can't be raw gzip; use gzip+base64, or contentFrom");
            }
        }
        if let Some(index) =
            self.spec.users.iter().flatten().position(|user| user.passwd.is_some() && user.passwd_from.is_some())
        {
            let message = "set either passwdFrom or passwd, not both";
            return Err(Problem::invalid(format!("spec.users[{index}].passwdFrom"), message));
        }
        let version = self.spec.cloud_init_config.as_ref().and_then(|etcd| etcd.version.as_deref());
        if version.is_some_and(|version| !version.is_empty() && Version::parse(version).is_err()) {
            return Err(Problem::invalid("spec.cloudInitConfig.version", "must be a full version, such as 3.5.16"));
        }
        let ignored = [
            ("spec.bottlerocketConfig: applies only to bottlerocket", self.spec.bottlerocket_config.is_some()),
            (
                "spec.etcdadmInstallCommands: has no effect, because etcdadmBuiltin is set",
                self.spec.etcdadm_builtin && self.spec.etcdadm_install_commands.is_some(),
            ),
        ];
        Ok(ignored.into_iter().filter(|(_, is_ignored)| *is_ignored).map(|(text, _)| text.into()).collect())
    }

    pub(super) fn cloud_config(&self, member: &Member, inputs: &Inputs<Vec<u8>>) -> Result<String, Problem> {
        let spec = self.spec;
        let mut files = self.common_files(member, "/etc/etcd/pki");
        files.extend(self.containerd_files(inputs)?);
        for (index, file) in spec.files.iter().flatten().enumerate() {
            files.push(spec_file(file, inputs, &format!("spec.files[{index}].contentFrom"))?);
        }
        files.extend(self.systemd_files());
        let users = spec.users.iter().flatten().enumerate();
        let users = users.map(|(index, user)| account(user, inputs, &format!("spec.users[{index}].passwdFrom")));
        let bundles: Vec<&String> = spec.cert_bundles.iter().flatten().map(|bundle| &bundle.data).collect();
        let settings = without_nulls(json!({
            // cloud-init runs this early in every boot.
            "bootcmd": (!spec.omit_ca_key).then_some([CLOSE_METADATA]),
            "write_files": files,
            "users": Some(users.collect::<Result<Vec<_>, _>>()?).filter(|users| !users.is_empty()),
            "ntp": spec.ntp,
            "ca_certs": (!bundles.is_empty()).then(|| json!({"trusted": bundles})),
        }));
        let command = |text: String| {
            if text.contains("{{") || text.contains("{%") {
                Command::Template(LitString(text))
            } else {
                Command::Plain(text)
            }
        };
        let commands = Commands { runcmd: self.commands(member).into_iter().map(command).collect() };
        let text = format!("{HEADER}{}{}", to_yaml(&settings), to_yaml(&commands));
        // A shell's `${#name}` would open a Jinja comment, so the `{` is replaced by an expression that prints one. The
        // expression has no quotes, so it fits any YAML scalar. Jinja wouldn't evaluate it inside a `raw` block.
        Ok(if text.contains("endraw") { text } else { text.replace("${#", "${{ {}|string|first }}#") })
    }

    /// Whether the machine gets upstream's etcdadm from [`INSTALL`], and not a build that the user chose.
    fn installs_etcdadm(&self) -> bool {
        !self.spec.etcdadm_builtin && self.spec.etcdadm_install_commands.as_ref().is_none_or(Vec::is_empty)
    }

    fn systemd_files(&self) -> Vec<Value> {
        let unit = |name: &str, text: &str| root_file(&format!("/etc/systemd/system/{name}"), "0644", text);
        let timer = "[Timer]\nOnCalendar=daily\nPersistent=true\n\n[Install]\nWantedBy=timers.target\n";
        let mut files = vec![
            root_file(RENEWAL_SCRIPT, "0755", include_str!("renew_certificates.sh")),
            unit(&format!("{RENEWAL_UNIT}.service"), &format!("[Service]\nType=oneshot\nExecStart={RENEWAL_SCRIPT}\n")),
            unit(&format!("{RENEWAL_UNIT}.timer"), timer),
        ];
        // Only Amazon's etcdadm has a flag for the suites, so upstream's leaves them to etcd's environment.
        if let Some(suites) = self.cipher_suites().filter(|_| self.installs_etcdadm()) {
            let setting = quote_for_systemd(&format!("ETCD_CIPHER_SUITES={suites}"));
            files.push(unit("etcd.service.d/cipher-suites.conf", &format!("[Service]\nEnvironment={setting}\n")));
        }
        files
    }

    fn proxy_variables(&self) -> Vec<(&'static str, String)> {
        let proxy = self.spec.proxy.clone().unwrap_or_default();
        let variables = [
            ("HTTP_PROXY", proxy.http_proxy),
            ("HTTPS_PROXY", proxy.https_proxy),
            ("NO_PROXY", proxy.no_proxy.map(|hosts| hosts.join(","))),
        ];
        variables
            .into_iter()
            .filter_map(|(name, value)| Some((name, value.filter(|value| !value.is_empty())?)))
            .collect()
    }

    fn containerd_files(&self, inputs: &Inputs<Vec<u8>>) -> Result<Vec<Value>, Problem> {
        let setting = |(name, value)| format!("Environment={}\n", quote_for_systemd(&format!("{name}={value}")));
        let settings: String = self.proxy_variables().into_iter().map(setting).collect();
        let unit = (!settings.is_empty()).then(|| format!("[Service]\n{settings}"));
        let mut files = Vec::from_iter(
            unit.map(|unit| root_file("/etc/systemd/system/containerd.service.d/http-proxy.conf", "0600", &unit)),
        );
        let Some(endpoint) = self.mirror() else { return Ok(files) };

        let authority = self.mirror_ca().map(|text| (format!("/etc/containerd/certs.d/{endpoint}/ca.crt"), text));
        files.extend(authority.as_ref().map(|(path, text)| root_file(path, "0644", text)));
        let login =
            mirror_login(inputs)?.map(|[username, password]| json!({"username": username, "password": password}));
        // containerd looks up TLS and login settings by the host alone, without the path.
        let host = endpoint.split('/').next().unwrap_or_default();
        let access = (authority.is_some() || login.is_some())
            .then(|| json!({host: {"tls": authority.map(|(path, _)| json!({"ca_file": path})), "auth": login}}));
        let registry =
            json!({"mirrors": {MIRRORED_REGISTRY: {"endpoint": [format!("https://{endpoint}")]}}, "configs": access});
        let addition = to_toml(&json!({"plugins": {"io.containerd.grpc.v1.cri": {"registry": registry}}}));
        let mut file =
            root_file("/etc/containerd/config_append.toml", "0600", &BASE64_STANDARD.encode(format!("\n{addition}")));
        // Base64 keeps Jinja from interpreting the password.
        file["encoding"] = json!(Encoding::Base64);
        files.push(file);
        Ok(files)
    }

    /// cloud-init runs these commands as one script, so the exported proxy variables apply to later downloads.
    fn commands(&self, member: &Member) -> Vec<String> {
        let (spec, variables) = (self.spec, self.proxy_variables());
        let with_unix_newlines = |scripts: &Option<Vec<String>>| {
            scripts.iter().flatten().map(|text| text.replace("\r\n", "\n")).collect::<Vec<_>>()
        };
        let export =
            |(name, value): &(&str, String)| format!("export {name}={0} {1}={0}", quote(value), name.to_lowercase());
        let mut commands: Vec<String> =
            variables.iter().map(export).chain(with_unix_newlines(&spec.pre_etcdadm_commands)).collect();
        if self.installs_etcdadm() {
            commands.extend(INSTALL.map(String::from));
        } else if !spec.etcdadm_builtin {
            commands.extend(with_unix_newlines(&spec.etcdadm_install_commands));
        }
        commands.push("systemctl stop kubelet || true".into());
        commands.extend(
            self.mirror().map(|_| "cat /etc/containerd/config_append.toml >>/etc/containerd/config.toml".into()),
        );
        commands.extend((self.mirror().is_some() || !variables.is_empty()).then(|| RESTART_CONTAINERD.into()));
        commands.push(format!("systemctl enable --now {RENEWAL_UNIT}.timer"));
        commands.push(self.etcdadm_command(member));
        commands.extend(with_unix_newlines(&spec.post_etcdadm_commands));
        commands
    }

    fn etcdadm_command(&self, member: &Member) -> String {
        let etcd = self.spec.cloud_init_config.clone().unwrap_or_default();
        // etcdadm's own default is etcd 3.4, which is past its end of life.
        let version = etcd.version.as_deref().filter(|version| !version.is_empty()).unwrap_or(OLDEST_ETCD);
        let flags = [
            ("version", Some(version.trim_start_matches('v'))),
            ("release-url", etcd.etcd_release_url.as_deref()),
            ("install-dir", etcd.install_dir.as_deref()),
            ("cipher-suites", self.cipher_suites().filter(|_| !self.installs_etcdadm())),
        ];
        let flags: String = flags
            .into_iter()
            .filter_map(|(flag, value)| Some(format!(" --{flag} {}", quote(value.filter(|value| !value.is_empty())?))))
            .collect();
        let Some(urls) = &member.join_url else { return format!("etcdadm init{flags} && {MARK_SUCCESS}") };
        // Upstream's etcdadm takes one URL. It fails while another new member is starting, and can safely run again.
        let urls = Vec::from_iter(urls.split(',').map(quote)).join(" ");
        format!(
            "for attempt in $(seq 20); do for url in {urls}; do etcdadm join \"$url\"{flags} && {MARK_SUCCESS} && break 2; \
             done; sleep 15; done"
        )
    }
}

/// A Secret's content is written as base64, so that neither Jinja nor YAML changes it.
fn spec_file(file: &BootFile, inputs: &Inputs<Vec<u8>>, field: &str) -> Result<Value, Problem> {
    let secret = file.content_from.as_ref().map(|from| from_secret(inputs, from, field)).transpose()?;
    let (content, encoding) = match (secret, file.encoding) {
        (None, encoding) => (file.content.clone().unwrap_or_default(), encoding),
        (Some(bytes), None) => (BASE64_STANDARD.encode(bytes.clone()), Some(Encoding::Base64)),
        (Some(bytes), Some(Encoding::Gzip)) => (BASE64_STANDARD.encode(bytes.clone()), Some(Encoding::GzipBase64)),
        // The file's encoding says that the Secret holds base64 already.
        (Some(bytes), encoding) => (trimmed_text(bytes), encoding),
    };
    let permissions = file.permissions.as_deref().or(secret.map(|_| "0600"));
    Ok(
        json!({"path": file.path, "owner": file.owner, "permissions": permissions, "encoding": encoding, "append": file.append, "content": content}),
    )
}

fn account(user: &User, inputs: &Inputs<Vec<u8>>, field: &str) -> Result<Value, Problem> {
    let hash = user.passwd_from.as_ref().map(|from| from_secret(inputs, from, field)).transpose()?;
    Ok(json!({
        "name": user.name,
        "gecos": user.gecos,
        "groups": user.groups,
        "shell": user.shell,
        "sudo": user.sudo,
        "homedir": user.home_dir,
        "primary_group": user.primary_group,
        // cloud-init's `inactive` is a number of days and doesn't lock the account, so expire the account.
        "expiredate": (user.inactive == Some(true)).then_some("1970-01-02"),
        "lock_passwd": user.lock_password,
        "passwd": hash.map(|bytes| trimmed_text(bytes)).or(user.passwd.clone()),
        "ssh_authorized_keys": user.ssh_authorized_keys.as_ref().filter(|keys| !keys.is_empty()),
    }))
}
