//! Which cores share memory, a last cache or a physical core, and how to choose among them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::topology::Cores;

/// Each part goes by the lowest core in it. The order of places keeps the cores of every part
/// together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    socket: usize,
    node: usize,
    cache: usize,
    physical: usize,
}

impl Place {
    /// The ever larger parts of the machine that it lies in.
    fn parts(self) -> [[usize; 3]; 4] {
        [
            [self.socket, self.node, self.cache],
            [self.socket, self.node, 0],
            [self.socket, 0, 0],
            [0; 3],
        ]
    }
}

/// The places of some cores.
#[derive(Debug)]
pub struct Topology(BTreeMap<usize, Place>);

impl Topology {
    /// That of `cores` on this machine.
    pub fn of_this_machine(cores: &Cores) -> Self {
        Self::read("/sys/devices/system".as_ref(), cores)
    }

    /// That of `cores`, as the sysfs folder `system` has it. Where that is silent, all cores are
    /// alike.
    pub fn read(system: &Path, cores: &Cores) -> Self {
        let list = |file: &Path| Cores::parse(&fs::read_to_string(file).ok()?);
        let entries = |folder: &Path| {
            fs::read_dir(folder)
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.path())
        };
        let nodes: Vec<Cores> = entries(&system.join("node"))
            .filter_map(|node| list(&node.join("cpulist")))
            .collect();
        let place = |&core: &usize| {
            let own = system.join(format!("cpu/cpu{core}"));
            let lowest = |file: &str| list(&own.join(file)).map(|cores| cores[0]);
            let caches = entries(&own.join("cache"))
                .filter_map(|cache| list(&cache.join("shared_cpu_list")));
            let place = Place {
                socket: lowest("topology/core_siblings_list").unwrap_or(0),
                node: nodes
                    .iter()
                    .find(|node| node.contains(&core))
                    .map_or(0, |node| node[0]),
                cache: caches
                    .max_by_key(|sharers| sharers.len())
                    .map_or(0, |sharers| sharers[0]),
                physical: lowest("topology/thread_siblings_list").unwrap_or(core),
            };
            (core, place)
        };
        Self(cores.iter().map(place).collect())
    }

    /// `count` of the cores that are `free`, if there are that many.
    ///
    /// A physical core of its own is worth more than a shared cache. Among the parts of the machine
    /// that have enough of those, the fullest of the smallest kind is taken, which leaves the
    /// emptier ones for larger claims.
    pub fn pick(&self, free: &Cores, count: usize) -> Option<Cores> {
        let physical = self.physical_cores();
        let is_whole = |threads: &&Vec<usize>| threads.iter().all(|core| free.contains(core));
        let best: Vec<usize> = physical
            .iter()
            .filter(is_whole)
            .map(|threads| threads[0])
            .collect();
        for level in 0..4 {
            let parts = best.chunk_by(|a, b| self.0[a].parts()[level] == self.0[b].parts()[level]);
            if let Some(part) = parts
                .filter(|part| part.len() >= count)
                .min_by_key(|part| part.len())
            {
                // As few caches as possible.
                let mut caches: Vec<_> = part
                    .chunk_by(|a, b| self.0[a].parts() == self.0[b].parts())
                    .collect();
                caches.sort_by_key(|cache| Reverse(cache.len()));
                return Some(caches.concat().into_iter().take(count).collect());
            }
        }
        // Next the siblings of its own cores, and only then those of other processes' cores.
        let siblings = physical
            .iter()
            .filter(is_whole)
            .flat_map(|threads| &threads[1..]);
        let shared = physical
            .iter()
            .filter(|threads| !is_whole(threads))
            .flatten()
            .filter(|core| free.contains(core));
        let picked: Cores = best
            .iter()
            .chain(siblings)
            .chain(shared)
            .copied()
            .take(count)
            .collect();
        (picked.len() == count).then_some(picked)
    }

    /// Its cores in `parts` groups of about equal size, each as close together as can be, and
    /// neighbours next to each other. No two groups share a physical core unless they must. There
    /// are none if there are too few cores.
    pub fn split(&self, parts: usize) -> Option<Vec<Cores>> {
        let mut units = self.physical_cores();
        if units.len() < parts {
            units = units.into_iter().flatten().map(|core| vec![core]).collect();
        }
        let start = |part: usize| part * units.len() / parts;
        let group = |part: usize| {
            units[start(part)..start(part + 1)]
                .iter()
                .flatten()
                .copied()
                .collect()
        };
        (parts <= units.len()).then(|| (0..parts).map(group).collect())
    }

    /// The number of its cores without the further threads of each.
    pub fn physical_count(&self) -> usize {
        self.physical_cores().len()
    }

    /// The hardware threads of each, in the order of their places.
    fn physical_cores(&self) -> Vec<Vec<usize>> {
        let mut threads: BTreeMap<Place, Vec<usize>> = BTreeMap::new();
        for (&core, &place) in self.0.iter() {
            threads.entry(place).or_default().push(core);
        }
        threads.into_values().collect()
    }
}
