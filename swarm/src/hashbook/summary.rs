//! Summaries. One signed Merkle root stands for all the pages of hashes inside a large file, so that a
//! host which remembers the same hashes needs none of those pages, and can still prove each to a peer.

use std::ops::Range;
use std::sync::OnceLock;

use covey_chunking::PieceHash;

use crate::Signed;

pub(crate) type Node = [u8; 32];

const LEAF: u8 = 0;
const PARENT: u8 = 1;

/// The nodes of a binary tree over pages. Node 1 is the root, and the children of node `n` are `2n` and
/// `2n + 1`. The second half of the nodes are the leaves, in the order of their pages.
pub(crate) fn tree_over(pages: &[Box<[PieceHash]>]) -> Vec<Node> {
    let mut nodes = vec![Node::default(); pages.len()];
    nodes.extend(pages.iter().map(|hashes| leaf(hashes)));
    for at in (1..pages.len()).rev() {
        nodes[at] = parent([nodes[2 * at], nodes[2 * at + 1]]);
    }
    nodes
}

fn leaf(hashes: &[PieceHash]) -> Node {
    blake3::Hasher::new().update(&[LEAF]).update(hashes.as_flattened()).finalize().into()
}

fn parent(children: [Node; 2]) -> Node {
    blake3::Hasher::new().update(&[PARENT]).update(children.as_flattened()).finalize().into()
}

/// A signed root, and the nodes that are known to lead to it.
pub(crate) struct Summary {
    pub(crate) pages: Range<u32>,
    pub(crate) signed: Signed,
    root: Node,
    nodes: Box<[OnceLock<Node>]>,
}

impl Summary {
    pub(crate) fn new(pages: Range<u32>, root: Node, signed: Signed) -> Self {
        let nodes = (0..2 * pages.len()).map(|_| OnceLock::new()).collect();
        Self { pages, signed, root, nodes }
    }

    /// Keeps a whole tree, if it has the signed root.
    pub(crate) fn accept_tree(&self, nodes: Vec<Node>) -> bool {
        let is_right = nodes.get(1) == Some(&self.root);
        if is_right {
            self.keep(nodes.into_iter().enumerate());
        }
        is_right
    }

    /// Keeps a page's proof, if that leads from its hashes to the signed root.
    pub(crate) fn accept_proof(&self, page: u32, hashes: &[PieceHash], proof: &[Node]) -> bool {
        if !self.pages.contains(&page) || proof.len() != self.path(page).count() {
            return false;
        }
        let mut node = leaf(hashes);
        for (at, &sibling) in self.path(page).zip(proof) {
            node = parent(if at % 2 == 0 { [node, sibling] } else { [sibling, node] });
        }
        if node == self.root {
            self.keep(self.path(page).map(|at| at ^ 1).zip(proof.iter().copied()));
        }
        node == self.root
    }

    /// The sibling of each node on the way from a page to the root.
    pub(crate) fn proof(&self, page: u32) -> Option<Vec<Node>> {
        self.path(page).map(|at| self.nodes[at ^ 1].get().copied()).collect()
    }

    /// A page's leaf, and each node above it but the root.
    fn path(&self, page: u32) -> impl Iterator<Item = usize> {
        let leaf = self.pages.len() + (page - self.pages.start) as usize;
        std::iter::successors(Some(leaf), |at| Some(at / 2)).take_while(|&at| at > 1)
    }

    fn keep(&self, nodes: impl Iterator<Item = (usize, Node)>) {
        for (at, node) in nodes {
            self.nodes[at].get_or_init(|| node);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_only_for_its_own_page_and_can_be_passed_on() {
        for count in 1..20 {
            let pages = Vec::from_iter((0..count).map(|page| Box::from([[page as u8; 32]; 3])));
            let tree = tree_over(&pages);
            let new = || Summary::new(5..5 + count, tree[1], Signed(Vec::new()));
            let holder = new();
            assert!(holder.accept_tree(tree.clone()));
            for (page, hashes) in (5..).zip(&pages) {
                let proof = holder.proof(page).unwrap();
                let peer = new();
                for other in (0..30).filter(|&other| other != page) {
                    assert!(!peer.accept_proof(other, hashes, &proof), "{page} as {other}");
                }
                assert!(!peer.accept_proof(page, &[[99; 32]; 3], &proof));
                assert!(!peer.accept_proof(page, hashes, &[&proof[..], &[[0; 32]]].concat()));
                assert!(peer.accept_proof(page, hashes, &proof));
                assert_eq!(peer.proof(page), Some(proof));
            }
        }
    }
}
