//! The warning that a CA nears its end.

use super::Plan;
use crate::render::credentials::{CaValidity, CredentialSummary};

impl Plan<'_> {
    /// The CA that is nearest its end, of those that nobody renews where it counts. With the warning to give from its time on.
    pub fn expiring_authority<'a>(&'a self, standing: &'a CredentialSummary) -> Option<(&'a CaValidity, String)> {
        let given = standing.user_provided.iter().filter_map(|name| Some((name, standing.authorities.get(name)?)));
        let given = given.map(|(name, term)| {
            (
                term,
                format!(
                    "The CA in Secret {name:?} ends at {}. Renew it with the same key, and give it to the nodes",
                    term.ends_at
                ),
            )
        });
        let copies = self
            .record
            .trust
            .node_authority
            .iter()
            .filter(|_| !standing.user_provided.contains(&self.record.ca_secret));
        let copies = copies.map(|term| {
            let command = self.rotate_command();
            (
                term,
                format!(
                    "The copies of the CA that nodes and clients hold end at {}. Run: {command} --only ca",
                    term.ends_at
                ),
            )
        });
        let imported = standing.imported.iter().filter_map(|name| {
            let (term, command) = (standing.authorities.get(name)?, self.rotate_command());
            Some((term, format!("The imported CA in Secret {name:?} ends at {}. Run: {command}", term.ends_at)))
        });
        given.chain(imported).chain(copies).min_by_key(|(term, _)| term.warn_at)
    }
}
