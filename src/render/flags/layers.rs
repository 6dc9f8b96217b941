//! Merges two sources of flags that are both a user's, such as a class and a tenant. The later one wins.

use std::collections::BTreeMap;

use super::{Flag, Flags, rules};

/// `removed` names flags of `base` to leave out. An entry that is not a flag is kept, for the caller's validation.
pub fn merge_arguments(base: &[String], later: &[String], removed: &[String]) -> Vec<String> {
    let Ok(mut flags) = Flags::new(later, removed) else { return later.to_vec() };
    let Ok(earlier) = Flags::new(base, &[]) else { return [base, later].concat() };
    for flag in join_repeats(earlier.users) {
        flags.add(flag);
    }
    flags.arguments().collect()
}

/// [`merge_arguments`] for flags as names and values.
pub fn merge_pairs(
    base: impl IntoIterator<Item = (String, String)>,
    later: impl IntoIterator<Item = (String, String)>,
) -> Vec<(String, String)> {
    // Each name keeps its spelling, as hashes of the result decide whether pods and kubelets restart.
    let mut spellings = BTreeMap::new();
    let mut flag = |(spelling, value): (String, String)| {
        let name = super::normalise(&spelling);
        spellings.insert(name.clone(), spelling);
        Flag { name, value: Some(value) }
    };
    let base = join_repeats(base.into_iter().map(&mut flag).collect());
    let mut flags = Flags { users: later.into_iter().map(flag).collect(), ..Default::default() };
    base.into_iter().for_each(|flag| flags.add(flag));
    flags.finished().map(|flag| (spellings[&flag.name].clone(), flag.value.clone().unwrap_or_default())).collect()
}

/// [`merge_pairs`] for a binary that has no flag which must be repeated, such as the kubelet.
pub fn merge_maps(base: &mut BTreeMap<String, String>, later: BTreeMap<String, String>) {
    *base = merge_pairs(std::mem::take(base), later).into_iter().collect();
}

/// Makes one flag of a list that is given in parts, so that its parts keep their order among themselves.
fn join_repeats(flags: Vec<Flag>) -> Vec<Flag> {
    let mut joined: Vec<Flag> = Vec::new();
    for flag in flags {
        let is_list = rules::shape(&flag.name).is_some_and(|shape| shape != rules::Shape::Repeated);
        let earlier = joined.iter_mut().find(|each| is_list && each.name == flag.name);
        match (earlier.and_then(|each| each.value.as_mut()).filter(|list| !list.is_empty()), &flag.value) {
            (Some(list), Some(more)) if !more.is_empty() => *list = format!("{list},{more}"),
            _ => joined.push(flag),
        }
    }
    joined
}
