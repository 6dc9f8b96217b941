//! Who may log in to a ControlPlane with the token of an identity provider.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Logins {
    /// One OpenID Connect provider, in short form.
    pub oidc: Option<Oidc>,
    /// More providers, in the format of `jwt` in Kubernetes' AuthenticationConfiguration.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 63))]
    pub jwt: Vec<JwtAuthenticator>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Oidc {
    /// The provider's `https` URL, exactly as its tokens have it in `iss`.
    #[serde(rename = "issuerURL")]
    #[schemars(pattern("^https://"))]
    pub issuer_url: String,
    /// The audience that a token must have.
    #[serde(rename = "clientID")]
    #[schemars(length(min = 1))]
    pub client_id: String,
    /// The provider's CAs, as PEM. Default: the CAs in the API server's image.
    pub certificate_authority: Option<String>,
    /// Default: `sub`.
    pub username_claim: Option<String>,
    /// Separates the provider's users from the cluster's own. May be empty. Default: `oidc:`.
    pub username_prefix: Option<String>,
    /// Default: `groups`.
    pub groups_claim: Option<String>,
    /// May be empty, which lets the provider grant `system:masters`. Default: `oidc:`.
    pub groups_prefix: Option<String>,
    /// Claims that a token must have, with these values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub required_claims: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JwtAuthenticator {
    /// The provider whose tokens are accepted.
    pub issuer: JwtIssuer,
    /// What a token must satisfy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claim_validation_rules: Vec<ClaimRule>,
    /// How a token becomes a user.
    pub claim_mappings: ClaimMappings,
    /// What that user must satisfy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub user_validation_rules: Vec<UserRule>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JwtIssuer {
    /// An `https` URL, exactly as the tokens have it in `iss`.
    #[schemars(pattern("^https://"))]
    pub url: String,
    /// Where the discovery document is. Default: `/.well-known/openid-configuration` under `url`.
    #[serde(rename = "discoveryURL")]
    pub discovery_url: Option<String>,
    /// The provider's CAs, as PEM. Default: the CAs in the API server's image.
    pub certificate_authority: Option<String>,
    /// A token must have one of these.
    pub audiences: Vec<String>,
    /// Always `MatchAny`, even if unset.
    pub audience_match_policy: Option<AudienceMatch>,
    /// From 1.34. `cluster` reaches the provider through the tunnel. Default: `controlplane`, which connects directly.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_selector_type: Option<EgressSelectorType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EgressSelectorType {
    Cluster,
    ControlPlane,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub enum AudienceMatch {
    MatchAny,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClaimRule {
    /// A claim that must have `requiredValue`.
    pub claim: Option<String>,
    /// The value that `claim` must have.
    pub required_value: Option<String>,
    /// Instead of `claim`, a CEL expression over `claims` that must be true.
    pub expression: Option<String>,
    /// What the API server logs if `expression` is false.
    pub message: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ClaimMappings {
    /// The user's name.
    pub username: PrefixedMapping,
    /// The user's groups.
    pub groups: Option<PrefixedMapping>,
    /// The user's ID.
    pub uid: Option<Mapping>,
    /// More attributes of the user.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extra: Vec<ExtraMapping>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Mapping {
    /// The claim to take.
    pub claim: Option<String>,
    /// Instead of `claim`, a CEL expression over `claims`.
    pub expression: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PrefixedMapping {
    #[serde(flatten)]
    pub source: Mapping,
    /// Required with `claim`, and may be empty.
    pub prefix: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ExtraMapping {
    /// In lower case, and under a domain of yours, as in `example.org/team`.
    pub key: String,
    /// CEL over `claims`.
    pub value_expression: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct UserRule {
    /// CEL over `user` that must be true.
    pub expression: String,
    /// What the API server logs if `expression` is false.
    pub message: Option<String>,
}
