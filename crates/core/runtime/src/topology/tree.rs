//! The tree of sockets, NUMA nodes, last-level caches and physical cores, and how to choose cores
//! that are close in it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use schwann_os::machine::{CoreLocation, locate_cores, locate_cores_in};

use super::Cores;

/// A level of the tree above the physical cores.
#[derive(Clone, Copy)]
enum Level {
    Cache,
    Node,
    Socket,
    Machine,
}

/// The locations of a set of cores.
#[derive(Debug)]
pub struct Topology {
    locations: BTreeMap<usize, CoreLocation>,
}

impl Topology {
    /// The topology of `cores` on this machine.
    pub fn of_this_machine(cores: &Cores) -> Self {
        Self {
            locations: locate_cores(cores),
        }
    }

    /// The topology of `cores`, from a folder that is laid out like `/sys/devices/system`.
    pub fn from_sysfs(system: &Path, cores: &Cores) -> Self {
        Self {
            locations: locate_cores_in(system, cores),
        }
    }

    /// Picks `count` of the cores that are `free`, if there are that many.
    ///
    /// Having a physical core to itself is worth more to a thread than sharing a cache. So this
    /// takes the lowest level at which one domain has enough idle physical cores, and there the
    /// domain with the fewest, which leaves the emptier ones for larger claims.
    pub fn pick(&self, free: &Cores, count: usize) -> Option<Cores> {
        let (idle, partly_taken): (Vec<_>, Vec<_>) = self
            .physical_cores()
            .into_iter()
            .partition(|siblings| siblings.iter().all(|core| free.contains(core)));
        let mut candidates: Vec<usize> = idle.iter().map(|siblings| siblings[0]).collect();
        for level in [Level::Cache, Level::Node, Level::Socket, Level::Machine] {
            let best_fit = candidates
                .chunk_by(|&a, &b| self.share(level, a, b))
                .filter(|domain| domain.len() >= count)
                .min_by_key(|domain| domain.len());
            if let Some(domain) = best_fit {
                // Span as few caches as possible.
                let mut caches: Vec<_> = domain
                    .chunk_by(|&a, &b| self.share(Level::Cache, a, b))
                    .collect();
                caches.sort_by_key(|cache| Reverse(cache.len()));
                return Some(caches.concat().into_iter().take(count).collect());
            }
        }
        // Next come the SMT siblings of the idle cores, and last those of other processes' cores.
        for siblings in &idle {
            candidates.extend(&siblings[1..]);
        }
        for siblings in &partly_taken {
            candidates.extend(siblings.iter().filter(|core| free.contains(core)));
        }
        Some(candidates.get(..count)?.iter().copied().collect())
    }

    /// Splits the cores into `parts` groups of about equal size. Each group is as compact as it can
    /// be, and consecutive groups are neighbours. No two groups share a physical core unless they
    /// must. Returns `None` if there are fewer cores than `parts`.
    pub fn split(&self, parts: usize) -> Option<Vec<Cores>> {
        let mut units = self.physical_cores();
        if units.len() < parts {
            units = units.into_iter().flatten().map(|core| vec![core]).collect();
        }
        if units.len() < parts {
            return None;
        }
        let mut groups = Vec::new();
        for part in 0..parts {
            let start = part * units.len() / parts;
            let end = (part + 1) * units.len() / parts;
            groups.push(units[start..end].iter().flatten().copied().collect());
        }
        Some(groups)
    }

    /// The number of physical cores, in which SMT siblings count once.
    pub fn physical_count(&self) -> usize {
        self.physical_cores().len()
    }

    /// The threads that a run should have on these cores. Siblings share their vector units, and
    /// make each other late for barriers. A lone core needs both to keep memory busy.
    pub fn useful_threads(&self) -> usize {
        self.physical_count().max(self.locations.len().min(2))
    }

    /// A core of each NUMA node, if so many `threads` do not fit into one of them.
    pub fn spanned_nodes(&self, threads: usize) -> Option<Cores> {
        let cores = Vec::from_iter(self.physical_cores().iter().map(|siblings| siblings[0]));
        let nodes = Vec::from_iter(cores.chunk_by(|&a, &b| self.share(Level::Node, a, b)));
        let spans = nodes.len() > 1 && nodes.iter().all(|node| node.len() < threads);
        spans.then(|| nodes.iter().map(|node| node[0]).collect())
    }

    /// The SMT siblings of each physical core, in the order of the tree.
    fn physical_cores(&self) -> Vec<Vec<usize>> {
        let mut siblings: BTreeMap<CoreLocation, Vec<usize>> = BTreeMap::new();
        for (&core, &location) in &self.locations {
            siblings.entry(location).or_default().push(core);
        }
        siblings.into_values().collect()
    }

    /// Whether cores `a` and `b` lie in the same domain at `level`.
    fn share(&self, level: Level, a: usize, b: usize) -> bool {
        let a = self.locations[&a];
        let b = self.locations[&b];
        match level {
            Level::Cache => a.socket == b.socket && a.node == b.node && a.cache == b.cache,
            Level::Node => a.socket == b.socket && a.node == b.node,
            Level::Socket => a.socket == b.socket,
            Level::Machine => true,
        }
    }
}
