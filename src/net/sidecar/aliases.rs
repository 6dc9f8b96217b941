//! Gives each client a loopback address of its own, from which the sidecar dials the API server. The audit log shows
//! that alias, and the sidecar's log says whose it is. Passing on the real address would need `CAP_NET_ADMIN`.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr},
};

use parking_lot::Mutex;

/// Past this, all clients get new aliases, so that the table's memory is limited.
const MAX_CLIENTS: usize = 50_000;
/// The aliases are 127.128.0.0 to 127.254.255.255, which leaves out 127.0.0.1 and the broadcast address.
const FIRST: u32 = Ipv4Addr::new(127, 128, 0, 0).to_bits();
const COUNT: u32 = 127 << 16;

pub struct Aliases(Mutex<Table>);

struct Table {
    aliases: HashMap<IpAddr, Ipv4Addr>,
    last: u32,
}

impl Aliases {
    /// Each sidecar starts at a random alias, so that those of two API servers are unlikely to overlap.
    pub fn new() -> Self {
        let last = crate::pki::random().map_or(0, u32::from_be_bytes) % COUNT;
        Self(Mutex::new(Table { aliases: HashMap::new(), last }))
    }

    pub fn of(&self, client: IpAddr) -> Ipv4Addr {
        let (client, Table { aliases, last }) = (client.to_canonical(), &mut *self.0.lock());
        if aliases.len() >= MAX_CLIENTS {
            aliases.clear();
        }
        *aliases.entry(client).or_insert_with(|| {
            *last = (*last + 1) % COUNT;
            let alias = Ipv4Addr::from_bits(FIRST + *last);
            tracing::info!(%client, %alias, "the audit log shows this client under the alias");
            alias
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_clients_get_the_same_alias_even_after_the_table_was_full() {
        let aliases = Aliases::new();
        let clients = || (0..2 * MAX_CLIENTS as u32).map(|number| IpAddr::V4(Ipv4Addr::from_bits(number << 12)));
        let given: HashSet<Ipv4Addr> = clients().map(|client| aliases.of(client)).collect();
        assert_eq!(given.len(), 2 * MAX_CLIENTS);
        assert!(given.iter().all(Ipv4Addr::is_loopback));
        let [plain, mapped] = ["10.1.2.3", "::ffff:10.1.2.3"].map(|text| aliases.of(text.parse().unwrap()));
        assert_eq!(plain, mapped);
    }
}
