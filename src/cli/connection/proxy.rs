//! Chooses the proxy for a server. Environment variables follow Go's rules, as they do in kubectl.

use std::net::IpAddr;

use anyhow::{Context, bail};
use http::Uri;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use url::Url;

#[derive(Clone)]
pub struct Proxy {
    /// The proxy's address. The scheme is `https` if the proxy needs TLS, and otherwise `http`.
    pub address: Uri,
    pub is_socks: bool,
    /// The user and the password.
    pub login: Option<(String, String)>,
}

impl Proxy {
    /// Errors never quote the URL, because it may contain a password.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let message = "must be a URL such as http://proxy.example:3128";
        let url =
            Url::parse(&if text.contains("://") { text.into() } else { format!("http://{text}") }).context(message)?;
        let (scheme, default_port, is_socks) = match url.scheme() {
            "http" => ("http", 80, false),
            "https" => ("https", 443, false),
            "socks5" | "socks5h" => ("http", 1080, true),
            other => bail!("the scheme {other} isn't supported; use http, https or socks5"),
        };
        let address = format!("{scheme}://{}:{}", url.host_str().context(message)?, url.port().unwrap_or(default_port));
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let has_login = !url.username().is_empty() || url.password().is_some();
        let login = has_login.then(|| (decode(url.username()), decode(url.password().unwrap_or_default())));
        Ok(Self { address: address.parse().context(message)?, is_socks, login })
    }

    pub fn from_environment(server: &Uri) -> anyhow::Result<Option<Self>> {
        Self::from_variables(server, super::variable)
    }

    fn from_variables(server: &Uri, read: impl Fn(&str) -> Option<String>) -> anyhow::Result<Option<Self>> {
        let either_case = |name: &str| read(name).or_else(|| read(&name.to_lowercase()));
        let (name, default_port) =
            if server.scheme_str() == Some("https") { ("HTTPS_PROXY", 443) } else { ("HTTP_PROXY", 80) };
        let host = server.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
        let port = server.port_u16().unwrap_or(default_port);
        let exceptions = either_case("NO_PROXY").unwrap_or_default();
        let is_direct = host == "localhost"
            || address(&host).is_some_and(|address| address.is_loopback())
            || exceptions.to_lowercase().split(',').any(|entry| matches(entry.trim(), &host, port));
        if is_direct {
            return Ok(None);
        }
        either_case(name).map(|url| Self::parse(&url).context(name)).transpose()
    }
}

fn address(text: &str) -> Option<IpAddr> {
    text.parse::<IpAddr>().ok().map(|address| address.to_canonical())
}

/// Whether one entry of `NO_PROXY` matches the server. An invalid entry matches nothing.
fn matches(entry: &str, host: &str, port: u16) -> bool {
    if entry == "*" {
        return true;
    } else if let Ok(range) = entry.parse::<IpNet>() {
        return address(host).is_some_and(|address| range.contains(&address));
    }
    let (name, wanted_port) = match entry.rsplit_once(':') {
        Some((name, port)) if address(entry).is_none() => (name.trim_matches(['[', ']']), port),
        _ => (entry, ""),
    };
    let name = if name.starts_with("*.") { &name[1..] } else { name };
    let is_host = match address(host) {
        Some(host_address) => address(name) == Some(host_address),
        None if name.starts_with('.') => host.ends_with(name),
        None => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
    };
    is_host && (wanted_port.is_empty() || wanted_port == port.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen_proxy(server: &str, variables: &[(&str, &str)]) -> Option<String> {
        let read =
            |name: &str| variables.iter().find(|variable| variable.0 == name).map(|variable| variable.1.to_string());
        Proxy::from_variables(&server.parse().unwrap(), read).unwrap().map(|proxy| proxy.address.to_string())
    }

    #[test]
    fn no_proxy_follows_the_rules_of_go() {
        for (server, direct, proxied) in [
            (
                "https://api.Shop.test",
                &["*", "a, *", "shop.test", ".shop.test", "*.shop.test", "API.shop.test:443", ",, test ,"][..],
                &["", "hop.test", ".api.shop.test", "*shop.test", "shop.test:6443", "0.0.0.0/0", ":443", "a test"][..],
            ),
            (
                "https://192.0.2.1:6443",
                &["192.0.2.1", "192.0.2.1:6443", "192.0.2.9/24", "::ffff:192.0.2.1", "bad/entry,192.0.2.1"],
                &["192.0.2.1:443", "192.0.3.0/24", ".2.1", "192.0.2.*", "::/0"],
            ),
            ("https://[fd00::1]:6443", &["fd00:0::1", "[fd00::1]:6443", "fd00::/8"], &["[fd00::1]:443", "fd00::2"]),
            ("https://localhost:6443", &[""], &[]),
            ("https://127.1.2.3", &[""], &[]),
            ("https://[::1]", &[""], &[]),
        ] {
            let is_direct = |list| chosen_proxy(server, &[("HTTPS_PROXY", "p"), ("no_proxy", list)]).is_none();
            direct.iter().for_each(|list| assert!(is_direct(list), "{server} {list}"));
            proxied.iter().for_each(|list| assert!(!is_direct(list), "{server} {list}"));
        }
    }

    #[test]
    fn the_servers_scheme_chooses_the_variable_and_upper_case_wins() {
        let variables = [("https_proxy", "a"), ("HTTPS_PROXY", "socks5://b"), ("http_proxy", "https://c")];
        assert_eq!(chosen_proxy("https://s", &variables).unwrap(), "http://b:1080/");
        assert_eq!(chosen_proxy("http://s", &variables).unwrap(), "https://c:443/");
        assert_eq!(chosen_proxy("https://s", &[("HTTP_PROXY", "a"), ("ALL_PROXY", "a")]), None);
    }

    #[test]
    fn a_login_is_decoded_and_never_quoted() {
        assert_eq!(Proxy::parse("me:p%40ss@[fd00::1]:3128").unwrap().login, Some(("me".into(), "p@ss".into())));
        for url in ["ftp://me:secret@p", "http://me:secret@p:port"] {
            assert!(!format!("{:#}", Proxy::parse(url).err().unwrap()).contains("secret"));
        }
    }
}
