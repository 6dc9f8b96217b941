//! The ClusterCredential kind: a read-only view of a Cluster's certificates. Its fields are at the top level and not in
//! a spec, so its CRD is built by hand.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceDefinitionNames, CustomResourceDefinitionSpec,
    CustomResourceDefinitionVersion, CustomResourceValidation, JSONSchemaProps, JSONSchemaPropsOrBool,
};
use kube::api::{ApiResource, GroupVersionKind, ObjectMeta};

use super::GROUP;

pub fn credential_resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1", "ClusterCredential"))
}

pub fn credential_crd() -> CustomResourceDefinition {
    const INLINED: &str = "Only with the chart's `hosts.inlineCredentials`.";
    const NEVER: &str = "Never set: the operator creates no long-lived credential of this kind.";
    let text = JSONSchemaProps { type_: Some("string".into()), ..Default::default() };
    let bytes = JSONSchemaProps { format: Some("byte".into()), ..text.clone() };
    let object = || JSONSchemaProps { type_: Some("object".into()), ..Default::default() };
    let map_of = |value: &JSONSchemaProps| JSONSchemaProps {
        additional_properties: Some(JSONSchemaPropsOrBool::Schema(value.clone().into())),
        ..object()
    };
    let fields = [
        ("tenantID", &text, "The Cluster's `tenantID`.", ""),
        ("clusterName", &text, "The Cluster's name.", ""),
        ("kubeconfigSecret", &text, "The Secret with the admin's kubeconfig.", ""),
        ("caCert", &bytes, "The cluster's CA.", ""),
        ("caKey", &bytes, "The key of `caCert`.", INLINED),
        ("etcdCACert", &bytes, "etcd's CA, unless etcd is external.", ""),
        ("etcdCAKey", &bytes, "The key of `etcdCACert`.", INLINED),
        ("etcdAPIClientCert", &bytes, "A client certificate for etcd.", ""),
        ("etcdAPIClientKey", &bytes, "The key of `etcdAPIClientCert`.", INLINED),
        ("clientCert", &bytes, "The admin's certificate.", ""),
        ("clientKey", &bytes, "The key of `clientCert`.", INLINED),
        ("certsBinaryData", &map_of(&bytes), "The certificates by kubeadm's paths, and their keys if inlined.", ""),
        ("extData", &map_of(&text), "The admin's kubeconfig, as `external-admin.conf`.", INLINED),
        ("kubeData", &map_of(&text), "The admin's kubeconfig, as `/etc/kubernetes/admin.conf`.", INLINED),
        ("manifestsData", &map_of(&text), "Always empty.", ""),
        ("token", &text, "A static admin token.", NEVER),
        ("bootstrapToken", &text, "A token for joining.", NEVER),
        ("certificateKey", &text, "The key for `kubeadm upload-certs`.", NEVER),
    ];
    let property = |(name, schema, meaning, caveat): (&str, &JSONSchemaProps, &str, &str)| {
        let description = Some(format!("{meaning} {caveat}").trim_end().into());
        (name.to_string(), JSONSchemaProps { description, ..schema.clone() })
    };
    let schema = JSONSchemaProps {
        description: Some("A read-only view of the certificates in a Cluster's Secrets.".into()),
        required: Some(vec!["clusterName".into()]),
        properties: Some(fields.map(property).into()),
        ..object()
    };
    let schema = Some(CustomResourceValidation { open_api_v3_schema: Some(schema) });
    let ApiResource { kind, plural, version: name, .. } = credential_resource();
    let metadata = ObjectMeta { name: Some(format!("{plural}.{GROUP}")), ..Default::default() };
    let spec = CustomResourceDefinitionSpec {
        group: GROUP.into(),
        scope: "Namespaced".into(),
        names: CustomResourceDefinitionNames {
            singular: Some(kind.to_lowercase()),
            kind,
            plural,
            ..Default::default()
        },
        versions: vec![CustomResourceDefinitionVersion {
            name,
            served: true,
            storage: true,
            schema,
            ..Default::default()
        }],
        ..Default::default()
    };
    CustomResourceDefinition { metadata, spec, status: None }
}
