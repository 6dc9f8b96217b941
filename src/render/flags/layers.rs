//! Merges two user-supplied lists of flags, such as a class's and a tenant's. The later list wins.

use std::collections::BTreeMap;

use super::{Flag, Flags, rules};

/// `removed` names flags of `base` to leave out. A malformed entry is kept, so that the caller's validation reports it.
pub fn merge_arguments(base: &[String], later: &[String], removed: &[String]) -> Vec<String> {
    let Ok(mut flags) = Flags::new(later, removed) else { return later.to_vec() };
    let Ok(earlier) = Flags::new(base, &[]) else { return [base, later].concat() };
    for flag in join_repeats(earlier.user_flags) {
        flags.add(flag);
    }
    flags.arguments().collect()
}

/// Like [`merge_arguments`], for flags given as names and values.
pub fn merge_pairs(
    base: impl IntoIterator<Item = (String, String)>,
    later: impl IntoIterator<Item = (String, String)>,
) -> Vec<(String, String)> {
    // Each name keeps its spelling, because hashes of the result decide whether pods and kubelets restart.
    let mut spellings = BTreeMap::new();
    let mut flag = |(spelling, value): (String, String)| {
        let name = super::normalise(&spelling);
        spellings.insert(name.clone(), spelling);
        Flag { name, value: Some(value) }
    };
    let base = join_repeats(base.into_iter().map(&mut flag).collect());
    let mut flags = Flags { user_flags: later.into_iter().map(flag).collect(), ..Default::default() };
    base.into_iter().for_each(|flag| flags.add(flag));
    flags.effective().map(|flag| (spellings[&flag.name].clone(), flag.value.clone().unwrap_or_default())).collect()
}

/// Like [`merge_pairs`], for a binary that never needs a flag twice, such as the kubelet.
pub fn merge_maps(base: &mut BTreeMap<String, String>, later: BTreeMap<String, String>) {
    *base = merge_pairs(std::mem::take(base), later).into_iter().collect();
}

/// Joins repeated list flags into one flag, so that their items keep their order.
fn join_repeats(flags: Vec<Flag>) -> Vec<Flag> {
    let mut joined: Vec<Flag> = Vec::new();
    for flag in flags {
        let is_list = rules::shape(&flag.name).is_some_and(|shape| shape != rules::Shape::Repeated);
        let earlier = joined.iter_mut().find(|other| is_list && other.name == flag.name);
        match (earlier.and_then(|flag| flag.value.as_mut()).filter(|list| !list.is_empty()), &flag.value) {
            (Some(list), Some(more)) if !more.is_empty() => *list = format!("{list},{more}"),
            _ => joined.push(flag),
        }
    }
    joined
}
