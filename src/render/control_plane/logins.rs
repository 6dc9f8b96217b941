//! `spec.authentication`, checked by the rules with which an API server would refuse to start. CEL is left to that.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Plan;
use crate::{
    api::{
        matryoshka::{AudienceMatch, EgressSelectorType, JwtAuthenticator, Mapping, Oidc, PrefixedMapping},
        names,
        problem::Problem,
    },
    pki,
    render::{component, typed},
    util::encoding::without_nulls,
};

/// A field, from its authenticator on, and the cure.
type Fault = (String, &'static str);

/// The URLs that no further authenticator may have.
struct Taken {
    issuers: BTreeSet<String>,
    discovery: BTreeSet<String>,
}

fn require(holds: bool, field: impl Into<String>, cure: &'static str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err((field.into(), cure)) }
}

fn given(text: &Option<String>) -> bool {
    text.as_ref().is_some_and(|text| !text.is_empty())
}

fn are_distinct<'a>(texts: impl IntoIterator<Item = &'a String>) -> bool {
    let mut seen = BTreeSet::new();
    texts.into_iter().all(|text| !text.is_empty() && seen.insert(text))
}

impl Plan<'_> {
    /// For `jwt` in the API server's file.
    pub(super) fn authenticators(&self) -> Result<Vec<Value>, Problem> {
        let Some(spec) = &self.spec.authentication else { return Ok(Vec::new()) };
        let short = spec.oidc.iter().map(|oidc| (None, in_full(oidc)));
        let all = short.chain(spec.jwt.iter().cloned().enumerate().map(|(index, it)| (Some(index), it)));
        let mut taken = Taken { issuers: self.accepted_issuers().into_iter().collect(), discovery: BTreeSet::new() };
        let (flags, mut files) = (self.api_server_flags(), Vec::new());
        for (index, mut each) in all {
            check(&each, &mut taken).map_err(|(field, cure)| match index {
                Some(index) => Problem::invalid(format!("spec.authentication.jwt[{index}].{field}"), cure),
                None => Problem::invalid(format!("spec.authentication.oidc.{}", in_short(&field)), cure),
            })?;
            if let Some(index) = index.filter(|_| each.issuer.egress_selector_type.is_some()) {
                component::check_issuer_support(
                    &flags,
                    &self.version,
                    format!("spec.authentication.jwt[{index}].issuer"),
                )?;
            }
            each.issuer.audience_match_policy = Some(AudienceMatch::MatchAny);
            files.push(without_nulls(json!(each)));
        }
        if !files.is_empty() && flags.user_sets_any(|name| name == "authentication-config" || name.starts_with("oidc-"))
        {
            let cure = "can't go with --oidc-* or --authentication-config in spec.apiServer.extraArgs; remove one";
            return Err(Problem::invalid("spec.authentication", cure));
        }
        Ok(files)
    }

    pub(super) fn provider_urls(&self) -> impl Iterator<Item = &String> {
        let all = self.spec.authentication.iter();
        all.flat_map(|spec| spec.oidc.iter().map(|it| &it.issuer_url).chain(spec.jwt.iter().map(|it| &it.issuer.url)))
    }

    /// Whether the agents are asked to dial a provider, which may have the name of one of the tenant's Services.
    pub(super) fn has_provider_in_cluster(&self) -> bool {
        let mut issuers = self.spec.authentication.iter().flat_map(|spec| &spec.jwt).map(|it| &it.issuer);
        self.has_tunnel() && issuers.any(|issuer| issuer.egress_selector_type == Some(EgressSelectorType::Cluster))
    }
}

fn in_full(oidc: &Oidc) -> JwtAuthenticator {
    let mapping = |claim: &Option<String>, usual, prefix: &Option<String>| json!({"claim": claim.as_deref().unwrap_or(usual), "prefix": prefix.as_deref().unwrap_or("oidc:")});
    let rule = |(claim, value)| json!({"claim": claim, "requiredValue": value});
    typed(json!({
        "issuer": {"url": oidc.issuer_url, "audiences": [oidc.client_id], "certificateAuthority": oidc.certificate_authority},
        "claimValidationRules": oidc.required_claims.iter().map(rule).collect::<Value>(),
        "claimMappings": {
            "username": mapping(&oidc.username_claim, "sub", &oidc.username_prefix),
            "groups": mapping(&oidc.groups_claim, "groups", &oidc.groups_prefix),
        },
    }))
}

fn in_short(field: &str) -> &'static str {
    match field {
        "issuer.url" => "issuerURL",
        "issuer.audiences" => "clientID",
        "issuer.certificateAuthority" => "certificateAuthority",
        "claimMappings.username" => "usernameClaim",
        "claimMappings.groups" => "groupsClaim",
        "claimMappings.username.prefix" => "usernamePrefix",
        "claimMappings.groups.prefix" => "groupsPrefix",
        _ => "requiredClaims",
    }
}

fn check(authenticator: &JwtAuthenticator, taken: &mut Taken) -> Result<(), Fault> {
    let JwtAuthenticator { issuer, claim_validation_rules: rules, claim_mappings: mappings, user_validation_rules } =
        authenticator;
    let cure = "must be an https URL, with no user, query or fragment";
    require(names::is_url(&issuer.url, &["https"]), "issuer.url", cure)?;
    let is_new = taken.issuers.insert(issuer.url.clone());
    require(is_new, "issuer.url", "must differ from every other issuer's URL, and from the cluster's own")?;
    if let Some(url) = issuer.discovery_url.as_ref().filter(|url| !url.is_empty()) {
        require(names::is_url(url, &["https"]), "issuer.discoveryURL", cure)?;
        let is_new =
            url.trim_end_matches('/') != issuer.url.trim_end_matches('/') && taken.discovery.insert(url.clone());
        require(is_new, "issuer.discoveryURL", "must differ from url, and from every other issuer's discoveryURL")?;
    }
    require(
        !issuer.audiences.is_empty() && are_distinct(&issuer.audiences),
        "issuer.audiences",
        "give an audience, and each only once",
    )?;
    let is_pem =
        issuer.certificate_authority.as_ref().is_none_or(|text| pki::certificates(text.as_bytes()).next().is_some());
    require(is_pem, "issuer.certificateAuthority", "must hold certificates as PEM, and not in base64")?;

    for (index, rule) in rules.iter().enumerate() {
        let by_claim = given(&rule.claim) && !given(&rule.expression) && !given(&rule.message);
        let by_expression = given(&rule.expression) && !given(&rule.claim) && !given(&rule.required_value);
        require(
            by_claim || by_expression,
            format!("claimValidationRules[{index}]"),
            "give a claim with its requiredValue, or an expression with its message",
        )?;
    }
    let subjects =
        rules.iter().filter_map(|rule| rule.claim.as_ref().filter(|it| !it.is_empty()).or(rule.expression.as_ref()));
    require(are_distinct(subjects), "claimValidationRules", "give each claim and expression once")?;
    let expressions = user_validation_rules.iter().map(|rule| &rule.expression);
    require(are_distinct(expressions), "userValidationRules", "give each rule an expression of its own")?;

    check_prefixed(&mappings.username, "claimMappings.username")?;
    mappings.groups.iter().try_for_each(|groups| check_prefixed(groups, "claimMappings.groups"))?;
    mappings.uid.iter().try_for_each(|uid| check_source(uid, "claimMappings.uid"))?;
    for (index, extra) in mappings.extra.iter().enumerate() {
        let (domain, path) = extra.key.split_once('/').unwrap_or_default();
        let is_reserved =
            ["k8s.io", "kubernetes.io"].iter().any(|own| format!(".{domain}").ends_with(&format!(".{own}")));
        let is_sound = names::is_subdomain(domain) && !is_reserved && !path.is_empty() && path == path.to_lowercase();
        require(
            is_sound,
            format!("claimMappings.extra[{index}].key"),
            "must be in lower case and under a domain of yours, as in example.org/team",
        )?;
        require(
            !extra.value_expression.is_empty(),
            format!("claimMappings.extra[{index}].valueExpression"),
            "is required",
        )?;
    }
    require(are_distinct(mappings.extra.iter().map(|extra| &extra.key)), "claimMappings.extra", "give each key once")
}

fn check_source(mapping: &Mapping, field: &str) -> Result<(), Fault> {
    require(given(&mapping.claim) != given(&mapping.expression), field, "give either a claim or an expression")
}

fn check_prefixed(mapping: &PrefixedMapping, field: &str) -> Result<(), Fault> {
    check_source(&mapping.source, field)?;
    let is_reserved = mapping.prefix.as_ref().is_some_and(|prefix| prefix.starts_with("system:"));
    require(!is_reserved, format!("{field}.prefix"), "mustn't start with system:, which is Kubernetes' own")?;
    let cure = "a claim needs one, which may be empty, and an expression takes none";
    require(mapping.prefix.is_some() == given(&mapping.source.claim), format!("{field}.prefix"), cure)
}
