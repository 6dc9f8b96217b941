//! Finds the nodes that run several members of one etcd cluster, and chooses the member to move.

use std::collections::BTreeMap;

/// The ordinals of the members on each node.
pub struct Placement<'a>(BTreeMap<&'a str, Vec<usize>>);

#[derive(Debug, PartialEq)]
pub struct Move<'a> {
    pub ordinal: usize,
    /// A move to one of these nodes wouldn't spread the members more evenly.
    pub excluded_nodes: Vec<&'a str>,
}

impl<'a> Placement<'a> {
    pub fn new(nodes_by_ordinal: impl IntoIterator<Item = (usize, &'a str)>) -> Self {
        let mut by_node: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
        for (ordinal, node) in nodes_by_ordinal {
            by_node.entry(node).or_default().push(ordinal);
        }
        Self(by_node)
    }

    /// Returns the node with the most members, if it has several.
    pub fn most_shared(&self) -> Option<(&'a str, &[usize])> {
        let (node, members) = self.0.iter().max_by_key(|(_, members)| members.len())?;
        (members.len() > 1).then_some((node, members))
    }

    /// Chooses a follower, so that the move needs no change of leader.
    pub fn next_move(&self, leader: Option<usize>) -> Option<Move<'a>> {
        let (_, shared) = self.most_shared()?;
        let ordinal = shared.iter().copied().filter(|ordinal| Some(*ordinal) != leader).max()?;
        let excluded = self.0.iter().filter(|(_, members)| members.len() + 1 >= shared.len());
        Some(Move { ordinal, excluded_nodes: excluded.map(|(node, _)| *node).collect() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const NODES: [&str; 5] = ["a", "b", "c", "d", "e"];

    #[test]
    fn a_follower_leaves_the_node_with_the_most_members() {
        for (nodes, leader, expected) in [
            ("a b c", 0, None),
            ("a", 0, None),
            ("a b a", 1, Some((2, vec!["a", "b"]))),
            ("a b a", 2, Some((0, vec!["a", "b"]))),
            ("a a a b c", 0, Some((2, vec!["a"]))),
        ] {
            let chosen = Placement::new(nodes.split(' ').enumerate()).next_move(Some(leader));
            assert_eq!(chosen.map(|chosen| (chosen.ordinal, chosen.excluded_nodes)), expected, "{nodes}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_moves_end_with_an_even_spread(
            starts in prop::collection::vec(any::<prop::sample::Index>(), 1..=5),
            choices in prop::collection::vec(any::<prop::sample::Index>(), 10),
            node_count in 1..=NODES.len(),
        ) {
            let all = &NODES[..node_count];
            let mut nodes: Vec<&str> = starts.iter().map(|start| *start.get(all)).collect();
            let mut choices = choices.iter();
            while let Some(chosen) = Placement::new(nodes.clone().into_iter().enumerate()).next_move(Some(0)) {
                let targets: Vec<&str> = all.iter().copied().filter(|node| !chosen.excluded_nodes.contains(node)).collect();
                if targets.is_empty() {
                    break;
                }
                nodes[chosen.ordinal] = *choices.next().expect("the moves don't end").get(&targets);
            }
            let counts = all.iter().map(|node| nodes.iter().filter(|used| *used == node).count());
            prop_assert!(counts.clone().max().unwrap() <= counts.min().unwrap() + 1);
        }
    }
}
