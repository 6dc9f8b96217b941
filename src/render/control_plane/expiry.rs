//! Warns of a CA that is about to expire.

use super::Plan;
use crate::{lifecycle::rotation::CaValidity, render::credentials::CredentialSummary};

impl Plan<'_> {
    /// Of the CA certificates that the operator can't renew, returns the one to warn of first, with the warning.
    pub fn expiring_authority<'a>(&'a self, credentials: &'a CredentialSummary) -> Option<(&'a CaValidity, String)> {
        let rotate_command = self.rotate_command();
        let in_secrets = credentials.authorities.iter().filter_map(|(name, ca)| {
            let advice = match (credentials.user_provided.contains(name), credentials.imported.contains(name)) {
                (true, _) => "Renew it with the same key, and copy the new certificate to the nodes".into(),
                (_, true) => format!("It was imported, so only a rotation replaces it. Run: {rotate_command}"),
                _ => return None,
            };
            Some((ca, format!("The CA in Secret {name:?} expires at {}. {advice}", ca.ends_at)))
        });
        // The operator renews its own CA, but the copies on the nodes keep their old expiry until a rotation.
        let is_managed = !credentials.user_provided.contains(&self.record.cluster.ca_secret);
        let node_authority = if is_managed { self.record.trust.node_authority.as_ref() } else { None };
        let on_nodes = node_authority.map(|ca| {
            (
                ca,
                format!(
                    "The copies of the CA that nodes and clients hold expire at {}. Run: {rotate_command} --only ca",
                    ca.ends_at
                ),
            )
        });
        in_secrets.chain(on_nodes).min_by_key(|(ca, _)| ca.warn_at)
    }
}
