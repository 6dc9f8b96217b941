//! Works out where a control plane's API servers look for their data, and refuses changes that would hide that data.

use super::{Plan, record::wants_ephemeral};
use crate::{
    api::{
        matryoshka::{EtcdConnection, FallbackSpecs},
        problem::Problem,
    },
    lifecycle::Datastore,
};

const PREFIX_FLAG: &str = "etcd-prefix";
const CONNECTION_FLAGS: [&str; 6] =
    [PREFIX_FLAG, "etcd-servers", "etcd-servers-overrides", "etcd-cafile", "etcd-certfile", "etcd-keyfile"];

/// The parts of the data's location that a user's flags can change.
pub struct DataLocation {
    pub(super) prefix: String,
    /// `--etcd-servers` leads away from the control plane's own etcd.
    pub(super) bypasses_own_etcd: bool,
}

impl Plan<'_> {
    /// Returns the datastore that the spec asks for. It differs from the record's until the data has moved.
    pub fn wanted_datastore(&self) -> Datastore {
        Datastore::wanted_by(self.resource, Some(&self.record.datastore))
    }

    /// Whether the data is in an external etcd, and the spec asks for a managed or a shared one.
    pub fn is_leaving_external(&self) -> bool {
        self.record.datastore.is_external() && !self.wanted_datastore().is_external()
    }

    pub(super) fn check_leaving_external(&self) -> Result<(), Problem> {
        let flags = self.api_server_flags();
        match CONNECTION_FLAGS.into_iter().find(|flag| !flags.uses_default(flag)) {
            _ if !self.is_leaving_external() => Ok(()),
            _ if self.spec.import.is_some() => Err(Problem::invalid(
                "spec.import",
                "the old API servers would go on writing to the old etcd. Stop them, and remove this field before you \
                 change spec.etcd",
            )),
            // That etcd may hold an imported cluster's data, which an empty etcd with the same keys would hide.
            _ if !self.record.has_data => Err(Problem::invalid(
                "spec.etcd.external",
                "can't be removed until an API server has started on that etcd. Set it again, or purge the control plane",
            )),
            _ if wants_ephemeral(self.resource) => Err(Problem::invalid(
                "spec.etcd.managed.storage.ephemeral",
                "data can't move from an external etcd to ephemeral storage; set this field to false",
            )),
            Some(flag) => Err(Problem::invalid(
                "spec.apiServer.extraArgs",
                format!(
                    "--{flag} would also apply to the etcd that the data moves to. Restore a backup into a new control plane instead"
                ),
            )),
            None => Ok(()),
        }
    }

    /// Takes the external etcd that the data has yet to leave from the status. Fails if that has been lost, because the
    /// API servers would otherwise be rendered for an etcd that doesn't have the data.
    pub fn use_former_external(&mut self, specs: Option<&FallbackSpecs>) -> Result<(), Problem> {
        self.former_external = specs.and_then(|specs| serde_json::from_value(specs.external_etcd.clone()?).ok());
        if self.is_leaving_external() && self.former_external.is_none() {
            let advice = "is missing, but the data is still in that etcd. Set it again, and remove it once the control \
                          plane is ready";
            return Err(Problem::invalid("spec.etcd.external", advice));
        }
        Ok(())
    }

    /// Returns the external etcd that has the data, with the recorded prefix if neither the spec nor a flag gives one.
    pub(super) fn external_connection(&self) -> Option<EtcdConnection> {
        let former = self.former_external.clone().filter(|_| self.is_leaving_external());
        let mut external = self.spec.etcd.as_ref().and_then(|etcd| etcd.external.clone()).or(former)?;
        if let Datastore::External { prefix } = &self.record.datastore
            && prefix != Datastore::DEFAULT_PREFIX
            && self.api_server_flags().uses_default(PREFIX_FLAG)
        {
            external.prefix = Some(prefix.clone());
        }
        Some(external)
    }

    pub fn data_location(&self) -> DataLocation {
        let mut flags = self.api_server_flags();
        if let Datastore::External { prefix } = &self.record.datastore {
            flags.set(PREFIX_FLAG, prefix);
        }
        let prefix = flags.value(PREFIX_FLAG).unwrap_or(Datastore::DEFAULT_PREFIX);
        DataLocation {
            // The API server ignores slashes at either end.
            prefix: format!("/{}", prefix.trim_matches('/')),
            bypasses_own_etcd: self.record.datastore.is_managed() && flags.user_sets("etcd-servers"),
        }
    }

    /// Fails if the API servers would start on other data than they have at `earlier`, most likely on none at all.
    pub fn check_same_data(&self, earlier: &DataLocation) -> Result<(), Problem> {
        let wanted = self.data_location();
        let change = match (earlier.bypasses_own_etcd, wanted.bypasses_own_etcd) {
            _ if !self.record.has_data => return Ok(()),
            _ if wanted.prefix != earlier.prefix => {
                format!("changing --{PREFIX_FLAG} from {} to {}", earlier.prefix, wanted.prefix)
            }
            (false, true) => "adding --etcd-servers".into(),
            (true, false) => "removing --etcd-servers".into(),
            _ => return Ok(()),
        };
        let advice = format!("{change} would hide the cluster's data from its API servers; undo that change");
        Err(Problem::invalid("spec.apiServer.extraArgs", advice))
    }

    /// For a control plane that has had data but has lost its record. The default prefix of an external etcd depends on
    /// how the control plane was created, so only the user can say where the data is.
    pub fn check_prefix_is_given(&self) -> Result<(), Problem> {
        let Datastore::External { prefix } = &self.record.datastore else { return Ok(()) };
        let is_in_spec = self.spec.etcd.iter().flat_map(|etcd| &etcd.external).any(|etcd| etcd.prefix.is_some());
        if is_in_spec || self.spec.import.is_some() || !self.api_server_flags().uses_default(PREFIX_FLAG) {
            return Ok(());
        }
        let advice = format!(
            "ConfigMap {:?} recorded the prefix of the data, and is gone. Restore it, or set this field: to {} if the \
             control plane was imported or is from release 0.1, and otherwise to {prefix}",
            self.children.record,
            Datastore::DEFAULT_PREFIX
        );
        Err(Problem::invalid("spec.etcd.external.prefix", advice))
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::tests::{SETTINGS, resource},
        *,
    };
    use crate::{lifecycle::Record, testing::yaml};

    const EXTERNAL: &str = "etcd: {external: {servers: [e]}}";

    fn record_of(spec: &str) -> Record {
        Record { has_data: true, ..Plan::new(&resource(spec), None, &SETTINGS).unwrap().record }
    }

    #[test]
    fn only_a_new_control_plane_that_is_not_imported_gets_a_prefix_of_its_own() {
        let prefix = |spec: &str, record: Option<&Record>| {
            Plan::new(&resource(spec), record, &SETTINGS).unwrap().external_connection().unwrap().prefix
        };
        assert_eq!(prefix(EXTERNAL, None).unwrap(), "/control-planes/team/a");
        let network = "network: {serviceCIDRs: [10.112.0.0/16], podCIDRs: [10.245.0.0/16]}";
        let imported = record_of(&format!("{EXTERNAL}, {network}, import: {{secret: {{name: s}}}}"));
        assert_eq!(imported.datastore, Datastore::External { prefix: "/registry".into() });
        assert_eq!(prefix(EXTERNAL, Some(&imported)), None);
        let named = record_of("etcd: {external: {servers: [e], prefix: /mine}}");
        assert_eq!(prefix(EXTERNAL, Some(&named)).unwrap(), "/mine");
        assert_eq!(prefix(&format!("{EXTERNAL}, apiServer: {{extraArgs: [--etcd-prefix=/flag]}}"), None), None);
    }

    #[test]
    fn the_api_servers_stay_on_an_external_etcd_until_the_data_has_moved() {
        let (record, leaving) = (record_of(EXTERNAL), resource("etcd: {managed: {}}"));
        let mut plan = Plan::new(&leaving, Some(&record), &SETTINGS).unwrap();
        assert!(plan.use_former_external(None).is_err());
        plan.use_former_external(Some(&yaml("{lastValid: {}, externalEtcd: {servers: [e]}}"))).unwrap();
        assert_eq!(plan.external_connection().unwrap().prefix.unwrap(), "/control-planes/team/a");
        plan.record.datastore = Datastore::Managed;
        assert!(plan.external_connection().is_none());
    }

    #[test]
    fn a_move_out_of_an_external_etcd_is_refused_if_it_could_lose_data() {
        for (spec, field) in [
            ("import: {secret: {name: s}}", "spec.import: "),
            ("etcd: {managed: {storage: {ephemeral: true}}}", "spec.etcd.managed.storage.ephemeral: "),
            ("apiServer: {extraArgs: [--etcd-prefix=/old]}", "spec.apiServer.extraArgs: --etcd-prefix"),
            ("etcd: {external: {servers: [e], prefix: /other}}", "spec.etcd: can't change"),
        ] {
            let refusal = Plan::new(&resource(spec), Some(&record_of(EXTERNAL)), &SETTINGS).err().unwrap();
            assert!(refusal.message.starts_with(field), "{refusal}");
        }
        let never_started = Record { has_data: false, ..record_of(EXTERNAL) };
        let refusal = Plan::new(&resource("etcd: {managed: {}}"), Some(&never_started), &SETTINGS).err().unwrap();
        assert!(refusal.message.starts_with("spec.etcd.external: can't be removed"), "{refusal}");
    }

    #[test]
    fn a_flag_cannot_swap_the_data_for_other_data() {
        let flag = |flag: &str| format!("apiServer: {{extraArgs: ['{flag}']}}");
        for (store, before, after, refusal) in [
            ("etcd: {}", flag("--v=1"), flag("--etcd-prefix=/other"), Some("from /registry to /other")),
            ("etcd: {}", flag("--etcd_prefix=/other"), flag("--v=1"), Some("from /other to /registry")),
            ("etcd: {}", flag("--v=1"), flag("--etcd-prefix=registry/"), None),
            ("etcd: {}", flag("--v=1"), flag("--etcd-servers=https://e"), Some("adding --etcd-servers")),
            ("etcd: {}", flag("--etcd-servers=https://e"), flag("--v=1"), Some("removing --etcd-servers")),
            ("etcd: {}", flag("--etcd-servers=https://e"), flag("--etcd-servers=https://f"), None),
            (EXTERNAL, flag("--v=1"), flag("--etcd-servers=https://f"), None),
            (EXTERNAL, flag("--v=1"), "apiServer: {removeArgs: [etcd-prefix]}".into(), Some("team/a to /registry")),
        ] {
            let [before, after] = [before, after].map(|flags| format!("{store}, {flags}"));
            let check = |record: &Record| {
                let earlier = Plan::new(&resource(&before), Some(record), &SETTINGS).unwrap().data_location();
                Plan::new(&resource(&after), Some(record), &SETTINGS).unwrap().check_same_data(&earlier)
            };
            let record = record_of(&before);
            match (check(&record), refusal) {
                (Err(problem), Some(words)) => assert!(problem.message.contains(words), "{problem}"),
                (result, _) => assert!(result.is_ok() && refusal.is_none(), "{after}: {result:?}"),
            }
            assert_eq!(check(&Record { has_data: false, ..record }), Ok(()));
        }
    }
}
