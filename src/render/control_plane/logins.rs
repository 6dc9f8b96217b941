//! Renders `spec.authentication`, and rejects settings with which an API server would fail to start. Only the API
//! server checks CEL expressions.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Plan;
use crate::{
    api::{
        matryoshka::{
            AudienceMatch, ClaimMappings, ClaimRule, EgressSelectorType, JwtAuthenticator, JwtIssuer, Mapping, Oidc,
            PrefixedMapping,
        },
        names,
        problem::Problem,
    },
    pki,
    render::component,
    util::encoding::without_nulls,
};

/// A field path relative to the authenticator, and advice on how to fix the field.
type FieldError = (String, &'static str);

/// The URLs that are already in use, which no further authenticator may have.
struct UsedUrls {
    issuers: BTreeSet<String>,
    discovery: BTreeSet<String>,
}

fn require(holds: bool, field: impl Into<String>, advice: &'static str) -> Result<(), FieldError> {
    if holds { Ok(()) } else { Err((field.into(), advice)) }
}

fn is_set(text: &Option<String>) -> bool {
    text.as_ref().is_some_and(|text| !text.is_empty())
}

fn are_distinct<'a>(texts: impl IntoIterator<Item = &'a String>) -> bool {
    let mut distinct = BTreeSet::new();
    texts.into_iter().all(|text| !text.is_empty() && distinct.insert(text))
}

impl Plan<'_> {
    /// Returns the `jwt` list of the API server's AuthenticationConfiguration.
    pub(super) fn authenticators(&self) -> Result<Vec<Value>, Problem> {
        let Some(spec) = &self.spec.authentication else { return Ok(Vec::new()) };
        let from_oidc = spec.oidc.iter().map(|oidc| (None, expand_oidc(oidc)));
        let candidates = from_oidc.chain(spec.jwt.iter().cloned().enumerate().map(|(index, jwt)| (Some(index), jwt)));
        let mut used = UsedUrls { issuers: self.accepted_issuers().into_iter().collect(), discovery: BTreeSet::new() };
        let (flags, mut rendered) = (self.api_server_flags(), Vec::new());
        for (index, mut authenticator) in candidates {
            check(&authenticator, &mut used).map_err(|(field, advice)| match index {
                Some(index) => Problem::invalid(format!("spec.authentication.jwt[{index}].{field}"), advice),
                None => Problem::invalid(format!("spec.authentication.oidc.{}", oidc_field(&field)), advice),
            })?;
            if let Some(index) = index
                && authenticator.issuer.egress_selector_type.is_some()
            {
                component::check_issuer_support(
                    &flags,
                    &self.version,
                    format!("spec.authentication.jwt[{index}].issuer"),
                )?;
            }
            // The API server requires this policy with several audiences, and accepts it with one.
            authenticator.issuer.audience_match_policy = Some(AudienceMatch::MatchAny);
            rendered.push(without_nulls(json!(authenticator)));
        }
        if !rendered.is_empty()
            && flags.user_sets_any(|name| name == "authentication-config" || name.starts_with("oidc-"))
        {
            let advice =
                "can't be combined with --oidc-* or --authentication-config in spec.apiServer.extraArgs; remove one";
            return Err(Problem::invalid("spec.authentication", advice));
        }
        Ok(rendered)
    }

    pub(super) fn provider_urls(&self) -> impl Iterator<Item = &String> {
        let authentication = self.spec.authentication.iter();
        authentication.flat_map(|spec| {
            spec.oidc.iter().map(|oidc| &oidc.issuer_url).chain(spec.jwt.iter().map(|jwt| &jwt.issuer.url))
        })
    }

    /// Returns whether the node agents must connect to an identity provider, which may be one of the tenant's Services.
    pub(super) fn has_provider_in_cluster(&self) -> bool {
        let mut issuers = self.spec.authentication.iter().flat_map(|spec| &spec.jwt).map(|jwt| &jwt.issuer);
        self.has_tunnel() && issuers.any(|issuer| issuer.egress_selector_type == Some(EgressSelectorType::Cluster))
    }
}

fn expand_oidc(oidc: &Oidc) -> JwtAuthenticator {
    let mapping = |claim: &Option<String>, default: &str, prefix: &Option<String>| PrefixedMapping {
        source: Mapping { claim: Some(claim.as_deref().unwrap_or(default).into()), expression: None },
        prefix: Some(prefix.as_deref().unwrap_or("oidc:").into()),
    };
    let rule = |(claim, value)| ClaimRule { claim: Some(claim), required_value: Some(value), ..Default::default() };
    JwtAuthenticator {
        issuer: JwtIssuer {
            url: oidc.issuer_url.clone(),
            audiences: vec![oidc.client_id.clone()],
            certificate_authority: oidc.certificate_authority.clone(),
            ..Default::default()
        },
        claim_validation_rules: oidc.required_claims.clone().into_iter().map(rule).collect(),
        claim_mappings: ClaimMappings {
            username: mapping(&oidc.username_claim, "sub", &oidc.username_prefix),
            groups: Some(mapping(&oidc.groups_claim, "groups", &oidc.groups_prefix)),
            uid: None,
            extra: Vec::new(),
        },
        user_validation_rules: Vec::new(),
    }
}

/// Returns the field of `spec.authentication.oidc` from which [`expand_oidc`] made this field of an authenticator.
fn oidc_field(field: &str) -> &'static str {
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

fn check(authenticator: &JwtAuthenticator, used: &mut UsedUrls) -> Result<(), FieldError> {
    let JwtAuthenticator { issuer, claim_validation_rules: rules, claim_mappings: mappings, user_validation_rules } =
        authenticator;
    let advice = "must be an https URL, with no user, query or fragment";
    require(names::is_url(&issuer.url, &["https"]), "issuer.url", advice)?;
    let is_new = used.issuers.insert(issuer.url.clone());
    require(is_new, "issuer.url", "must differ from every other issuer's URL, and from the service account issuer")?;
    if let Some(url) = issuer.discovery_url.as_ref().filter(|url| !url.is_empty()) {
        require(names::is_url(url, &["https"]), "issuer.discoveryURL", advice)?;
        let is_new =
            url.trim_end_matches('/') != issuer.url.trim_end_matches('/') && used.discovery.insert(url.clone());
        require(is_new, "issuer.discoveryURL", "must differ from url, and from every other issuer's discoveryURL")?;
    }
    require(
        !issuer.audiences.is_empty() && are_distinct(&issuer.audiences),
        "issuer.audiences",
        "give at least one audience, and no duplicates",
    )?;
    let is_pem =
        issuer.certificate_authority.as_ref().is_none_or(|text| pki::certificates(text.as_bytes()).next().is_some());
    require(is_pem, "issuer.certificateAuthority", "must hold certificates as PEM, and not in base64")?;

    for (index, rule) in rules.iter().enumerate() {
        let by_claim = is_set(&rule.claim) && !is_set(&rule.expression) && !is_set(&rule.message);
        let by_expression = is_set(&rule.expression) && !is_set(&rule.claim) && !is_set(&rule.required_value);
        require(
            by_claim || by_expression,
            format!("claimValidationRules[{index}]"),
            "give a claim with its requiredValue, or an expression with its message",
        )?;
    }
    let subjects = rules
        .iter()
        .filter_map(|rule| rule.claim.as_ref().filter(|claim| !claim.is_empty()).or(rule.expression.as_ref()));
    require(are_distinct(subjects), "claimValidationRules", "give each claim and expression once")?;
    let expressions = user_validation_rules.iter().map(|rule| &rule.expression);
    require(are_distinct(expressions), "userValidationRules", "give each rule an expression of its own")?;

    check_prefixed(&mappings.username, "claimMappings.username")?;
    mappings.groups.iter().try_for_each(|groups| check_prefixed(groups, "claimMappings.groups"))?;
    mappings.uid.iter().try_for_each(|uid| check_source(uid, "claimMappings.uid"))?;
    for (index, extra) in mappings.extra.iter().enumerate() {
        let (domain, path) = extra.key.split_once('/').unwrap_or_default();
        let is_reserved =
            ["k8s.io", "kubernetes.io"].iter().any(|reserved| format!(".{domain}").ends_with(&format!(".{reserved}")));
        let is_valid = names::is_subdomain(domain) && !is_reserved && !path.is_empty() && path == path.to_lowercase();
        require(
            is_valid,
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

fn check_source(mapping: &Mapping, field: &str) -> Result<(), FieldError> {
    require(is_set(&mapping.claim) != is_set(&mapping.expression), field, "give either a claim or an expression")
}

fn check_prefixed(mapping: &PrefixedMapping, field: &str) -> Result<(), FieldError> {
    check_source(&mapping.source, field)?;
    let is_reserved = mapping.prefix.as_ref().is_some_and(|prefix| prefix.starts_with("system:"));
    require(!is_reserved, format!("{field}.prefix"), "must not start with system:, which Kubernetes reserves")?;
    let advice = "must be set if you use claim (an empty string is allowed), and left out if you use expression";
    require(mapping.prefix.is_some() == is_set(&mapping.source.claim), format!("{field}.prefix"), advice)
}
