//! Finds the nodes that run several replicas of one workload, and chooses the replica to move.

use std::collections::BTreeMap;

/// The indices of the replicas on each node.
pub struct Placement<'a>(BTreeMap<&'a str, Vec<usize>>);

#[derive(Debug, PartialEq)]
pub struct Move<'a> {
    pub index: usize,
    /// A move to one of these nodes wouldn't spread the replicas more evenly.
    pub excluded_nodes: Vec<&'a str>,
}

impl<'a> Placement<'a> {
    pub fn new(nodes_by_index: impl IntoIterator<Item = (usize, &'a str)>) -> Self {
        let mut by_node: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
        for (index, node) in nodes_by_index {
            by_node.entry(node).or_default().push(index);
        }
        Self(by_node)
    }

    /// Returns the node with the most replicas, if it has several.
    pub fn most_shared(&self) -> Option<(&'a str, &[usize])> {
        let (node, replicas) = self.0.iter().max_by_key(|(_, replicas)| replicas.len())?;
        (replicas.len() > 1).then_some((node, replicas))
    }

    /// Never chooses the replica with the index `pinned`.
    pub fn next_move(&self, pinned: Option<usize>) -> Option<Move<'a>> {
        let (_, shared) = self.most_shared()?;
        let index = shared.iter().copied().filter(|index| Some(*index) != pinned).max()?;
        let excluded = self.0.iter().filter(|(_, replicas)| replicas.len() + 1 >= shared.len());
        Some(Move { index, excluded_nodes: excluded.map(|(node, _)| *node).collect() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const NODES: [&str; 5] = ["a", "b", "c", "d", "e"];

    #[test]
    fn a_replica_that_is_not_pinned_leaves_the_fullest_node() {
        for (nodes, pinned, expected) in [
            ("a b c", 0, None),
            ("a", 0, None),
            ("a b a", 1, Some((2, vec!["a", "b"]))),
            ("a b a", 2, Some((0, vec!["a", "b"]))),
            ("a a a b c", 0, Some((2, vec!["a"]))),
        ] {
            let chosen = Placement::new(nodes.split(' ').enumerate()).next_move(Some(pinned));
            assert_eq!(chosen.map(|chosen| (chosen.index, chosen.excluded_nodes)), expected, "{nodes}");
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
                nodes[chosen.index] = *choices.next().expect("the moves don't end").get(&targets);
            }
            let counts = all.iter().map(|node| nodes.iter().filter(|used| *used == node).count());
            prop_assert!(counts.clone().max().unwrap() <= counts.min().unwrap() + 1);
        }
    }
}
