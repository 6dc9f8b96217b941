//! The flags of kube-controller-manager.

use super::{Component, Overlays, Process, probes::Health};
use crate::api::{
    matryoshka::{ComponentSpec, ControllerCredentials, KubeControllerManager, SigningSecret},
    problem::Problem,
};

impl Component for KubeControllerManager {
    const BINARY: &str = "kube-controller-manager";

    fn common(&self) -> &ComponentSpec {
        &self.spec.component
    }

    fn overlays(&self) -> Overlays {
        Overlays::new(&self.spec.overlay, |spec| (spec.pod, spec.controller_manager_container))
    }

    fn configure(&self, process: &mut Process) -> Result<Health, Problem> {
        let spec = &self.spec;
        let kubeconfig = ("spec.generic.kubeconfigSecret", &spec.generic.kubeconfig_secret);
        process.configure_api_client(kubeconfig, &spec.authentication, &spec.authorization)?;
        process.serving_certificate(&spec.secure_serving)?;
        process.flags.set_list("controllers", "spec.generic.controllers", &spec.generic.controllers)?;
        // The user's --controllers flag replaces the spec's list, and may have dropped its `*` by mistake.
        if !process.flags.items("controllers").contains(&"*")
            && spec.generic.controllers.iter().any(|name| name == "*")
            && process.flags.uses_default("controllers")
        {
            let advice = "add * to run the default controllers too, or, if you want only yours, add the entry \
                          `controllers` to spec.removeArgs";
            process
                .ignored
                .push(format!("spec.extraArgs: --controllers has no *, so only named controllers run; {advice}"));
        }
        process.flags.set_field("cluster-name", "spec.shared.clusterName", &spec.shared.cluster_name);
        let uses_accounts = spec.shared.controller_credentials == ControllerCredentials::ServiceAccount;
        process.flags.set_field("use-service-account-credentials", "spec.shared.controllerCredentials", uses_accounts);

        if let Some(accounts) = &spec.service_account_controller {
            process.selected_secret(
                "spec.serviceAccountController.privateKeySecret",
                "service-account-private-key",
                &accounts.private_key_secret,
                ("service-account-private-key-file", "tls.key"),
            )?;
            process.selected_secret(
                "spec.serviceAccountController.rootCertificateSecret",
                "service-account-root-ca",
                &accounts.root_certificate_secret,
                ("root-ca-file", "tls.crt"),
            )?;
        }
        if let Some(secret) =
            spec.csr_signing_controller.as_ref().and_then(|signer| signer.cluster_signing_secret.as_ref())
        {
            signer(process, secret)?;
        }
        Ok(Health::of_client(&process.flags, 10257, "/healthz", "/healthz"))
    }
}

fn signer(process: &mut Process, secret: &SigningSecret) -> Result<(), Problem> {
    let certificate = secret.certificate_key.as_deref().unwrap_or("ca.crt");
    let flags = [("cluster-signing-cert-file", certificate), ("cluster-signing-key-file", "tls.key")];
    process.secret("spec.csrSigningController.clusterSigningSecret", "cluster-signing", &secret.name, &flags)
}
