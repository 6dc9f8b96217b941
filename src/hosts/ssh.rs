//! A connection to a host, which runs scripts there as root. We trust the host with neither our time nor our memory.

use std::{
    net::{Shutdown, SocketAddr},
    sync::{Arc, OnceLock},
    time::Duration,
};

use russh::{
    ChannelMsg, Preferred,
    client::{self, Handle, KeyboardInteractiveAuthResponse as Dialogue},
    keys::{Algorithm, HashAlg, PrivateKeyWithHashAlg, PublicKey, PublicKeyOrCertificate},
};
use tokio::{net::TcpStream, time::timeout};

use super::{Login, Reach, Script};
use crate::{
    api::problem::{Problem, Reason},
    util::errors::describe,
};

const LOGIN_DEADLINE: Duration = Duration::from_secs(20);
/// On top of a script's own deadline, which the host enforces.
const GRACE: Duration = Duration::from_secs(30);
/// The end of the output says what went wrong.
const KEPT_OUTPUT: usize = 4096;
const QUOTED_OUTPUT: usize = 700;

pub struct Session {
    handle: Handle<KeyCheck>,
    /// As in a `.pub` file.
    pub host_key: String,
    /// What goes before a command, and before its input, to run it as root.
    elevation: (&'static str, String),
    password: Option<String>,
    _socket: Socket,
}

#[derive(Debug, PartialEq)]
pub enum Ending {
    Done,
    /// The script wants to be run again with a token.
    NeedsToken,
}

/// The library's own task holds the connection, and a host could keep that waiting.
struct Socket(socket2::Socket);

impl Drop for Socket {
    fn drop(&mut self) {
        self.0.shutdown(Shutdown::Both).ok();
    }
}

struct KeyCheck {
    trusted: Vec<PublicKey>,
    presented: Arc<OnceLock<PublicKey>>,
}

impl client::Handler for KeyCheck {
    type Error = russh::Error;

    async fn check_server_key(&mut self, key: &PublicKeyOrCertificate) -> Result<bool, Self::Error> {
        let key = self.presented.get_or_init(|| key.public_key());
        Ok(self.trusted.is_empty() || self.trusted.iter().any(|each| each.key_data() == key.key_data()))
    }
}

fn unreachable(login: &Login, why: impl std::fmt::Display) -> Problem {
    Problem::new(Reason::HostUnreachable, format!("port {} of {}: {why}", login.address.port, login.address.host))
}

impl Session {
    pub async fn open(login: &Login, reach: &Reach) -> Result<Self, Problem> {
        let opening = timeout(LOGIN_DEADLINE, Self::log_in(login, reach)).await;
        opening.unwrap_or_else(|_| Err(unreachable(login, "no answer in 20 s")))
    }

    async fn log_in(login: &Login, reach: &Reach) -> Result<Self, Problem> {
        let lost = |error: &dyn std::error::Error| unreachable(login, describe(error));
        let owned = login.clone();
        let key = tokio::task::spawn_blocking(move || owned.key()).await.map_err(|error| lost(&error))??;
        // The addresses that were checked are the ones that are dialled, whatever DNS says later.
        let found = tokio::net::lookup_host((login.address.host.to_string(), login.address.port)).await;
        let addresses: Vec<SocketAddr> = found.map_err(|error| lost(&error))?.collect();
        addresses.iter().try_for_each(|address| reach.check(address.ip()))?;
        let stream = TcpStream::connect(&addresses[..]).await.map_err(|error| lost(&error))?;
        stream.set_nodelay(true).ok();
        let socket = Socket(socket2::SockRef::from(&stream).try_clone().map_err(|error| lost(&error))?);

        let presented = Arc::<OnceLock<PublicKey>>::default();
        let check = KeyCheck { trusted: login.host_keys.clone(), presented: presented.clone() };
        let mut handle = match (client::connect_stream(config(login), stream, check).await, presented.get()) {
            (Err(russh::Error::UnknownKey), Some(key)) => return Err(changed_key(key)),
            (handle, _) => handle.map_err(|error| lost(&error))?,
        };
        if !authenticate(&mut handle, login, key).await.map_err(|error| lost(&error))? {
            let message = format!("the host refused the key or password of user {:?}", login.user);
            return Err(Problem::new(Reason::LoginRefused, message));
        }
        let host_key = presented.get().and_then(|key| key.to_openssh().ok()).unwrap_or_default();
        let password = login.password.clone();
        Self { handle, host_key, elevation: ("", String::new()), password, _socket: socket }.elevate(login).await
    }

    /// The password is sent only to a sudo that asks for one, or the shell would read it as a command.
    async fn elevate(mut self, login: &Login) -> Result<Self, Problem> {
        let with_password = self.password.as_ref().map(|password| ("sudo -k -S -p '' ", format!("{password}\n")));
        let mut said = String::new();
        for (prefix, input) in [("", String::new()), ("sudo -k -n ", String::new())].into_iter().chain(with_password) {
            let answer = self.execute(&format!("{prefix}sh -c 'test $(id -u) = 0'"), input.clone()).await;
            let (code, output) = answer.map_err(|error| unreachable(login, error))?;
            if code == Some(0) {
                self.elevation = (prefix, input);
                return Ok(self);
            }
            said = self.quote(&output, &[]);
        }
        let message = format!("user {:?} is not root, and can't use sudo: {said}", login.user);
        Err(Problem::new(Reason::LoginRefused, message))
    }

    /// The script goes in on standard input, so nothing of it shows in the host's process list or sudo's log.
    pub async fn run(&self, script: &Script) -> Result<Ending, Problem> {
        let (seconds, (prefix, first_line)) = (script.deadline.as_secs(), &self.elevation);
        let command = format!("{prefix}timeout -k 10 {seconds} bash -s");
        let answer = timeout(script.deadline + GRACE, self.execute(&command, format!("{first_line}{}", script.text())));
        let lost = |why: &str| Problem::new(Reason::HostUnreachable, format!("the connection was lost: {why}"));
        let (code, output) = answer.await.map_err(|_| lost("no answer"))?.map_err(|error| lost(&describe(&error)))?;
        let ending = match code {
            Some(0) => return Ok(Ending::Done),
            Some(Script::NEEDS_TOKEN) if script.takes_token() => return Ok(Ending::NeedsToken),
            Some(124 | 137) => format!("it didn't end within {seconds} s"),
            Some(code) => format!("exit code {code}"),
            None => return Err(lost("the step has no result")),
        };
        Err(Problem::new(Reason::StepFailed, format!("{ending}: {}", self.quote(&output, &script.secrets))))
    }

    async fn execute(&self, command: &str, input: String) -> Result<(Option<u32>, Vec<u8>), russh::Error> {
        let (mut reader, writer) = self.handle.channel_open_session().await?.split();
        writer.exec(false, command).await?;
        let send = async {
            // A command may end without reading, and its exit code then says more than this error.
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
                        output.drain(..output.len().saturating_sub(KEPT_OUTPUT));
                    }
                    ChannelMsg::ExitStatus { exit_status } => code = Some(exit_status),
                    _ => {}
                }
            }
            Ok((code, output))
        };
        tokio::select! { answer = receive => answer, never = send => never }
    }

    /// The end of the output, on one line and with no secret.
    fn quote(&self, output: &[u8], secrets: &[String]) -> String {
        let text = String::from_utf8_lossy(output).into_owned();
        let text = secrets.iter().chain(&self.password).fold(text, |text, secret| text.replace(secret, "[hidden]"));
        let words: Vec<&str> =
            text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty()).collect();
        let text = words.join(" ");
        match text.len().checked_sub(QUOTED_OUTPUT) {
            Some(start) => format!("…{}", &text[text.ceil_char_boundary(start)..]),
            None if text.is_empty() => "it printed nothing".into(),
            None => text,
        }
    }
}

fn config(login: &Login) -> Arc<client::Config> {
    let is_pinned = |algorithm: &Algorithm| {
        let is_rsa = matches!(algorithm, Algorithm::Rsa { .. });
        login.host_keys.iter().any(|key| key.algorithm() == *algorithm || (is_rsa && key.algorithm().is_rsa()))
    };
    // A host has keys of several types, and presents the first that we ask for.
    let mut types = Preferred::default().key.into_owned();
    types.retain(|algorithm| *algorithm != Algorithm::Rsa { hash: None });
    types.sort_by_key(|algorithm| !is_pinned(algorithm));
    let mut config = client::Config::default();
    config.preferred.key = types.into();
    (config.keepalive_interval, config.window_size) = (Some(Duration::from_secs(15)), 64 << 10);
    config.into()
}

fn changed_key(key: &PublicKey) -> Problem {
    let message = format!(
        "the host presented the {} key {}, which is not the pinned one, so nothing was sent to it. \
         If the host really has a new key, put that in hostKeys",
        key.algorithm(),
        key.fingerprint(HashAlg::Sha256)
    );
    Problem::new(Reason::HostKeyChanged, message)
}

async fn authenticate(
    handle: &mut Handle<KeyCheck>,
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
    // Some hosts take a password only this way. PAM asks for it, and then sends a round with no question.
    let mut dialogue = handle.authenticate_keyboard_interactive_start(&login.user, None).await?;
    for _ in 0..2 {
        let Dialogue::InfoRequest { prompts, .. } = &dialogue else { break };
        dialogue =
            handle.authenticate_keyboard_interactive_respond(vec![password.clone(); prompts.len().min(1)]).await?;
    }
    Ok(matches!(dialogue, Dialogue::Success))
}
