//! An SSH session that runs scripts on a host as root. The host is untrusted, so time and output are limited.

use std::{
    net::{Shutdown, SocketAddr},
    sync::{Arc, OnceLock},
    time::Duration,
};

use russh::{
    ChannelMsg, Preferred,
    client::{self, Handle, KeyboardInteractiveAuthResponse as InteractiveResponse},
    keys::{Algorithm, HashAlg, PrivateKeyWithHashAlg, PublicKey, PublicKeyOrCertificate},
};
use tokio::{net::TcpStream, time::timeout};

use super::{Login, Script};
use crate::{
    api::problem::{Problem, Reason},
    util::errors::describe,
};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(20);
/// Added to a script's own timeout, which the host enforces.
const GRACE_PERIOD: Duration = Duration::from_secs(30);
/// Only the end of the output is kept, because that is where the error is.
const MAX_OUTPUT_BYTES: usize = 4096;
const MAX_MESSAGE_BYTES: usize = 700;

pub struct Session {
    handle: Handle<HostKeyCheck>,
    /// The key that the host presented, in the format of a `.pub` file.
    pub host_key: String,
    /// The prefixes for a command and for its input that make it run as root.
    sudo: (&'static str, String),
    password: Option<String>,
    _socket: SocketGuard,
}

#[derive(Debug, PartialEq)]
pub enum ScriptOutcome {
    Done,
    /// The script must be run again with a bootstrap token.
    NeedsToken,
}

/// Closes the connection on drop. Otherwise a stalling host could keep russh's background task alive.
struct SocketGuard(socket2::Socket);

impl Drop for SocketGuard {
    fn drop(&mut self) {
        self.0.shutdown(Shutdown::Both).ok();
    }
}

struct HostKeyCheck {
    trusted: Vec<PublicKey>,
    presented: Arc<OnceLock<PublicKey>>,
}

impl client::Handler for HostKeyCheck {
    type Error = russh::Error;

    async fn check_server_key(&mut self, key: &PublicKeyOrCertificate) -> Result<bool, Self::Error> {
        let key = self.presented.get_or_init(|| key.public_key());
        // No key is trusted before the first connection, so that one accepts any key, which is then pinned.
        Ok(self.trusted.is_empty() || self.trusted.iter().any(|trusted| trusted.key_data() == key.key_data()))
    }
}

fn unreachable(login: &Login, why: impl std::fmt::Display) -> Problem {
    Problem::new(Reason::HostUnreachable, format!("port {} of {}: {why}", login.address.port, login.address.host))
}

impl Session {
    /// Returns the host's addresses. Check them, and pass them to [`Self::open`], so that a second answer from DNS can't
    /// bypass the check.
    pub async fn resolve(login: &Login) -> Result<Vec<SocketAddr>, Problem> {
        let lookup = tokio::net::lookup_host((login.address.host.to_string(), login.address.port));
        let resolved = timeout(LOGIN_TIMEOUT, lookup).await.map_err(|_| unreachable(login, "DNS didn't answer"))?;
        Ok(resolved.map_err(|error| unreachable(login, describe(&error)))?.collect())
    }

    pub async fn open(login: &Login, addresses: &[SocketAddr]) -> Result<Self, Problem> {
        let opening = timeout(LOGIN_TIMEOUT, Self::log_in(login, addresses)).await;
        opening.unwrap_or_else(|_| Err(unreachable(login, "no answer in 20 s")))
    }

    async fn log_in(login: &Login, addresses: &[SocketAddr]) -> Result<Self, Problem> {
        let failed = |error: &dyn std::error::Error| unreachable(login, describe(error));
        let owned_login = login.clone();
        let key = tokio::task::spawn_blocking(move || owned_login.key()).await.map_err(|error| failed(&error))??;
        let stream = TcpStream::connect(addresses).await.map_err(|error| failed(&error))?;
        stream.set_nodelay(true).ok();
        let socket = SocketGuard(socket2::SockRef::from(&stream).try_clone().map_err(|error| failed(&error))?);

        let presented = Arc::<OnceLock<PublicKey>>::default();
        let check = HostKeyCheck { trusted: login.host_keys.clone(), presented: presented.clone() };
        let mut handle = match (client::connect_stream(config(login), stream, check).await, presented.get()) {
            (Err(russh::Error::UnknownKey), Some(key)) => return Err(changed_key(key)),
            (handle, _) => handle.map_err(|error| failed(&error))?,
        };
        if !authenticate(&mut handle, login, key).await.map_err(|error| failed(&error))? {
            let message = format!("the host refused the key or password of user {:?}", login.user);
            return Err(Problem::new(Reason::LoginRefused, message));
        }
        let host_key = presented.get().and_then(|key| key.to_openssh().ok()).unwrap_or_default();
        let password = login.password.clone();
        Self { handle, host_key, sudo: ("", String::new()), password, _socket: socket }.become_root(login).await
    }

    /// Finds out how to become root. The password is sent only if sudo needs it, because bash would otherwise read
    /// the password as the first command of a script.
    async fn become_root(mut self, login: &Login) -> Result<Self, Problem> {
        let with_password = self.password.as_ref().map(|password| ("sudo -k -S -p '' ", format!("{password}\n")));
        let mut error_output = String::new();
        for (prefix, input) in [("", String::new()), ("sudo -k -n ", String::new())].into_iter().chain(with_password) {
            let answer = self.execute(&format!("{prefix}sh -c 'test $(id -u) = 0'"), input.clone()).await;
            let (code, output) = answer.map_err(|error| unreachable(login, error))?;
            if code == Some(0) {
                self.sudo = (prefix, input);
                return Ok(self);
            }
            error_output = self.excerpt(&output, &[]);
        }
        let message = format!(
            "user {:?} is not root, and can't use sudo: {error_output}. Give the user sudo rights, or log in as root",
            login.user
        );
        Err(Problem::new(Reason::LoginRefused, message))
    }

    /// Sends the script on standard input, so that it appears in neither the host's process list nor sudo's log.
    pub async fn run(&self, script: &Script) -> Result<ScriptOutcome, Problem> {
        let seconds = script.timeout.as_secs();
        let (prefix, first_line) = &self.sudo;
        let command = format!("{prefix}timeout -k 10 {seconds} bash -s");
        let answer =
            timeout(script.timeout + GRACE_PERIOD, self.execute(&command, format!("{first_line}{}", script.text())));
        let lost = |why: &str| Problem::new(Reason::HostUnreachable, format!("the connection was lost: {why}"));
        let (code, output) = answer.await.map_err(|_| lost("no answer"))?.map_err(|error| lost(&describe(&error)))?;
        let failure = match code {
            Some(0) => return Ok(ScriptOutcome::Done),
            Some(Script::NEEDS_TOKEN) if script.takes_token() => return Ok(ScriptOutcome::NeedsToken),
            // `timeout` exits with 124, or with 137 if it had to kill the script.
            Some(124 | 137) => format!("the script timed out after {seconds} s"),
            Some(code) => format!("exit code {code}"),
            None => return Err(lost("the script returned no exit code")),
        };
        Err(Problem::new(Reason::StepFailed, format!("{failure}: {}", self.excerpt(&output, &script.secrets))))
    }

    /// Returns the command's exit status, if it sent one, and its output.
    async fn execute(&self, command: &str, input: String) -> Result<(Option<u32>, Vec<u8>), russh::Error> {
        let (mut reader, writer) = self.handle.channel_open_session().await?.split();
        writer.exec(false, command).await?;
        let send = async {
            // A command may exit without reading its input. Its exit code is then more useful than the write error.
            if writer.data(input.as_bytes()).await.is_ok() {
                writer.eof().await.ok();
            }
            std::future::pending().await
        };
        let receive = async {
            let (mut code, mut output) = (None, Vec::new());
            while let Some(message) = reader.wait().await {
                match message {
                    ChannelMsg::Data { data } | ChannelMsg::ExtendedData { data, .. } => {
                        output.extend_from_slice(&data);
                        output.drain(..output.len().saturating_sub(MAX_OUTPUT_BYTES));
                    }
                    ChannelMsg::ExitStatus { exit_status } => code = Some(exit_status),
                    _ => {}
                }
            }
            Ok((code, output))
        };
        tokio::select! { answer = receive => answer, never = send => never }
    }

    /// Returns the end of the output on one line, with secrets redacted.
    fn excerpt(&self, output: &[u8], secrets: &[String]) -> String {
        let text = String::from_utf8_lossy(output).into_owned();
        let text = secrets.iter().chain(&self.password).fold(text, |text, secret| text.replace(secret, "[hidden]"));
        let words: Vec<&str> =
            text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty()).collect();
        let text = words.join(" ");
        match text.len().checked_sub(MAX_MESSAGE_BYTES) {
            Some(start) => format!("…{}", &text[text.ceil_char_boundary(start)..]),
            None if text.is_empty() => "no output".into(),
            None => text,
        }
    }
}

fn config(login: &Login) -> Arc<client::Config> {
    let is_pinned = |algorithm: &Algorithm| {
        let is_rsa = matches!(algorithm, Algorithm::Rsa { .. });
        login.host_keys.iter().any(|key| key.algorithm() == *algorithm || (is_rsa && key.algorithm().is_rsa()))
    };
    // A host has keys of several types and presents the first type that the client lists, so the types of the trusted
    // keys go first. RSA without a named hash means SHA-1, which isn't offered.
    let mut types = Preferred::default().key.into_owned();
    types.retain(|algorithm| *algorithm != Algorithm::Rsa { hash: None });
    types.sort_by_key(|algorithm| !is_pinned(algorithm));
    let mut config = client::Config::default();
    config.preferred.key = types.into();
    config.keepalive_interval = Some(Duration::from_secs(15));
    config.window_size = 64 << 10;
    config.into()
}

fn changed_key(key: &PublicKey) -> Problem {
    let message = format!(
        "the host presented the {} key {}, which is not the pinned one, so the operator didn't log in. \
         If the host really has a new key, put the key in hostKeys",
        key.algorithm(),
        key.fingerprint(HashAlg::Sha256)
    );
    Problem::new(Reason::HostKeyChanged, message)
}

async fn authenticate(
    handle: &mut Handle<HostKeyCheck>,
    login: &Login,
    key: Option<russh::keys::PrivateKey>,
) -> Result<bool, russh::Error> {
    if let Some(key) = key {
        let hash = handle.best_supported_rsa_hash().await?.flatten().or(Some(HashAlg::Sha256));
        if handle.authenticate_publickey(&login.user, PrivateKeyWithHashAlg::new(key.into(), hash)).await?.success() {
            return Ok(true);
        }
    }
    let Some(password) = &login.password else { return Ok(false) };
    if handle.authenticate_password(&login.user, password).await?.success() {
        return Ok(true);
    }
    // Some hosts accept only keyboard-interactive logins. PAM prompts once, and then sends an empty round.
    let mut response = handle.authenticate_keyboard_interactive_start(&login.user, None).await?;
    for _ in 0..2 {
        let InteractiveResponse::InfoRequest { prompts, .. } = &response else { break };
        response =
            handle.authenticate_keyboard_interactive_respond(vec![password.clone(); prompts.len().min(1)]).await?;
    }
    Ok(matches!(response, InteractiveResponse::Success))
}
