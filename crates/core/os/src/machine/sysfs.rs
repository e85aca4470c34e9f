//! The CPU's topology, from Linux's sysfs. Where its files are missing, as on other systems, all
//! cores share one socket, node and cache, and each is a physical core.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::Cores;

/// The domains that a core lies in. Each domain is named by the lowest core in it, so sorting by
/// location keeps the cores of every domain together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CoreLocation {
    /// The CPU package.
    pub socket: usize,
    /// The NUMA node.
    pub node: usize,
    /// The last-level cache.
    pub cache: usize,
    /// The physical core, which SMT siblings share.
    pub physical_core: usize,
}

/// The location of each of `cores` on this machine.
pub fn locate_cores(cores: &Cores) -> BTreeMap<usize, CoreLocation> {
    locate_cores_in(Path::new("/sys/devices/system"), cores)
}

/// The location of each of `cores`, from a folder that is laid out like `/sys/devices/system`.
pub fn locate_cores_in(system: &Path, cores: &Cores) -> BTreeMap<usize, CoreLocation> {
    let nodes: Vec<Cores> = entries(&system.join("node"))
        .filter_map(|node| read_list(&node.join("cpulist")))
        .collect();
    let mut locations = BTreeMap::new();
    for &core in cores.iter() {
        let folder = system.join(format!("cpu/cpu{core}"));
        let socket = read_list(&folder.join("topology/core_siblings_list"));
        let node = nodes.iter().find(|node| node.contains(&core));
        let last_level_cache = entries(&folder.join("cache"))
            .filter_map(|cache| read_list(&cache.join("shared_cpu_list")))
            .max_by_key(|sharers| sharers.len());
        let siblings = read_list(&folder.join("topology/thread_siblings_list"));
        let location = CoreLocation {
            socket: socket.map_or(0, |cores| cores[0]),
            node: node.map_or(0, |cores| cores[0]),
            cache: last_level_cache.map_or(0, |cores| cores[0]),
            physical_core: siblings.map_or(core, |cores| cores[0]),
        };
        locations.insert(core, location);
    }
    locations
}

fn read_list(file: &Path) -> Option<Cores> {
    Cores::parse(&fs::read_to_string(file).ok()?)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.flatten().map(|entry| entry.path())
}
